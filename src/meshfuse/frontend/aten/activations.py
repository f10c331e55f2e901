"""Activations and their gradients. They compute in float32 or wider, and round once."""

import math

import torch

from meshfuse.frontend.aten.dtypes import FLOATS, NUMBERS
from meshfuse.frontend.aten.rules import Operand, Site, aten, lowers
from meshfuse.graph import primitives as P
from meshfuse.graph.builder import Tensor

# log(normal_cdf(-a)) for a in [0, 6], to 3e-6. Beyond that it keeps falling, as it should.
_LOG_NORMAL_TAIL = (
    *(-0.693143904, -0.797986388, -0.317783296, -0.0374022722),
    *(0.00589722162, -0.000644991, 4.26967272e-05, -1.27179646e-06),
)
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_SLOPE * 0.044715


def exp(site: Site, x: Tensor) -> Tensor:
    return x.map(P.rough_exp if site.may_approximate else P.exp)


def _logistic_of_minus(site: Site, x: Tensor) -> Tensor:
    if not site.may_approximate:
        total = x.map(P.exp) + 1
        return total.map(P.reciprocal_from_one) if total.dtype == torch.float32 else 1 / total
    # Scaled, so that the reciprocal of a finite exponential is never subnormal and flushed.
    return x.map(P.rough_exp).map(P.fma, 0.25, 0.25).map(P.rough_reciprocal) * 0.25


@lowers(aten.relu.default, dtypes=NUMBERS)
def relu(site: Site, x: Tensor) -> Tensor:
    return x.map(P.maximum, 0)


@lowers(aten.threshold_backward.default, dtypes=NUMBERS)
def threshold_backward(site: Site, grad: Tensor, x: Tensor, threshold: Operand) -> Tensor:
    return grad.to(site.dtype).unless(site.wide(x) <= site.wide(threshold), 0)


@lowers(aten.leaky_relu.default, dtypes=FLOATS)
def leaky_relu(site: Site, x: Tensor, negative_slope: Operand = 0.01) -> Tensor:
    return x.widened().where(x.widened() > 0, x.widened() * site.wide(negative_slope))


@lowers(aten.hardtanh.default, dtypes=NUMBERS, converts_numbers=True)
def hardtanh(site: Site, x: Tensor, min_val: Operand = -1, max_val: Operand = 1) -> Tensor:
    return x.map(P.maximum, site.as_tensor(min_val, x.dtype)).map(P.minimum, site.as_tensor(max_val, x.dtype))


@lowers(aten.elu.default, dtypes=FLOATS)
def elu(site: Site, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    x = x.widened()
    return (x * scale).where(x > 0, (x * input_scale).map(P.expm1) * (alpha * scale))


@lowers(aten.sigmoid.default, dtypes=FLOATS)
def sigmoid(site: Site, x: Tensor) -> Tensor:
    return _logistic_of_minus(site, -site.wide(x))


@lowers(aten.sigmoid_backward.default, dtypes=FLOATS)
def sigmoid_backward(site: Site, grad: Tensor, output: Tensor) -> Tensor:
    return site.wide(grad) * (1 - site.wide(output)) * site.wide(output)


@lowers(aten.tanh_backward.default, dtypes=FLOATS)
def tanh_backward(site: Site, grad: Tensor, output: Tensor) -> Tensor:
    return site.wide(grad) * site.wide(output).map(P.fma, -site.wide(output), 1)


@lowers(aten.silu.default, dtypes=FLOATS)
def silu(site: Site, x: Tensor) -> Tensor:
    x = x.widened()
    return x * _logistic_of_minus(site, -x) if site.may_approximate else x / ((-x).map(P.exp) + 1)


@lowers(aten.silu_backward.default, dtypes=FLOATS)
def silu_backward(site: Site, grad: Tensor, x: Tensor) -> Tensor:
    x = site.wide(x)
    gate = _logistic_of_minus(site, -x)
    return site.wide(grad) * gate * x.map(P.fma, 1 - gate, 1)


def _normal_cdf(site: Site, x: Tensor) -> Tensor:
    if not site.may_approximate:
        return (x * math.sqrt(0.5)).map(P.erf).map(P.fma, 0.5, 0.5)
    tail = abs(x).polynomial(*_LOG_NORMAL_TAIL).map(P.rough_exp)
    return tail.unless(x > 0, 1 - tail)


def _tanh_gate(site: Site, x: Tensor) -> Tensor:
    """(1 + tanh(u)) / 2 is the logistic function of 2u, which is cheaper and does not cancel."""
    return _logistic_of_minus(site, x * (x * x).map(P.fma, -_GELU_CUBIC, -_GELU_SLOPE))


@lowers(aten.gelu.default, dtypes=FLOATS)
def gelu(site: Site, x: Tensor, approximate: str = "none") -> Tensor:
    x = x.widened()
    return x * (_tanh_gate(site, x) if approximate == "tanh" else _normal_cdf(site, x))


@lowers(aten.gelu_backward.default, dtypes=FLOATS)
def gelu_backward(site: Site, grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    x = site.wide(x)
    if approximate == "tanh":
        gate = _tanh_gate(site, x)
        slope = gate.map(P.fma, -gate, gate) * (x * x).map(P.fma, 3 * _GELU_CUBIC, _GELU_SLOPE)
    else:
        gate = _normal_cdf(site, x)
        slope = exp(site, x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return site.wide(grad) * x.map(P.fma, slope, gate)
