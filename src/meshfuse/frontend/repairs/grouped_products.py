"""Gives the grouped matmul of transformers a gradient that can be traced.

Its mixtures of experts call that op in any dtype but bfloat16. In transformers 5.17 the op's backward branches on the
values of the offsets, which a trace does not have.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

GROUPED_MATMUL = "transformers.grouped_mm_fallback"


def grouped_matmul(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    return _GroupedMatmul.apply(input, weight, offs)


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights, ends)
        return torch.ops.transformers.grouped_mm_fallback(rows, weights, ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, weights, ends = ctx.saved_tensors
        of_rows = torch.ops.transformers.grouped_mm_fallback(gradient, weights.mT, ends)
        return of_rows, _product_of_each_group(rows.mT, gradient, ends), None


@torch.library.custom_op("meshfuse::product_of_each_group", mutates_args=())
def _product_of_each_group(columns: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    """What `torch._grouped_mm` gives for two matrices, in any dtype and with any strides."""
    products = _unset_products(columns, rows, ends)
    for product, (start, end) in zip(products, itertools.pairwise([0, *ends.tolist()])):
        torch.mm(columns[:, start:end], rows[start:end], out=product)
    return products


@_product_of_each_group.register_fake
def _unset_products(columns: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(ends.shape[0], columns.shape[0], rows.shape[1])
