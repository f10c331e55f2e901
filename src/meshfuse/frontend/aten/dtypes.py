"""The sets of dtypes that rules apply to, and eager's rules for promoting and converting numbers."""

import functools
import math
from collections.abc import Iterable

import torch

from meshfuse.graph.arithmetic import FLOAT8_DTYPES, HALF_DTYPES, Number

Dtypes = frozenset[torch.dtype]

FLOATS: Dtypes = frozenset((*HALF_DTYPES, torch.float32, torch.float64))
INTEGERS: Dtypes = frozenset((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {torch.bool}
ORDINARY = NUMBERS | {torch.bool}
# Eager moves and casts these, but has next to no arithmetic for them.
STORABLE = ORDINARY | {*FLOAT8_DTYPES, torch.uint16, torch.uint32, torch.uint64}


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def promoted(tiers: Iterable[list[torch.dtype]]) -> torch.dtype:
    """The dtypes of a later tier count only if they are of a higher category: bool, integer, or float."""
    return max((functools.reduce(torch.promote_types, tier) for tier in tiers if tier), key=_category)


def overflows(number: Number, dtype: torch.dtype) -> bool:
    """Whether eager may refuse to convert it. Infinities and NaNs fit any float."""
    if dtype == torch.bool:
        return False
    if dtype.is_floating_point:
        return math.isfinite(number) and abs(number) > torch.finfo(dtype).max
    return not torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max
