"""nvFuser's automatic schedulers. Each takes one kind of fusion, and here all of them stand for our own planner."""

from collections.abc import Iterable
from typing import Any

from meshfuse.nvfuser.axes import IterDomain
from meshfuse.nvfuser.enums import SchedulerType
from meshfuse.nvfuser.fusion import Fusion
from meshfuse.nvfuser.inputs import memory_order
from meshfuse.nvfuser.runner import Runner
from meshfuse.nvfuser.scheduling.idm import permissive_sets
from meshfuse.nvfuser.scheduling.params import HeuristicParams, PointwiseParams, ReductionParams
from meshfuse.nvfuser.scheduling.steering import Shape, Steering
from meshfuse.nvfuser.values import TensorView

# nvFuser gives each of these to PyTorch, in a segment of its own.
_EVALUATED = frozenset(
    {"matmul", "linear", "grouped_mm", "scaled_mm", "sdpfa_fwd", "sdpfa_bwd", "embedding_fwd", "scatter"}
    | {"index_put_accumulate", "argsort", "topk", "cumsum", "cumprod", "cummax", "cummin"}
)
_RESIZES = frozenset({"slice", "pad", "cat"})
_PERSISTENT = (SchedulerType.inner_persistent, SchedulerType.outer_persistent, SchedulerType.inner_outer_persistent)


class Survey:
    """What the schedulers look at in a fusion."""

    def __init__(self, fusion: Fusion) -> None:
        self._fusion, self._sets = fusion, permissive_sets(fusion)
        self._steps = [step for step in fusion.steps() if step.results[0].is_tensor()]
        self._reductions = [x for x in fusion.tensors() if any(axis.is_reduction() for axis in x.domains.root)]

    def refusal(self, scheduler: SchedulerType) -> str | None:
        """Why a scheduler does not take the fusion, if it does not."""
        names = {step.name for step in self._steps}
        match scheduler:
            case SchedulerType.none:
                return "it is not a scheduler"
            case SchedulerType.matmul:
                return "meshfuse picks the tiles of a matrix product itself; use SchedulerType.expr_eval"
            case SchedulerType.no_op:
                return "the fusion computes something" if self._steps else None
            case SchedulerType.expr_eval:
                is_lone_op = len(self._steps) == 1 and names <= _EVALUATED
                is_views = bool(self._steps) and all(step.is_view for step in self._steps)
                return None if is_lone_op or is_views else "the fusion is neither one library op nor only views"
        if evaluated := sorted(names & _EVALUATED):
            return f"it does not support {', '.join(evaluated)}"
        if scheduler in (SchedulerType.reduction, *_PERSISTENT):
            fitting = self._reduction_scheduler() if self._reductions else None
            return None if fitting is scheduler else f"the fusion needs {fitting.name if fitting else 'no reduction'}"
        if not self._has_reference():
            return "cannot find reference tensor"
        if self._reductions:
            return "no support for reduction ops"
        if scheduler is SchedulerType.resize and not names & _RESIZES:
            return "the fusion has no slice, pad or cat"
        if scheduler is SchedulerType.transpose and not self._layouts_disagree():
            return "all inputs and outputs have the same innermost axis"
        return None

    def _classes(self, axes: Iterable[IterDomain]) -> set[IterDomain]:
        return {self._sets.representative(axis) for axis in axes if not axis.is_broadcast()}

    def _has_reference(self) -> bool:
        """Whether some output runs along every axis that is reduced, or that another output has."""
        outputs = [self._classes(output.axes) for output in self._fusion.outputs()]
        reduced = self._classes(axis for x in self._reductions for axis in x.domains.root)
        is_remapped = any(step.name in ("reshape", *_RESIZES) for step in self._steps)
        return any(reduced <= each and (is_remapped or set().union(*outputs) <= each) for each in outputs)

    def _innermost(self, tensor: TensorView) -> set[IterDomain]:
        stride_order = self._fusion.parameters.get(tensor, {}).get("stride_order")
        order = tensor.memory_order or (memory_order(stride_order) if stride_order else range(tensor.ndim))
        return self._classes([tensor.axes[dim] for dim in order if not tensor.axes[dim].is_broadcast()][-1:])

    def _layouts_disagree(self) -> bool:
        ends = [x for x in self._fusion.tensors() if self._fusion.is_input_or_output(x)]
        every_axis = max((self._classes(x.axes) for x in ends), key=len)
        return len(set().union(*(self._innermost(x) for x in ends if self._classes(x.axes) == every_axis))) > 1

    def reduces_innermost(self) -> set[bool]:
        """For each reduction, whether it runs along its last axis."""
        real_axes = ([axis for axis in x.domains.root if not axis.is_broadcast()] for x in self._reductions)
        return {axes[-1].is_reduction() for axes in real_axes}

    def _reduction_scheduler(self) -> SchedulerType:
        directions = self.reduces_innermost()
        if len(directions) > 1:
            return SchedulerType.inner_outer_persistent
        if not any(map(self._is_spread_back, self._reductions)):
            return SchedulerType.reduction
        return SchedulerType.inner_persistent if True in directions else SchedulerType.outer_persistent

    def _is_spread_back(self, reduction: TensorView) -> bool:
        """Whether its result meets the reduced axis again, as a norm's statistics meet their row."""
        reduced = self._classes(axis for axis in reduction.domains.root if axis.is_reduction())
        later = {reduction}
        for tensor in self._fusion.tensors():
            if later.intersection(tensor.producers()):
                later.add(tensor)
        return any(reduced & self._classes(tensor.axes) for tensor in later)


def can_schedule(fusion: Fusion, scheduler: SchedulerType) -> tuple[bool, str]:
    if not isinstance(scheduler, SchedulerType):
        raise TypeError(f"a scheduler is named by a SchedulerType, not by {scheduler!r}")
    if refusal := Survey(fusion).refusal(scheduler):
        return False, f"Scheduler _{scheduler.name}_ ***rejected*** because : {refusal}\n"
    return True, f"***Accepted*** as: {scheduler.name}\n"


def compatible_schedulers(fusion: Fusion) -> list[SchedulerType]:
    survey = Survey(fusion)
    return [scheduler for scheduler in SchedulerType if survey.refusal(scheduler) is None]


def require_compatible(fusion: Fusion, scheduler: SchedulerType) -> None:
    is_accepted, message = can_schedule(fusion, scheduler)
    if not is_accepted:
        raise RuntimeError(f"Could not schedule fusion with the SchedulerType: {scheduler.name}. {message.strip()}")


def compute_heuristics(fusion: Fusion, scheduler: SchedulerType, inputs: Iterable[Any]) -> HeuristicParams:
    """Parameters that hold the vector width and the block size of the compiler's own choice for these inputs."""
    require_compatible(fusion, scheduler)
    if scheduler is SchedulerType.pointwise:
        params: HeuristicParams = PointwiseParams()
    elif scheduler in (SchedulerType.reduction, *_PERSISTENT):
        params = ReductionParams(scheduler, persistent_kernel=scheduler in _PERSISTENT)
    else:
        return HeuristicParams(scheduler)
    steering = Steering(Shape())
    with steering.applied():
        Runner(fusion, copies_views=True).explain(inputs)
    own = next(iter(steering.chosen), Shape())
    params.set_vector_width(own.vector_width or 1, is_along_rows=True in Survey(fusion).reduces_innermost())
    params.lparams.bdimx = own.block_size or params.lparams.bdimx
    params.own_choice = params.vector_width(), own.block_size
    return params
