"""`fd.sched`. The older `nvfuser` module placed tensors on a mesh through it; all else in it is hand scheduling."""

from collections.abc import Sequence
from typing import Any

from meshfuse.nvfuser.enums import ParallelType
from meshfuse.nvfuser.fusion import current
from meshfuse.nvfuser.left_out import schedules_by_hand
from meshfuse.nvfuser.values import TensorView

_set_device_mesh = TensorView.set_device_mesh
reorder = TensorView.reorder


def tensors() -> list[TensorView]:
    return [value for value in current().vals() if isinstance(value, TensorView)]


def split(arg: TensorView, dim: int, factor: int, inner_split: bool = True) -> None:
    arg.split(dim, factor, inner_split)


def parallelize(tensor: TensorView, axis: int, parallel_type: ParallelType) -> None:
    tensor.axis(axis).parallelize(parallel_type)


def rfactor(arg: TensorView, dims: Sequence[int]) -> TensorView:
    return arg.rfactor(dims)


def set_allocation_as_loop(arg: TensorView) -> None:
    arg.set_allocation_domain(arg.get_loop_domain(), True)


def __getattr__(name: str) -> Any:
    if name.startswith("_"):  # tools probe modules for such names
        raise AttributeError(name)

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise schedules_by_hand(f"fd.sched.{name}")

    return refuse
