"""What a launch knows about a kernel's symbolic sizes, beyond their names."""

import functools
import math
from collections.abc import Mapping

from meshfuse.graph.symbolic import (
    Atom,
    Axis,
    Quotient,
    Remainder,
    Size,
    Symbol,
    atoms_of,
    evaluate,
    is_multiple,
    linear_parts,
    substitute,
    terms_of,
)
from meshfuse.kernel.axes import tidy
from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.scalars import LookedUp, Rewriter

LARGEST_FACTOR = 64


def with_sizes(kernel: Kernel, sizes: Mapping[Symbol, Size], names: Mapping[Axis, str] | None = None) -> Rewriter:
    """A rewriter that substitutes symbols everywhere, the extents of axes included."""
    every_axis, names = (*kernel.axes, *kernel.inner_axes), names or {}
    axes = {axis: Axis(names.get(axis, axis.name), substitute(axis.extent, sizes)) for axis in every_axis}
    return Rewriter({**sizes, **axes})


def _multiples(symbols: list[Symbol], factors: tuple[int, ...]) -> dict[Symbol, Size]:
    return {
        symbol: Symbol(symbol.name, symbol.minimum and -(-symbol.minimum // factor), max(symbol.hint // factor, 1))
        * factor
        for symbol, factor in zip(symbols, factors)
    }


@functools.lru_cache(maxsize=1024)
def useful_factors(kernel: Kernel, factors: tuple[int, ...], lanes: int) -> tuple[int, ...]:
    """Of the powers of two that divide each symbol, the least that keep whole vectors aligned.

    It is all or nothing, so a size that changes gives a kernel two variants rather than one for each power.
    """

    def is_aligned(size: Size, factors: tuple[int, ...]) -> bool:
        return is_multiple(substitute(size, _multiples(kernel.symbols, factors)), lanes)

    is_flat = (
        len(kernel.axes) == 1 and not kernel.reduced and all(a.offset in (0, *kernel.axes) for a in kernel.accesses)
    )
    if not kernel.axes or is_flat or not is_aligned(kernel.axes[-1].extent, factors):
        return (1,) * len(factors)
    strides = [stride for index in kernel.indices for stride in linear_parts(index).values()]
    divisors = [
        atom.right for index in kernel.indices for atom in atoms_of(index) if isinstance(atom, Quotient | Remainder)
    ]
    sizes = {kernel.axes[-1].extent, *strides, *divisors}
    wanted = [size for size in sizes if not isinstance(size, int) and is_aligned(size, factors)]
    for number in range(len(factors)):
        while factors[number] > 1:
            halved = (*factors[:number], factors[number] // 2, *factors[number + 1 :])
            if not all(is_aligned(size, halved) for size in wanted):
                break
            factors = halved
    return factors


@functools.lru_cache(maxsize=1024)
def specialize(kernel: Kernel, factors: tuple[int, ...]) -> Kernel:
    """The kernel for sizes that are multiples of `factors`. Each symbol then stands for its size over its factor."""
    if set(factors) <= {1}:
        return kernel
    return tidy(kernel.rewritten(with_sizes(kernel, _multiples(kernel.symbols, factors))))


def largest_index(kernel: Kernel, values: Mapping[str, int]) -> int:
    """A bound on every integer that the kernel's index arithmetic passes through."""
    largest = math.prod(evaluate(axis.extent, lambda symbol: values[symbol.name]) for axis in kernel.axes)

    def of_atom(atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return abs(values[atom.name])
        if isinstance(atom, Axis | LookedUp):
            return max(evaluate(atom.extent, lambda symbol: values[symbol.name]) - 1, 0)
        left, right = (of_sum(operand) for operand in atom.operands)
        if isinstance(atom, Quotient):
            return left // max(evaluate(atom.right, lambda symbol: values[symbol.name]), 1) + 1
        return right if isinstance(atom, Remainder) else max(left, right)

    def of_sum(size: Size) -> int:
        nonlocal largest
        bound = sum(abs(c) * math.prod(map(of_atom, monomial)) for monomial, c in terms_of(size).items())
        largest = max(largest, bound)
        return bound

    for index in set(kernel.indices):
        of_sum(index)
    return largest
