"""A definition as a PyTorch function, for `jit` to trace."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed import device_mesh
from torch.fx.experimental.symbolic_shapes import guard_scalar

import meshfuse
from meshfuse.errors import MeshfuseError
from meshfuse.frontend.torch_internals import autocast_disabled
from meshfuse.frontend.tracing.dynamo import never_trace, untraced
from meshfuse.nvfuser import printing
from meshfuse.nvfuser.binding import Binding
from meshfuse.nvfuser.fusion import Fusion
from meshfuse.nvfuser.mesh import DeviceMesh
from meshfuse.nvfuser.ops.views import laid_out
from meshfuse.nvfuser.placement import Layout, Spread, streamed
from meshfuse.nvfuser.propagation import Inferred, infer_outputs
from meshfuse.nvfuser.scalars import compute_scalar
from meshfuse.nvfuser.values import Scalar, Step, TensorView, Val

Evaluator = Callable[[Step, Sequence[Any]], Any]


class Interpreter:
    """A tensor with a layout is passed and returned in its factored shape."""

    def __init__(
        self,
        fusion: Fusion,
        binding: Binding,
        layouts: Mapping[TensorView, Layout],
        meshes: Mapping[DeviceMesh, device_mesh.DeviceMesh],
        evaluate: Evaluator | None = None,
        copies_views: bool = False,
    ) -> None:
        """`evaluate` computes each tensor step. With `copies_views`, an output never shares an input's memory."""
        self.passes = 0  # which grows only while `jit` traces
        self.devices_seen: set[torch.device] = set()
        self._fusion = fusion
        self._binding = binding
        self._layouts = layouts
        self._meshes = meshes
        self._evaluate = evaluate or (lambda step, arguments: step.compute(*arguments))
        self._copies_views = copies_views
        self._factored: dict[tuple[Any, ...], Spread] = {}  # see `spread_of`
        self._writes = {output.written_to: output.value for output in fusion.results if output.written_to}

    def as_one_op(self) -> Callable[..., tuple[torch.Tensor, ...]]:
        """The definition never changes, so Dynamo need not follow it: it runs on fake tensors as one op."""
        untraced_steps = untraced(self._run_steps)  # inputs that do not fit are run in Python, to raise their error

        @torch.compiler.allow_in_graph
        def run_steps(device: torch.device | None, *inputs: Any) -> tuple[torch.Tensor, ...]:
            return untraced_steps(device, *inputs)

        never_trace(run_steps.__code__)

        def nvfuser_fusion(device: torch.device | None, *inputs: Any) -> tuple[torch.Tensor, ...]:
            return run_steps(device, *[guard_scalar(x) if isinstance(x, (int, float)) else x for x in inputs])

        return nvfuser_fusion

    def _run_steps(self, device: torch.device | None, *inputs: Any) -> tuple[torch.Tensor, ...]:
        device = self._binding.device_of(inputs, device)
        self.passes += 1
        self.devices_seen.add(device)
        given = dict(zip(self._fusion.parameters, inputs))
        with device, autocast_disabled():
            values = self._values(device, given)
            for target, value in self._writes.items():
                _overwrite(target, given[target], values[target].shape, values[value])
            inferred = infer_outputs(self._fusion, self._layouts, _shapes_of(values)) if self._layouts else {}
            results = map(self._fusion.returned_as, self._fusion.returned())
            return tuple(given[x] if x in given else self._result(x, values[x], inferred.get(x)) for x in results)

    def _values(self, device: torch.device, given: Mapping[Val, Any]) -> dict[Val, Any]:
        values = {parameter: self._read(parameter, value, device) for parameter, value in given.items()}
        for step in self._fusion.steps():
            values.update(zip(step.results, self._run(step, values)))
        return values

    def shapes(self, device: torch.device, inputs: Sequence[Any]) -> dict[TensorView, Sequence[int]]:
        with device, autocast_disabled():
            return _shapes_of(self._values(device, dict(zip(self._fusion.parameters, inputs))))

    def spread_of(self, output: TensorView, result: Any) -> Spread | None:
        """For an output without a layout, if it came back in a factored shape. That may differ between traces."""
        return None if result.dim() == output.ndim else self._factored[output, result.dim(), *result.placements]

    def _read(self, parameter: Val, given: Any, device: torch.device) -> Any:
        if not isinstance(parameter, TensorView):
            return self._binding.unpack(parameter, given, device)
        if (layout := self._layouts.get(parameter)) and not layout.is_plain:
            given = given.reshape(layout.merged(given.shape))
        data = self._binding.unpack(parameter, given, device)
        assert isinstance(data, torch.Tensor)
        # Steps see an input as it was, even through a view. The copy is fused away unless such a view is returned.
        return streamed(parameter, data.clone() if parameter in self._writes else data)

    def _run(self, step: Step, values: Mapping[Val, Any]) -> list[Any]:
        arguments = [_evaluated(argument, values) for argument in step.arguments]
        try:
            if isinstance(step.results[0], Scalar):
                if step.name == "size":
                    return [step.compute(*arguments)]
                return [compute_scalar(step, arguments, must_be_number=step.results[0] in self._binding.numbers)]
            computed = self._evaluate(step, arguments)
        except MeshfuseError:
            raise
        except (RuntimeError, IndexError, ValueError, AssertionError, ZeroDivisionError) as error:
            raise RuntimeError(f"{error}\n  in `{printing.statement(step)}`{_shapes(step, values)}") from error
        tensors = computed if len(step.results) > 1 else [computed]
        return [self._placed(result, data) for result, data in zip(step.results, tensors)]

    def _placed(self, tensor: Any, data: torch.Tensor) -> torch.Tensor:
        if tensor in self._layouts:
            data = self._sharded(tensor, data).reshape(data.shape)
        return streamed(tensor, data)

    def _sharded(self, tensor: TensorView, data: torch.Tensor) -> torch.Tensor:
        layout = self._layouts[tensor]
        return meshfuse.shard(data.reshape(layout.factored(data.shape)), self._meshes[layout.mesh], layout.placements)

    def _result(self, tensor: TensorView, data: torch.Tensor, inferred: Inferred | None) -> torch.Tensor:
        if tensor.memory_order is not None:
            data = laid_out(data, tensor.memory_order)
        elif self._copies_views and tensor.step and tensor.step.is_view:
            data = data.clone(memory_format=torch.contiguous_format)
        if inferred is None:
            return self._sharded(tensor, data) if tensor in self._layouts else data
        spread, factors = inferred.spread(data.shape)
        self._factored[tensor, len(factors), *spread.placements] = spread
        return meshfuse.shard(data.reshape(factors), self._meshes[spread.mesh], spread.placements)


def _shapes_of(values: Mapping[Val, Any]) -> dict[TensorView, Sequence[int]]:
    return {value: data.shape for value, data in values.items() if isinstance(value, TensorView)}


def _evaluated(argument: Any, values: Mapping[Val, Any]) -> Any:
    match argument:
        case list():
            return [_evaluated(element, values) for element in argument]
        case Scalar() if argument.is_constant():
            return argument.known
        case Val():
            return values[argument]
    return argument


def _overwrite(target: TensorView, memory: torch.Tensor, shape: Sequence[int], data: torch.Tensor) -> None:
    if data.shape != shape:
        raise RuntimeError(
            f"cannot write a result of shape {_listed(data.shape)} to {target.name}, of {_listed(shape)}"
        )
    memory.copy_(data.reshape(memory.shape))


def _shapes(step: Step, values: Mapping[Val, Any]) -> str:
    shapes = [f"{x.name} has shape {_listed(values[x].shape)}" for x in step.inputs() if x.is_tensor()]
    return f", where {' and '.join(shapes)}" if shapes else ""


def _listed(shape: Sequence[int]) -> list[int]:
    return [int(extent) for extent in shape]
