"""Where the host program gets the values of symbolic sizes."""

from collections.abc import Iterable

from meshfuse.graph.ir import Input, Node, Result
from meshfuse.graph.symbolic import Formula, Size, Symbol, atoms_of, substitute
from meshfuse.host.ir import BindSize, Statement


class SizeBinder:
    """Reads each symbol from the first argument or result whose value, shape or strides give it away."""

    def __init__(self, statements: list[Statement]) -> None:
        self.statements = statements
        self.bound: set[Symbol] = set()

    def learn_from(self, named: Iterable[tuple[Node, str]]) -> None:
        known: list[tuple[Size, str, str]] = []
        for node, name in named:
            assert isinstance(node.op, Input | Result)
            if node.op.value is not None:
                known.insert(0, (node.op.value, name, name))
            if node.type:
                known += [(extent, f"{name}.size({dim})", name) for dim, extent in enumerate(node.shape)]
                known += [(stride, f"{name}.stride({dim})", name) for dim, stride in enumerate(node.op.strides)]
        known = [fact for fact in known if not isinstance(fact[0], int)]
        while any([self._solve(*fact) for fact in known]):  # noqa: C419 - every fact gets its turn in each round
            pass

    def _solve(self, size: Size, source: str, name: str) -> bool:
        """Bind the one unknown symbol in `size`, if it is linear in it."""
        unknown = {atom for atom in atoms_of(size) if isinstance(atom, Symbol)} - self.bound
        if len(unknown) != 1:
            return False
        (symbol,) = unknown
        rest = substitute(size, {symbol: 0})
        factor = substitute(size, {symbol: 1}) - rest
        if size != symbol * factor + rest or (not isinstance(factor, int) and not source.startswith(f"{name}.s")):
            return False
        solution = source if rest == 0 else f"({source} - ({rest}))"
        self.statements.append(BindSize(symbol.name, solution if factor == 1 else f"{solution} // ({factor})", name))
        self.bound.add(symbol)
        return True

    def require(self, sizes: Iterable[Size]) -> None:
        for size in sizes:
            for symbol in () if isinstance(size, int) else atoms_of(size):
                if isinstance(symbol, Formula) and symbol not in self.bound:
                    self.require(symbol.needs)
                    self.statements.append(BindSize(symbol.name, symbol.source))
                    self.bound.add(symbol)
                elif isinstance(symbol, Symbol) and symbol not in self.bound:
                    raise AssertionError(f"nothing in the graph gives the size {symbol} its value")
