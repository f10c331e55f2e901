"""Choices that depend on whether a symbolic size is small."""

from collections.abc import Mapping

from meshfuse.graph.ir import Graph, Input
from meshfuse.graph.symbolic import Atom, Size, evaluate, hint, is_nonnegative, leaves_of


class Limits:
    """Answers whether a size is within a limit, and remembers the answers that another call might change."""

    def __init__(self, graph: Graph, values: Mapping[Atom, int] | None = None) -> None:
        """`values` are those of `symbols` in one call. By default they are the ones that were traced."""
        inputs = [(node, node.op) for node in graph.nodes if isinstance(node.op, Input)]
        sizes = [size for node, op in inputs for size in (node.shape if node.type else (op.value or 0,))]
        #: Those that the arguments of a call give away.
        self.symbols = sorted(frozenset().union(*map(leaves_of, sizes)), key=lambda symbol: symbol.key)
        self.values = values or {symbol: hint(symbol) for symbol in self.symbols}
        self.answers: dict[tuple[Size, int], bool] = {}

    def allow(self, size: Size, limit: int) -> bool:
        if isinstance(size, int):
            return size <= limit
        if not leaves_of(size) <= self.values.keys() or is_nonnegative(size - limit - 1):
            return False
        return self.answers.setdefault((size, limit), evaluate(size, self.values.__getitem__) <= limit)

    def are_equal(self, left: Size, right: Size) -> bool:
        """Tracing gives two tensors' extents different symbols unless some op has compared them."""
        return self.allow(left - right, 0) and self.allow(right - left, 0)

    def hold_for(self, values: Mapping[Atom, int]) -> bool:
        """Whether a call with these values would get the same answers."""
        return all(
            (evaluate(size, values.__getitem__) <= limit) == answer for (size, limit), answer in self.answers.items()
        )
