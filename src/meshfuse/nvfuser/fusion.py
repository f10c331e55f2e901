"""A recorded definition: its inputs, its outputs, and through them its steps."""

import contextvars
import numbers
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy
import torch

from meshfuse.nvfuser import printing
from meshfuse.nvfuser.dtypes import NUMBER_DTYPES, Number, converted
from meshfuse.nvfuser.exprs import Expr, expr_of
from meshfuse.nvfuser.lines import called_from_here
from meshfuse.nvfuser.values import Scalar, Step, TensorView, Val

if TYPE_CHECKING:
    from meshfuse.nvfuser.scheduling.params import HeuristicParams

Op = TypeVar("Op", Step, Expr)
Results = TypeVar("Results", Scalar, TensorView, tuple[TensorView, ...])

being_defined: contextvars.ContextVar["Fusion | None"] = contextvars.ContextVar(
    "meshfuse.nvfuser.being_defined", default=None
)


@dataclass(frozen=True)
class Output:
    value: TensorView
    written_to: TensorView | None  # an input; then the value is not returned


class Fusion:
    def __init__(self) -> None:
        self.values: list[Val] = []
        self.parameters: dict[Val, dict[str, Any]] = {}  # each input, with the keywords that define it
        self.results: list[Output] = []
        self.is_closed = False  # once it has an executor, which equal definitions share
        self.examples: dict[Val, list[int]] = {}  # the shapes of the inputs that were defined by an example
        self.is_hand_scheduled = False
        self.heuristic: HeuristicParams | None = None  # as `fd.sched.schedule` applied it
        self.computed_heuristic: HeuristicParams | None = None  # the last, whether or not it was applied
        self.forks: dict[TensorView, TensorView] = {}  # in the schedule, `cache_fork` has replaced these outputs
        self.warp_specialized: list[TensorView] = []
        self._counts: Counter[str] = Counter()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fusion) and printing.fingerprint(self) == printing.fingerprint(other)

    def __hash__(self) -> int:
        return hash(printing.fingerprint(self))

    def inputs(self) -> list[Val]:
        return list(self.parameters)

    def outputs(self) -> list[TensorView]:
        return [output.value for output in self.results]

    def vals(self) -> list[Val]:
        """The inputs, and the values that lead to an output."""
        return [*self.parameters, *(result for step in self.steps() for result in step.results)]

    def print_math(self, from_outputs_only: bool = True) -> str:
        return printing.math(self)

    def print_kernel(self, compile_params: Any = None) -> str:
        """The source of the kernels, for made-up sizes wherever the definition leaves them open."""
        from meshfuse.nvfuser.scheduling.preview import kernels_for_made_up_inputs  # which needs this module

        return kernels_for_made_up_inputs(self)

    def add_input(self, input: Val) -> None:
        """`define_tensor` and `define_scalar` have already done so."""
        if input not in self.parameters:
            raise RuntimeError(f"add_input() takes a result of define_tensor or define_scalar, not {input!r}")

    def add_output(self, output: TensorView, alias_input: TensorView | None = None) -> None:
        self.require_open()
        if not isinstance(output, Val):
            raise TypeError(f"add_output() takes a tensor of the definition, not {output!r}")
        if not isinstance(output, TensorView):
            raise RuntimeError(f"Non-tensor outputs are not supported at this point: {output.name} is a scalar")
        self._require_own(output)
        if alias_input is not None:
            self._require_writable(output, alias_input)
        self.results.append(Output(output, alias_input))

    def _require_writable(self, value: TensorView, target: TensorView) -> None:
        if not isinstance(target, TensorView) or target not in self.parameters:
            raise RuntimeError(f"alias_input must be a tensor input of the definition, which {target} is not")
        if value.ndim != target.ndim:
            raise RuntimeError(f"cannot write {value.name} of rank {value.ndim} to {target.name} of rank {target.ndim}")
        if any(output.written_to is target for output in self.results):
            raise RuntimeError(f"cannot write {value.name} to {target.name}, which another output already overwrites")

    def returned(self) -> list[TensorView]:
        return [output.value for output in self.results if output.written_to is None]

    def returned_as(self, value: TensorView) -> TensorView:
        """A value that is also written to an input is returned as that input."""
        return next(
            (output.written_to for output in self.results if output.value is value and output.written_to), value
        )

    def steps(self) -> list[Step]:
        """Those that lead to an output, each after the steps of its operands."""
        return _in_order(self.outputs(), lambda value: value.step, Step.inputs)

    # The schedule's view, which has more tensors

    def scheduled_outputs(self) -> list[TensorView]:
        return [self.forks.get(output, output) for output in self.outputs()]

    def is_input_or_output(self, tensor: TensorView) -> bool:
        return tensor in self.parameters or tensor in self.scheduled_outputs()

    def exprs(self) -> list[Expr]:
        return _in_order(self.scheduled_outputs(), Val.definition, Expr.inputs)

    def tensors(self) -> list[TensorView]:
        """Each after its operands."""
        values = [*self.parameters, *(result for expr in self.exprs() for result in expr.results)]
        return [value for value in values if isinstance(value, TensorView)]

    def consumers(self) -> dict[TensorView, list[TensorView]]:
        """Of every tensor."""
        consumers: dict[TensorView, list[TensorView]] = {tensor: [] for tensor in self.tensors()}
        for tensor in consumers:
            for producer in tensor.producers():
                consumers[producer].append(tensor)
        return consumers

    def begin_hand_scheduling(self) -> None:
        self.require_open()
        self.is_hand_scheduled = True

    # Recording

    def next_number(self, series: str) -> int:
        self._counts[series] += 1
        return self._counts[series] - 1

    def constant(self, number: Number, dtype: torch.dtype | None = None) -> Scalar:
        dtype = dtype or NUMBER_DTYPES[type(number)]
        return Scalar(self, dtype, converted(number, dtype))

    def record(self, step: Step, results: Results) -> Results:
        for operand in step.inputs():
            self._require_own(operand)
        step.compute = called_from_here(step.compute)
        step.results = list(results) if isinstance(results, tuple) else [results]
        for result in step.results:
            result.step = step
        expr_of(step)
        return results

    def require_open(self) -> None:
        if self.is_closed:
            raise RuntimeError("this definition has been compiled, and cannot change; make a new FusionDefinition")

    def _require_own(self, value: Val) -> None:
        if value.fusion is not self:
            raise RuntimeError(f"{value.name} belongs to another FusionDefinition")


def _in_order(
    outputs: list[TensorView], maker_of: Callable[[Val], Op | None], operands_of: Callable[[Op], Iterable[Val]]
) -> list[Op]:
    ordered: dict[Op, None] = {}
    pending = [maker for maker in map(maker_of, reversed(outputs)) if maker]
    while pending:  # not recursive, since a definition may be thousands of steps deep
        missing = [maker for maker in map(maker_of, operands_of(pending[-1])) if maker and maker not in ordered]
        if missing:
            pending.extend(reversed(missing))
        else:
            ordered[pending.pop()] = None
    return list(ordered)


class FusionGuard:
    """Makes a fusion the one that ops are recorded in, for as long as this object lives."""

    def __init__(self, fusion: Fusion) -> None:
        self._fusion, self._outer = fusion, being_defined.get()
        being_defined.set(fusion)

    def __del__(self) -> None:
        if being_defined.get() is self._fusion:
            being_defined.set(self._outer)


def current() -> Fusion:
    if (fusion := being_defined.get()) is None:
        raise RuntimeError("No active fusion: define inputs and call ops inside `with FusionDefinition() as fd:`")
    return fusion


def as_number(value: Any) -> Number | None:
    """A Python number for any number, NumPy's included, and None for anything else."""
    if isinstance(value, bool | numpy.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    return complex(value) if isinstance(value, numbers.Complex) else None
