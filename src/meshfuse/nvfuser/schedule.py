"""`fd.sched`, with the functions of both `nvfuser_direct.schedule` and the older module's `SchedOperators`."""

import contextvars
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from meshfuse.nvfuser.enums import (
    BLOCK_AXES,
    DISTRIBUTING,
    CacheOp,
    LoadStoreOpType,
    MemoryType,
    ParallelType,
    SchedulerType,
)
from meshfuse.nvfuser.fusion import Fusion, current
from meshfuse.nvfuser.ops import operands
from meshfuse.nvfuser.scheduling import heuristics, inlining, replay
from meshfuse.nvfuser.scheduling.idm import permissive_sets
from meshfuse.nvfuser.scheduling.params import HeuristicParams
from meshfuse.nvfuser.values import TensorView

#: While the `schedule` method of a definition runs, the inputs of the `execute` that called it.
inputs_being_executed: contextvars.ContextVar[Sequence[Any]] = contextvars.ContextVar("meshfuse.nvfuser.inputs")

# One tensor. `nvfuser_direct` has these as methods.

_set_device_mesh = TensorView.set_device_mesh


def split(arg: TensorView, dim: int, factor: int, inner_split: bool = True) -> None:
    arg.split(dim, factor, inner_split)


def merge(arg: TensorView, dim: int) -> None:
    arg.merge(dim)


def reorder(arg: TensorView, old2new: Mapping[int, int] | Sequence[int]) -> TensorView:
    return arg.reorder(old2new)


def parallelize(tensor: TensorView, axis: int, parallel_type: ParallelType) -> None:
    tensor.axis(axis).parallelize(parallel_type)


def rfactor(arg: TensorView, dims: Sequence[int]) -> TensorView:
    return arg.rfactor(dims)


reduction_factor = rfactor


def cache_before(tensor: TensorView, op_type: LoadStoreOpType = LoadStoreOpType.set) -> TensorView:
    return tensor.cache_before(op_type)


def cache_after(
    tensor: TensorView, op_type: LoadStoreOpType = LoadStoreOpType.set, cache_op: CacheOp = CacheOp.unspecified
) -> TensorView:
    return tensor.cache_after(op_type, cache_op)


def cache_fork(tensor: TensorView) -> TensorView:
    return tensor.cache_fork()


def set_memory_type(tensor: TensorView, memory_type: MemoryType) -> None:
    tensor.set_memory_type(memory_type)


def set_allocation_as_loop(arg: TensorView) -> None:
    arg.set_allocation_domain(arg.get_loop_domain(), True)


def warp_specialize(
    tv: TensorView,
    number_of_stages: int,
    prefetch_distance: int,
    parallel_type: ParallelType,
    num_registers: tuple[int, int] | None = None,
) -> None:
    if number_of_stages < 2 or not -number_of_stages <= prefetch_distance < number_of_stages:
        raise RuntimeError(
            f"warp_specialize() of {tv.name} needs at least 2 stages and a shorter prefetch distance, "
            f"but was given {number_of_stages} and {prefetch_distance}"
        )
    if parallel_type not in BLOCK_AXES:
        raise RuntimeError(f"warp_specialize() of {tv.name} takes an axis of the block, not {parallel_type}")
    tv.fusion.begin_hand_scheduling()
    tv.fusion.warp_specialized.append(tv)


# Looking


def tensors() -> list[TensorView]:
    return current().tensors()


def is_reduction(tensor: TensorView) -> bool:
    return any(axis.is_reduction() for axis in tensor.domains.root)


def to_string(tensor: TensorView) -> str:
    return repr(tensor)


def user_schedule_ir() -> str:
    return current().print_math()


# From one tensor to others. With no selected tensors, these apply to all.


def _reference(function: str, given: Any, older: dict[str, Any]) -> TensorView:
    """The older module calls this argument `tensor`."""
    reference = operands.tensor(function, older.pop("tensor", given))
    if older:
        raise TypeError(f"{function}() got an unexpected keyword argument {next(iter(older))!r}")
    if reference not in reference.fusion.tensors():
        raise RuntimeError(f"{function}() was given {reference.name}, which leads to no output; call add_output first")
    return reference


def _selected(function: str, fusion: Fusion, selected: Iterable[Any]) -> list[TensorView]:
    """Each comes after its operands."""
    chosen = {operands.tensor(function, tensor) for tensor in selected}
    if stranger := next((tensor for tensor in chosen if tensor.fusion is not fusion), None):
        raise RuntimeError(f"{function}() was given {stranger.name}, which belongs to another FusionDefinition")
    return [tensor for tensor in fusion.tensors() if not chosen or tensor in chosen]


def transform_like(reference_tv: Any = None, selected_tensors: Iterable[TensorView] = (), **older: Any) -> None:
    reference = _reference("transform_like", reference_tv, older)
    replay.transform_like(reference, set(_selected("transform_like", reference.fusion, selected_tensors)))


def bounded_transform_backward(
    reference_tv: TensorView, pos: int, to: Collection[TensorView], propagate_parallel_type: bool = False
) -> None:
    """Transforms the tensors that lie between those in `to` and the reference, and leaves those in `to` alone."""
    reference = _reference("bounded_transform_backward", reference_tv, {})
    if not to:
        raise RuntimeError("bounded_transform_backward() needs at least one tensor in `to`, at which it stops")
    after, before = set(to), {reference}
    for tensor in (ordered := reference.fusion.tensors()):
        if after.intersection(tensor.producers()):
            after.add(tensor)
    for tensor in reversed(ordered):
        if tensor in before:
            before.update(tensor.producers())
    between = (after & before).difference(to)
    loops = inlining.loop_count("bounded_transform_backward", reference, pos)
    replay.transform_like(reference, between, loops)
    if propagate_parallel_type and between:
        types = set(ParallelType) - {ParallelType.vectorize, ParallelType.mma}
        parallelize_like(reference, pos, between, types)


def parallelize_like(
    reference_tv: Any = None,
    pos: int = -1,
    selected_tensors: Iterable[TensorView] = (),
    selected_parallel_types: Collection[ParallelType] = (),
    propagate_padding: bool = True,
    **older: Any,
) -> None:
    """Gives the parallel types of the reference's first `pos` loops to the same loops of other tensors."""
    reference = _reference("parallelize_like", reference_tv, older)
    sets = permissive_sets(reference.fusion)
    loops = reference.domains.loop[: inlining.loop_count("parallelize_like", reference, pos)]
    types = {sets.representative(axis): axis.parallel_type for axis in reversed(loops)}
    for tensor in _selected("parallelize_like", reference.fusion, selected_tensors):
        unused = {key: each for key, each in types.items() if each in (selected_parallel_types or ParallelType)}
        for axis in tensor.domains.loop if tensor.made_by and tensor is not reference else ():
            parallel_type = unused.pop(sets.representative(axis), None)
            if parallel_type is not None and axis.parallel_type not in DISTRIBUTING:
                axis.parallelize(parallel_type)


def inline_most(selected_tensors: Iterable[TensorView] = ()) -> None:
    selected = [operands.tensor("inline_most", tensor) for tensor in selected_tensors]
    fusion = selected[0].fusion if selected else current()
    inlining.inline_most(fusion, _selected("inline_most", fusion, selected))


def inline_at(
    reference_tv: Any = None,
    pos: int = -1,
    best_effort: bool = False,
    selected_tensors: Iterable[TensorView] = (),
    **older: Any,
) -> None:
    reference = _reference("inline_at", reference_tv, older)
    inlining.inline_like(reference, pos, best_effort, _selected("inline_at", reference.fusion, selected_tensors))


# The automatic schedulers. The older module leaves out the fusion and the inputs, which are those being executed.


def can_schedule(fusion: Any = None, scheduler_type: Any = None, inputs: Any = None) -> tuple[bool, str]:
    """The answer, and the reason for it."""
    return heuristics.can_schedule(*_fusion_and_scheduler(fusion, scheduler_type))


def find_compatible_schedulers(fusion: Fusion | None = None, inputs: Any = None) -> list[SchedulerType]:
    return heuristics.compatible_schedulers(fusion or current())


def compute_heuristics(fusion: Any = None, scheduler_type: Any = None, inputs: Any = None) -> HeuristicParams:
    fusion, scheduler_type = _fusion_and_scheduler(fusion, scheduler_type)
    if inputs is None and (inputs := inputs_being_executed.get(None)) is None:
        raise RuntimeError("a scheduler needs the fusion's inputs: pass them, or call it from a `schedule` method")
    fusion.computed_heuristic = heuristics.compute_heuristics(fusion, scheduler_type, inputs)
    return fusion.computed_heuristic


def compute_pointwise_heuristics() -> HeuristicParams:
    return compute_heuristics(SchedulerType.pointwise)


def compute_reduction_heuristics() -> HeuristicParams:
    return compute_heuristics(SchedulerType.reduction)


def compute_matmul_heuristics() -> HeuristicParams:
    return compute_heuristics(SchedulerType.matmul)


def schedule(
    fusion: Any = None,
    scheduler_type: Any = None,
    inputs: Any = None,
    *,
    heuristic_params: Any = None,
    heuristic: Any = None,
) -> HeuristicParams:
    """Takes the inputs, or parameters. With no arguments, it applies the parameters that were computed last."""
    params = inputs if isinstance(inputs, HeuristicParams) else heuristic_params
    if fusion is None and scheduler_type is None and heuristic is None:
        if (params := current().computed_heuristic) is None:
            raise RuntimeError("schedule() needs a SchedulerType, or an earlier call of `compute_*_heuristics`")
        scheduler_type = params.scheduler_type
    fusion, scheduler_type = _fusion_and_scheduler(fusion, scheduler_type or heuristic)
    heuristics.require_compatible(fusion, scheduler_type)
    fusion.begin_hand_scheduling()
    fusion.heuristic = params or compute_heuristics(fusion, scheduler_type, inputs)
    return fusion.heuristic


def _fusion_and_scheduler(first: Any, second: Any) -> tuple[Fusion, SchedulerType]:
    return (first, second) if isinstance(first, Fusion) else (current(), first or second)
