"""Checks of the plain Python arguments of a definition. The exception types and opening words are nvFuser's."""

import operator
from collections.abc import Iterable
from typing import Any


def incompatible(function: str, problem: str) -> TypeError:
    return TypeError(f"{function}(): incompatible function arguments. {problem}")


def integer(function: str, parameter: str, value: Any) -> int:
    if not hasattr(type(value), "__index__") or not -(2**63) <= operator.index(value) < 2**63:
        raise incompatible(function, f"`{parameter}` takes 64-bit integers, not {value!r}")
    return operator.index(value)


def listed(function: str, parameter: str, values: Any) -> list[Any]:
    if not isinstance(values, Iterable) or isinstance(values, str):
        raise incompatible(function, f"`{parameter}` takes a list, not {values!r}")
    return list(values)


def integers(function: str, parameter: str, values: Any) -> list[int]:
    return [integer(function, parameter, value) for value in listed(function, parameter, values)]


def axis(function: str, operand: str, dim: Any, rank: int) -> int:
    """Counted from the front."""
    if not -rank <= integer(function, "dim", dim) < rank:
        raise RuntimeError(
            f"Tried to access out of boundary index {dim}. total index: {rank}. "
            f"{function}() was given an axis that {operand} does not have."
        )
    return operator.index(dim) % rank


def permutation(function: str, parameter: str, values: Any, operand: str, rank: int) -> list[int]:
    order = integers(function, parameter, values)
    given = f"{function}() of {operand}, which has {rank} axes, was given {order}"
    if len(order) != rank:
        raise RuntimeError(
            f"Operator {function} expects `{parameter}` argument to have the same length as input: {given}"
        )
    if not all(-rank <= dim < rank for dim in order):
        raise RuntimeError(f"{parameter} argument is out of range, expects [{-rank}, {rank - 1}]: {given}")
    if len({dim % rank for dim in order}) < rank:
        raise RuntimeError(f"duplicated {'dimension' if parameter == 'dims' else parameter} entries: {given}")
    return [dim % rank for dim in order]


def require_extents(function: str, extents: Iterable[Any]) -> None:
    """None stands for an extent that is not known yet."""
    for index, extent in enumerate(extents):
        if extent is not None and extent < -1:
            raise RuntimeError(
                f"The value {extent} at index {index} was neither symbolic(-1), zero_element(0), broadcast(1), "
                f"or static(>1). It is in the shape given to {function}()."
            )
