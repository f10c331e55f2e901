"""`_foreach_*` ops, which apply another op's rule to each tensor of their lists."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from meshfuse.frontend.aten import activations, arithmetic, casts, division, pointwise, reductions
from meshfuse.frontend.aten.rules import RULES, Site, aten, lowers
from meshfuse.graph.builder import Tensor

_UNARY = (
    "abs neg sign reciprocal sqrt rsqrt exp expm1 log log1p log2 log10 sin cos tanh erf floor ceil trunc round frac"
)


def _zero(site: Site, x: Tensor) -> Tensor:
    return x.filled(0)


def _norm(site: Site, x: Tensor, ord: float = 2, dtype: Any = None) -> Tensor:
    return reductions.vector_norm(site, x, ord)


_ELEMENT_RULES: dict[str, Callable[..., Tensor]] = {
    **{name: RULES[getattr(aten, name).default].lower for name in _UNARY.split()},
    "add": arithmetic.add,
    "sub": arithmetic.sub,
    "mul": arithmetic.mul,
    "div": division.div,
    "pow": arithmetic.power,
    "lerp": arithmetic.lerp,
    "addcmul": arithmetic.addcmul,
    "addcdiv": arithmetic.addcdiv,
    "maximum": pointwise.maximum,
    "minimum": pointwise.minimum,
    "clamp_min": pointwise.maximum,
    "clamp_max": pointwise.minimum,
    "copy": casts.copy,
    "sigmoid": activations.sigmoid,
    "zero": _zero,
    "norm": _norm,
}


def _holds_floats(*args: Any, **kwargs: Any) -> bool:
    tensors = [x for argument in args if isinstance(argument, list) for x in argument if isinstance(x, torch.Tensor)]
    packs_scalars = any(isinstance(argument, torch.Tensor) and argument.dim() > 0 for argument in args)
    return all(tensor.is_floating_point() for tensor in tensors) and not packs_scalars


def _register(name: str, rule: Callable[..., Tensor]) -> None:
    @lowers(getattr(aten, f"_foreach_{name}"), when=_holds_floats)
    def lower(site: Site, *args: Any, **kwargs: Any) -> list[Tensor]:
        def element(argument: Any, number: int) -> Any:
            return argument[number] if isinstance(argument, list) else argument

        return [
            rule(replace(site, results=[result]), *(element(argument, number) for argument in args), **kwargs)
            for number, result in enumerate(site.results)
        ]


for _name, _rule in _ELEMENT_RULES.items():
    _register(_name, _rule)
