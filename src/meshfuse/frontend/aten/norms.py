"""Softmax and layer norm. Their gradients need nothing from inside them, so autograd sees them whole."""

import math
from collections.abc import Sequence
from typing import Any

from meshfuse.frontend.aten.activations import exp
from meshfuse.frontend.aten.dtypes import FLOATS
from meshfuse.frontend.aten.reductions import count, mean_over, squared_deviations
from meshfuse.frontend.aten.rules import Operand, Site, aten, lowers, wrap_dims
from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import compute_dtype
from meshfuse.graph.builder import Tensor
from meshfuse.graph.combiners import MAX, SUM
from meshfuse.graph.symbolic import Size


@lowers(aten._softmax.default, dtypes=FLOATS)
def softmax(site: Site, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    x, dims = x.widened(), wrap_dims(dim, x.rank)
    weights = exp(site, x - x.reduce(MAX, dims))
    return weights * (1 / weights.reduce(SUM, dims))


@lowers(aten._safe_softmax.default, dtypes=FLOATS)
def safe_softmax(site: Site, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """A row that is masked out entirely gives zeros."""
    x = x.to(site.dtype)
    return softmax(site, x, dim, False).unless(x.widened().reduce(MAX, wrap_dims(dim, x.rank)).equals(-math.inf), 0)


def _has_matching_dtypes(x: Any, normalized_shape: Any, weight: Any, bias: Any, eps: Any) -> bool:
    """Only the CPU takes float32 parameters with a 16-bit input."""
    dtypes = {parameter.dtype for parameter in (weight, bias) if parameter is not None}
    return dtypes <= {x.dtype} or (x.device.type == "cpu" and dtypes == {compute_dtype(x.dtype)})


@lowers(aten.native_layer_norm.default, when=_has_matching_dtypes, dtypes=FLOATS)
def layer_norm(
    site: Site, x: Tensor, normalized_shape: Sequence[Size], weight: Tensor | None, bias: Tensor | None, eps: Operand
) -> tuple[Tensor, Tensor, Tensor]:
    dims = range(x.rank - len(normalized_shape), x.rank)
    squares, mean = squared_deviations(site, x, dims, compute_dtype(x.dtype))
    x = x.widened()
    rstd = (squares / count(site, x, dims) + site.as_tensor(eps, x.dtype)).map(P.rsqrt)
    result = (x - mean) * rstd
    if weight is not None and bias is not None:
        result = result.map(P.fma, weight.to(x.dtype), bias.to(x.dtype))
    elif weight is not None:
        result = result * weight.to(x.dtype)
    elif bias is not None:
        result = result + bias.to(x.dtype)
    return result, mean, rstd


@lowers(aten.native_layer_norm_backward.default, dtypes=FLOATS)
def layer_norm_backward(
    site: Site,
    grad: Tensor,
    x: Tensor,
    normalized_shape: Sequence[Size],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    x, first = x.widened(), x.rank - len(normalized_shape)
    row, rows = range(first, x.rank), range(first)
    grad, mean, rstd = grad.to(x.dtype), mean.to(x.dtype), rstd.to(x.dtype)
    normalized = (x - mean) * rstd
    scaled = grad if weight is None else grad * weight.to(x.dtype)
    centred = scaled - mean_over(site, scaled, row)
    x_grad = normalized.map(P.fma, -mean_over(site, scaled * normalized, row), centred) * rstd
    weight_grad = (grad * normalized).reduce(SUM, rows).reshape(x.shape[first:])
    return x_grad, weight_grad, grad.reduce(SUM, rows).reshape(x.shape[first:])
