"""Which reductions exist for which dtypes. Both devices generate their code from the answer."""

from dataclasses import dataclass

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
# These are widened to float32 before they are sent, so the kernels need not know their formats.
FLOAT8S = frozenset((torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz))

_BITWISE = ("band", "bor", "bxor")
_ON_BOOLEANS = {"sum": "bor", "max": "bor", "product": "band", "min": "band"}


@dataclass(frozen=True)
class Reduction:
    """Combines one element of each rank, in rank order.

    Floats accumulate in float32 or wider and round once, and a NaN wins `min` and `max`. Integers accumulate in
    64 bits and wrap, and their average is truncated.
    """

    dtype: torch.dtype  # one of FLOATS or INTEGERS
    op: str


def reduction_for(dtype: torch.dtype, op: str) -> Reduction:
    if dtype in INTEGERS or (dtype in FLOATS and op not in _BITWISE):
        return Reduction(dtype, op)
    if dtype == torch.bool and op != "avg":
        return Reduction(torch.uint8, _ON_BOOLEANS.get(op, op))
    if dtype.is_complex and op in ("sum", "avg"):
        return Reduction(dtype.to_real(), op)
    raise TypeError(f"the reduction {op!r} is not defined for {dtype}")
