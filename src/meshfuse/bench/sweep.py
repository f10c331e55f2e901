"""`meshfuse bench sweep`: simple reductions over awkward sizes, axes and layouts, measured as in `kernels.py`.

A cliff is a case much slower than its neighbours.
"""

import argparse
import itertools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from meshfuse.bench import kernels
from meshfuse.bench.workloads import Inputs, Workload

_ROW_LENGTHS = (3, 8, 17, 64, 127, 256, 577, 1024, 2049, 4096, 8191, 16384, 32768, 50257, 65536, 131073, 262144)
_ELEMENTS = 1 << 26
_FEW_ROWS = 8
_IMAGES = (96, 192, 60, 60)
_AXES = "nchw"


def _softmax(dim: int) -> Callable[[Tensor], Tensor]:
    return lambda x: x.softmax(dim)


def _sum_of_squares(*dims: int) -> Callable[[Tensor], Tensor]:
    return lambda x: (x * x).sum(dims)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def _with_rows_of(length: int) -> dict[str, Workload]:
    def many(make: Inputs) -> tuple[Tensor]:
        return (make.batched(_ELEMENTS // length, length),)

    def few(make: Inputs) -> tuple[Tensor]:
        return (make.fixed(_FEW_ROWS, length),)

    return {
        "softmax": Workload(_softmax(1), many),
        "softmax_few": Workload(_softmax(1), few),
        "row_sum": Workload(_sum_of_squares(1), many),
        "row_sum_few": Workload(_sum_of_squares(1), few),
        "column_sum": Workload(_sum_of_squares(0), many),
        "layer_norm_train": Workload(
            _layer_norm, lambda make: (*many(make), *make.scale_and_shift(length)), is_training=True
        ),
    }


def _by_row_length() -> dict[str, Workload]:
    cases = {length: _with_rows_of(length) for length in _ROW_LENGTHS}
    families = cases[_ROW_LENGTHS[0]]
    return {f"{family}/{length}": cases[length][family] for family in families for length in _ROW_LENGTHS}


def _by_axes() -> dict[str, Workload]:
    """Every set of axes of a batch of images, in both layouts."""
    layouts = {
        "nchw": lambda make: (make.batched(*_IMAGES),),
        "nhwc": lambda make: (make.channels_last(*_IMAGES),),
    }
    dims = range(len(_AXES))
    subsets = [subset for count in dims for subset in itertools.combinations(dims, count + 1)]
    workloads = {}
    for layout, arguments in layouts.items():
        for subset in subsets:
            letters = "".join(_AXES[dim] for dim in subset)
            workloads[f"sum_{layout}/{letters}"] = Workload(_sum_of_squares(*subset), arguments)
        for dim in dims:
            workloads[f"softmax_{layout}/{_AXES[dim]}"] = Workload(_softmax(dim), arguments)
    return workloads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kernels.add_arguments(parser, peers=["eager"])  # Inductor would take minutes to compile them all


def run(options: argparse.Namespace) -> int:
    return kernels.run(options, "sweep", _by_row_length() | _by_axes())
