"""`nn.init.trunc_normal_` with one draw for each element.

Newer releases of torch draw again until all values are in range. That loop cannot be traced, and outside a trace
the values of a DTensor would depend on its mesh.
"""

import math
from typing import Any

import torch

_LEAST_MASS = 1e-6  # further out in a tail, float64 cannot tell the values' ranks apart


def applies(mean: Any, std: Any, low: Any, high: Any, generator: Any = None) -> bool:
    """The arguments are Dynamo's variables."""
    options = [mean, std, low, high, *([generator] if generator is not None else [])]
    if not all(option.is_python_constant() for option in options):
        return False
    mean, std, low, high, *generators = (option.as_python_constant() for option in options)
    return not any(generators) and std > 0 and _erf(high, mean, std) - _erf(low, mean, std) > 2 * _LEAST_MASS


def fill(x: torch.Tensor, mean: float, std: float, low: float, high: float, generator: None = None) -> torch.Tensor:
    """By the inverse of the distribution function."""
    with torch.no_grad():
        uniform = torch.empty_like(x, dtype=torch.float64).uniform_(_erf(low, mean, std), _erf(high, mean, std))
        return x.copy_((uniform.erfinv() * (std * math.sqrt(2)) + mean).clamp(low, high))


def _erf(value: float, mean: float, std: float) -> float:
    return math.erf((value - mean) / (std * math.sqrt(2)))
