"""Tracing one call through AOTAutograd."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.fx import traceback as fx_traceback

from meshfuse.errors import MeshfuseError
from meshfuse.frontend import aot
from meshfuse.frontend.aten import annotations as annotation_ops
from meshfuse.frontend.jit import outputs
from meshfuse.frontend.jit.failures import FailedOp, explain_failure, reject_hidden_tensors
from meshfuse.frontend.jit.inputs import Inputs
from meshfuse.frontend.jit.sizes import History, StandIns
from meshfuse.frontend.jit.substitute import Substitution, is_real
from meshfuse.frontend.mesh.annotations import recording
from meshfuse.frontend.mesh.compiler import Argument, Interpreted, MeshCompilation, compile_on_mesh
from meshfuse.frontend.mesh.meshes import Location, sharding_error
from meshfuse.frontend.torch_internals import TracingContext, compile_lock, compiling, storage_id, tracing
from meshfuse.report import Report


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Trace:
    inputs: Inputs
    stand_ins: StandIns
    compilation: aot.Compilation | MeshCompilation
    outline: outputs.Outline
    written: tuple[int, ...]  # positions in `inputs.tensors` whose sharing of memory matters
    reads_offsets: bool

    def report(self) -> Report:
        forward, backward = self.compilation.forward, self.compilation.backward
        assert not isinstance(forward, Interpreted) and not isinstance(backward, Interpreted)
        return replace(forward.report(), backward=backward.report() if backward else None)


def trace(call: Call, history: History, settings: aot.Settings) -> Trace:
    """Tracing starts again each time it finds that the function depends on more than was assumed."""
    with compile_lock:  # Dynamo's, since the same global state of torch's is at stake
        inputs = Inputs(call.function, call.args, call.kwargs)
        discover, exact, on_mesh = True, False, False
        while True:
            on_mesh |= any(given.location for given in inputs.tensors)
            if on_mesh and exact:
                raise sharding_error(
                    "on a mesh, a function cannot update an argument that shares memory with another, "
                    "nor depend on where in memory an argument starts"
                )
            stand_ins = StandIns(inputs.tensors, history, exact)
            try:
                return _attempt(_FlatFunction(call, inputs, stand_ins, discover, on_mesh), inputs, stand_ins, settings)
            except _FoundAMesh:
                on_mesh = True
            except _FoundMoreInputs:
                discover = False
            except _DependsOnMemory:
                exact = True
            except Exception as error:
                if isinstance(error, MeshfuseError) or not stand_ins.symbols:
                    raise
                history = History()  # PyTorch cannot trace every op with symbolic sizes, so try fixed ones


class _FoundMoreInputs(Exception):
    """The function used tensors that were neither its arguments nor their modules' state."""


class _FoundAMesh(Exception):
    """No input is a DTensor, but the function calls `shard`."""


class _DependsOnMemory(Exception):
    """It matters where the inputs lie: one that is written shares memory, or the function asks for an offset."""


def _attempt(flat: "_FlatFunction", inputs: Inputs, stand_ins: StandIns, settings: aot.Settings) -> Trace:
    symbols = len(stand_ins.symbols)
    static = [symbols + position for position, given in enumerate(inputs.tensors) if given.is_static]
    module, examples = _Module(flat), [*stand_ins.symbols, *stand_ins.tensors]
    compilation: aot.Compilation | MeshCompilation
    try:
        with tracing(TracingContext(stand_ins.fake_mode)), fx_traceback.preserve_node_meta(), compiling():
            if flat.is_on_mesh:
                aten = aot.trace_to_aten(module, examples)
                arguments = [Argument("a size", None)] * symbols
                arguments += [Argument(f"`{given.label}`", given.location) for given in inputs.tensors]
                compilation = compile_on_mesh(aten, arguments, flat.annotations, settings)
            else:
                compilation = aot.Compiler(settings, static).compile(module, examples)
    except Exception as error:
        if (explained := explain_failure(error, flat.failed_op)) is not error:
            raise explained from None
        raise
    finally:
        del module.function  # AOTAutograd keeps the module, which must not keep this call's arguments
    assert flat.outline is not None
    if stand_ins.are_exact:
        return Trace(inputs, stand_ins, compilation, flat.outline, tuple(range(len(inputs.tensors))), True)

    written = tuple(position - symbols for position in compilation.convention.mutated_inputs)
    storages = Counter(storage_id(given.local) for given in inputs.tensors)
    pieces = [inputs.tensors[position].local for position in written]
    if any(storages[storage_id(piece)] > 1 for piece in pieces if piece.numel()):
        raise _DependsOnMemory
    return Trace(inputs, stand_ins, compilation, flat.outline, written, flat.reads_offsets)


class _Module(nn.Module):
    """AOTAutograd takes a module, and would make inputs of its parameters. This one has none."""

    def __init__(self, function: Callable[..., list[Any]]) -> None:
        super().__init__()
        self.function = function

    def __call__(self, *args: Any) -> list[Any]:
        return self.function(*args)


class _FlatFunction:
    """The user's function, from a list of stand-ins to a list of results. AOTAutograd runs it at least twice."""

    def __init__(self, call: Call, inputs: Inputs, stand_ins: StandIns, discover: bool, is_on_mesh: bool) -> None:
        self.is_on_mesh = is_on_mesh
        self.annotations: list[Location] = []
        self.outline: outputs.Outline | None = None
        self.failed_op: FailedOp | None = None
        self.reads_offsets = False
        self._call = call
        self._inputs = inputs
        self._symbols = len(stand_ins.symbols)
        self._hides_offsets = not stand_ins.are_exact and not all(
            _fills_its_storage(given.local) for given in inputs.tensors
        )
        self._discover = discover

    def __call__(self, *flat_args: Any) -> list[Any]:
        stand_ins = flat_args[self._symbols :]
        substitution = Substitution(self._inputs, stand_ins, self._discover)
        self._discover = False
        results: list[Any] = []
        self.annotations = []
        try:
            with substitution.active(), recording(self.annotations):
                args, kwargs = substitution.swap_arguments((self._call.args, self._call.kwargs))
                self.outline = outputs.take_apart(self._call.function(*args, **kwargs), results)
                results = substitution.swap_up_to_date(results)
        finally:
            self.failed_op = substitution.failed_op
            self.reads_offsets |= substitution.reads_offsets
            if self.reads_offsets and self._hides_offsets:  # which may also be why it failed
                raise _DependsOnMemory

        for label, value in self._inputs.objects.items():  # an empty cache, say, that has just been filled
            reject_hidden_tensors(value, f"argument `{label}`")
        if len(self._inputs.tensors) > len(stand_ins):
            raise _FoundMoreInputs
        if self.annotations and not self.is_on_mesh:
            raise _FoundAMesh
        _reject_lost_gradients(results)
        if self.is_on_mesh:
            return [annotation_ops.result(each) if isinstance(each, torch.Tensor) else each for each in results]
        return results


def _fills_its_storage(tensor: torch.Tensor) -> bool:
    return tensor.storage_offset() == 0 and tensor.nbytes == tensor.untyped_storage().nbytes()


def _reject_lost_gradients(results: Sequence[Any]) -> None:
    """From torch 2.14, `alias = Custom.apply` is a builtin whose arguments we cannot swap."""
    nodes = [result.grad_fn for result in results if isinstance(result, torch.Tensor) and result.grad_fn]
    seen = set(nodes)
    for node in nodes:
        if is_real(getattr(node, "variable", None)):
            raise MeshfuseError(
                "a captured tensor that requires grad is passed to an alias of a custom function's `apply`, where "
                "meshfuse.jit cannot follow its gradient. Write `TheFunction.apply(...)`, or pass it as an argument."
            )
        earlier = {parent for parent, _ in node.next_functions if parent is not None} - seen
        seen |= earlier
        nodes.extend(earlier)
