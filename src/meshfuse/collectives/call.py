"""What a rank says it is doing, in two integers that travel with every step and that all ranks compare."""

import functools
from collections.abc import Mapping

import torch

from meshfuse.errors import CollectiveError

# A code for the operation with its dtype, reduction and root; and the number of elements.
Call = tuple[int, int]

NO_COUNT = -1

_KINDS = (
    *("nothing yet", "all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather", "gather", "scatter"),
    *("all_to_all", "barrier", "show", "send", "recv"),
)
OPS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")
_OPS = (None, *OPS)
_DTYPES = (None, *sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str))


@functools.cache
def encode(kind: str, dtype: torch.dtype | None = None, op: str | None = None, root: int | None = None) -> int:
    if op not in _OPS:
        raise ValueError(f"unknown reduction {op!r}; choose one of {', '.join(OPS)}")
    root_field = 0 if root is None else root + 1
    return _KINDS.index(kind) | _DTYPES.index(dtype) << 8 | _OPS.index(op) << 16 | root_field << 24


def dtype_of(call: Call) -> torch.dtype | None:
    return _DTYPES[call[0] >> 8 & 0xFF]


def describe(call: Call) -> str:
    """For example `reduce(sum, float32, 1024 elements, root 0)`."""
    code, count = call
    kind, dtype, op, root_field = _KINDS[code & 0xFF], dtype_of(call), _OPS[code >> 16 & 0xFF], code >> 24
    if dtype is None:
        return kind
    details = [op] if op else []
    details.append(str(dtype).removeprefix("torch."))
    if count != NO_COUNT:
        details.append(f"{count} elements")
    if root_field:
        details.append(f"root {root_field - 1}")
    return f"{kind}({', '.join(details)})"


def disagreement(calls: Mapping[int, Call]) -> CollectiveError:
    lines = [f"  rank {rank} called {describe(call)}" for rank, call in calls.items()]
    return CollectiveError("\n".join(["ranks disagree about a collective:", *lines]))


def stranded(call: Call, reasons: Mapping[int, str]) -> CollectiveError:
    """`reasons` says what became of each rank that `call` is waiting for."""
    lines = [f"  rank {rank} {reason}" for rank, reason in reasons.items()]
    return CollectiveError("\n".join([f"{describe(call)} cannot finish:", *lines]))


def late(seconds: float, last_call: Call) -> str:
    return f"did not arrive within {seconds:g} s; it last called {describe(last_call)}"


def unfinished(seconds: float) -> CollectiveError:
    return CollectiveError(f"the operation did not finish within {seconds:g} s")


def unusable(failure: str) -> CollectiveError:
    return CollectiveError(f"this group can no longer be used: {failure}")
