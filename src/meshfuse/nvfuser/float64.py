"""A definition's results in float64, and how far from them rounding alone can take a result.

That distance is measured. The definition is run a few more times in float64, with each step's result rounded up or
down at random to its real dtype. Where large terms cancel, these runs land far apart.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from meshfuse.nvfuser import printing
from meshfuse.nvfuser.dtypes import widened
from meshfuse.nvfuser.enums import DataType
from meshfuse.nvfuser.fusion import Fusion
from meshfuse.nvfuser.recorder import defined_by
from meshfuse.nvfuser.runner import Runner
from meshfuse.nvfuser.values import Step

_NOISY_RUNS = 4
_MARGIN = 4  # times the largest error of so few runs
_WIDER = dict.fromkeys(("Half", "BFloat16", "Float"), DataType.Double) | {"ComplexFloat": DataType.ComplexDouble}
_ONLY_IN_THEIR_DTYPE = frozenset({"uniform", "normal", "nextafter", "grouped_mm", "scaled_mm"})


@dataclass(frozen=True)
class Bounds:
    exact: torch.Tensor
    allowed: torch.Tensor | None  # for each element; None for integers

    def admits(self, result: torch.Tensor, tolerance: float) -> bool:
        if self.allowed is None or result.shape != self.exact.shape:
            return False
        result = result.to(self.exact)
        is_close = torch.isclose(result, self.exact, tolerance, tolerance, equal_nan=True)
        return bool((is_close | ((result - self.exact).abs() <= self.allowed)).all())


def can_compute(fusion: Fusion) -> bool:
    def has_dropout(step: Step) -> bool:
        if step.name not in ("sdpfa_fwd", "sdpfa_bwd"):
            return False
        probability = step.numbers[0]
        return probability is not None and getattr(probability, "known", None) != 0

    return not any(step.name in _ONLY_IN_THEIR_DTYPE or has_dropout(step) for step in fusion.steps())


def bounds(
    fusion: Fusion,
    inputs: list[Any],
    unfused: Sequence[torch.Tensor],
    run: Callable[[Runner, list[Any]], list[torch.Tensor]],
) -> list[Bounds]:
    """`unfused` are PyTorch's results in the definition's own dtypes, and `run` gives a list like them."""
    wide = defined_by(printing.source(fusion), SimpleNamespace(**{**DataType.__members__, **_WIDER}))
    inputs = [x.to(value.torch_dtype) if torch.is_tensor(x) else x for x, value in zip(inputs, wide.inputs())]
    exact = run(Runner(wide), inputs)
    errors = [*map(_distance, unfused, exact)]
    noisy = Runner(wide, _RandomRounding(dict(zip(wide.steps(), fusion.steps(), strict=True))))
    with torch.random.fork_rng({x.device.index for x in exact if x.is_cuda}):
        for _ in range(_NOISY_RUNS):
            errors = [*map(torch.maximum, errors, map(_distance, run(noisy, inputs), exact))]
    return [Bounds(x, _allowed(error) if _is_inexact(x) else None) for x, error in zip(exact, errors)]


def _is_inexact(x: Any) -> bool:
    return torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())


def _distance(result: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Zero where either is not finite."""
    dtype = torch.complex128 if exact.is_complex() else torch.float64
    return (result.to(dtype) - exact.to(dtype)).abs().nan_to_num(0, 0)


def _allowed(errors: torch.Tensor) -> torch.Tensor:
    """In a large tensor, some elements come out right in every run by chance."""
    return _MARGIN * errors.clamp(min=errors.median())


class _RandomRounding:
    """Computes the steps of the float64 definition."""

    def __init__(self, originals: dict[Step, Step]) -> None:
        self._originals = originals

    def __call__(self, step: Step, arguments: Sequence[Any]) -> Any:
        dtypes = [result.torch_dtype for result in self._originals[step].results]
        if step.summed and _is_inexact(terms := arguments[0]):
            # In any order, the error of a sum stays near epsilon times the sum of its terms' magnitudes.
            count = math.prod(int(terms.size(dim)) for dim in step.summed)
            arguments = [_shaken(terms, torch.finfo(widened(dtypes[0])).eps * math.sqrt(count)), *arguments[1:]]
        computed = step.compute(*arguments)
        return tuple(map(_rounded, computed, dtypes)) if len(dtypes) > 1 else _rounded(computed, dtypes[0])


def _shaken(x: torch.Tensor, epsilon: float) -> torch.Tensor:
    return x * (1 + epsilon * (2 * torch.rand(x.shape, dtype=torch.float64) - 1))


def _rounded(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A value that `dtype` holds exactly stays as it is, so a view or a cast upward adds no error."""
    if not _is_inexact(x) or x.dtype == dtype:
        return x
    nearest = x.to(dtype).to(x.dtype)
    return torch.where(nearest == x, x, _shaken(x, torch.finfo(dtype).eps).to(dtype).to(x.dtype))
