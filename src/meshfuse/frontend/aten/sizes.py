"""torch's SymInts as our polynomials. This is the only place that touches sympy."""

import functools
from typing import Any

import sympy
import torch

from meshfuse.frontend.torch_internals import FloorDiv, Max, Min, Mod, PythonMod, PythonPrinter
from meshfuse.graph.ir import Shape
from meshfuse.graph.symbolic import Formula, Size, Symbol, is_nonnegative, larger, product, smaller, total


class SizeConverter:
    def __init__(self) -> None:
        self._converted: dict[sympy.Expr, Size] = {}

    def inside(self) -> "SizeConverter":
        """For a body of control flow, which knows these sizes, and keeps its own to itself."""
        inner = SizeConverter()
        inner._converted = dict(self._converted)
        return inner

    def shape(self, tensor: torch.Tensor) -> Shape:
        return tuple(1 if _may_have_broadcast(extent) else self.size(extent) for extent in tensor.shape)

    def strides(self, tensor: torch.Tensor) -> Shape:
        return tuple(self.size(stride) for stride in tensor.stride())

    def size(self, size: int | torch.SymInt) -> Size:
        return size if isinstance(size, int) else self._convert(size.node.expr, size.node.shape_env)

    def knows(self, size: torch.SymInt) -> bool:
        """Whether it follows from the sizes converted so far."""
        return all(symbol in self._converted for symbol in size.node.expr.free_symbols)

    def _convert(self, expr: sympy.Expr, environment: Any) -> Size:
        if expr not in self._converted:
            self._converted[expr] = self._translate(expr, environment)
        return self._converted[expr]

    def _translate(self, expr: sympy.Expr, environment: Any) -> Size:
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol:
            return _symbol(expr, environment)
        if all(argument.is_integer for argument in expr.args):
            operands = [self._convert(argument, environment) for argument in expr.args]
            match expr:
                case sympy.Add():
                    return total(operands)
                case sympy.Mul():
                    return product(operands)
                case sympy.Pow() if isinstance(operands[1], int) and operands[1] >= 0:
                    return product([operands[0]] * operands[1])
                case FloorDiv() if is_nonnegative(operands[1]):
                    return operands[0] // operands[1]
                case Mod() | PythonMod() if is_nonnegative(operands[1]):
                    return operands[0] % operands[1]
                case Min() | sympy.Min():
                    return functools.reduce(smaller, operands)
                case Max() | sympy.Max():
                    return functools.reduce(larger, operands)
        name, minimum, hint = f"e{len(self._converted)}", _minimum(expr, environment), _hint(expr, environment)
        if not all(symbol.is_integer for symbol in expr.free_symbols):
            return Symbol(name, minimum, hint)  # bound by the call that computes it
        needs = {symbol: self._convert(symbol, environment) for symbol in sorted(expr.free_symbols, key=str)}
        printer = PythonPrinter()
        printer._print_Symbol = lambda symbol: f"({needs[symbol]})"
        return Formula(f"e{len(self._converted)}", minimum, hint, printer.doprint(expr), tuple(needs.values()))


def _may_have_broadcast(extent: int | torch.SymInt) -> bool:
    """Tracing broadcasts a size like `n // 3` if it is 1 now, yet leaves it symbolic. This guards on its being 1."""
    if isinstance(extent, int) or extent.node.expr.is_Symbol or not _has_hint(extent.node.expr):
        return False
    return _hint(extent.node.expr, extent.node.shape_env) == 1 and bool(extent == 1)


def _symbol(symbol: sympy.Symbol, environment: Any) -> Size:
    """A size that guards hold to be a multiple of n becomes n times a symbol, so that reshapes of it factor."""
    divisors = [fact.args[1] for fact in environment.divisible if fact.args[0] == symbol and fact.args[1].is_Integer]
    factor = int(sympy.lcm(divisors)) if divisors and _has_hint(symbol) else 1
    minimum = _minimum(symbol, environment)
    name = symbol.name if factor == 1 else f"{symbol.name}_by_{factor}"
    return Symbol(name, minimum and -(-minimum // factor), _hint(symbol, environment) // factor) * factor


def _minimum(expr: sympy.Expr, environment: Any) -> int | None:
    lower = environment.bound_sympy(expr).lower
    return int(lower) if lower.is_Integer else None


def _has_hint(expr: sympy.Expr) -> bool:
    return not any(symbol.name.startswith(("u", "zuf")) for symbol in expr.free_symbols)


def _hint(expr: sympy.Expr, environment: Any) -> int:
    hint = getattr(environment, "optimization_hint", None) or environment.size_hint  # renamed in torch 2.12
    return int(hint(expr)) if _has_hint(expr) else 1024
