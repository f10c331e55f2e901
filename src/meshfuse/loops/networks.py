"""Sorting networks: fixed sequences of comparisons, which need no branches. Lengths are powers of two."""

from collections.abc import Iterator, Sequence

import torch

from meshfuse.graph import primitives as P
from meshfuse.loops.accumulate import choose
from meshfuse.loops.builder import Code
from meshfuse.loops.ir import Value

#: The integer parts of a key, the most significant first.
Key = tuple[Value, ...]


def last_key(code: Code, dtypes: Sequence[torch.dtype]) -> Key:
    """It pads a row, since no key comes after it."""
    return tuple(code.constant(torch.iinfo(dtype).max, dtype) for dtype in dtypes)


def precedes(left: Key, right: Key) -> Value:
    is_less = left[0] < right[0]
    return is_less | (left[0].equals(right[0]) & precedes(left[1:], right[1:])) if left[1:] else is_less


def in_order(left: Key, right: Key) -> tuple[Key, Key]:
    if len(left) == 1 and left[0].dtype == torch.int32:
        return (left[0].map(P.minimum, right[0]),), (left[0].map(P.maximum, right[0]),)
    is_swapped = precedes(right, left)
    return choose(is_swapped, right, left), choose(is_swapped, left, right)


def one_of(ours: Key, theirs: Key, takes_lesser: Value) -> Key:
    """Our half of a comparison whose other half another thread or lane makes."""
    if len(ours) == 1 and ours[0].dtype == torch.int32:
        return choose(takes_lesser, *in_order(ours, theirs))
    return choose(precedes(ours, theirs) ^ takes_lesser, theirs, ours)


def sorted_keys(keys: Sequence[Key]) -> list[Key]:
    return _compared(keys, _odd_even_pairs(len(keys)))


def _odd_even_pairs(length: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort, which has fewer comparisons than his bitonic one."""
    for run in halvings(length // 2)[::-1]:
        for distance in halvings(run):
            for low in range(length - distance):
                is_in_step = distance == run or low // distance % 2 == 1
                if is_in_step and low // (2 * run) == (low + distance) // (2 * run):
                    yield low, low + distance


def untangled(keys: Sequence[Key]) -> list[Key]:
    """Sorts a bitonic sequence: one that rises and then falls, or a rotation of such."""
    distances = halvings(len(keys) // 2)
    return _compared(keys, ((low, low + far) for far in distances for low in range(len(keys)) if not low & far))


def lesser_half(left: Sequence[Key], right: Sequence[Key]) -> list[Key]:
    """Of two sorted runs, in order."""
    return untangled([in_order(*pair)[0] for pair in zip(left, reversed(right))])


def halvings(start: int) -> list[int]:
    """A power of two, and each one below it."""
    return [start >> shift for shift in range(start.bit_length())]


def _compared(keys: Sequence[Key], pairs: Iterator[tuple[int, int]]) -> list[Key]:
    result = list(keys)
    for low, high in pairs:
        result[low], result[high] = in_order(result[low], result[high])
    return result
