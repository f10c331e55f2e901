"""Running sums, products and extremes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshfuse.frontend.aten.dtypes import FLOATS, NUMBERS
from meshfuse.frontend.aten.rules import Site, aten, lowers
from meshfuse.graph import primitives as P
from meshfuse.graph.builder import Tensor
from meshfuse.graph.combiners import EXP_SUM, LATEST_MAX, LATEST_MIN, PRODUCT, SUM, Combiner


def _scanned(x: Tensor, dim: int, scan: Callable[[Tensor, int], Sequence[Tensor]]) -> Sequence[Tensor]:
    """A 0-dim tensor is a row of one."""
    results = scan(x, dim % x.rank) if x.rank else scan(x.reshape((1,)), 0)
    return [result.reshape(x.shape) for result in results]


def _accumulator(site: Site, x: Tensor) -> Tensor:
    """On the CPU, eager keeps the running value of float32 in float64."""
    return x.to(site.dtype).to(torch.float64 if site.dtype == torch.float32 and not site.on_cuda else site.wide_dtype)


def _register(combiner: Combiner, op: Any) -> None:
    @lowers(op, dtypes=NUMBERS)
    def lower(site: Site, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        return _scanned(_accumulator(site, x), dim, lambda rows, dim: rows.scan(combiner, dim))[0]


_register(SUM, aten.cumsum.default)
_register(PRODUCT, aten.cumprod.default)


@lowers(aten.logcumsumexp.default, aten._logcumsumexp.default, dtypes=FLOATS)
def logcumsumexp(site: Site, x: Tensor, dim: int) -> Tensor:
    peak, total = _scanned(_accumulator(site, x), dim, lambda rows, dim: rows.scan(EXP_SUM, dim, rows.filled(1)))
    return peak + total.map(P.log)


def _register_extreme(combiner: Combiner, op: Any) -> None:
    @lowers(op)
    def lower(site: Site, x: Tensor, dim: int) -> Sequence[Tensor]:
        if x.node.numel == 0:
            return x, x
        return _scanned(x.widened(), dim, lambda rows, dim: rows.scan(combiner, dim, rows.places(dim)))


_register_extreme(LATEST_MAX, aten.cummax.default)
_register_extreme(LATEST_MIN, aten.cummin.default)
