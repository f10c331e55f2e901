"""The private names that we take from torch, so that a new release of it breaks few files.

Those that only drive Dynamo are in tracing/dynamo.py and guards.py, and those that we replace in patches.py.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.source import LocalSource
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.schemas import MutationType, OutputType, ViewAndMutationMeta
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext, tracing
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._higher_order_ops.effects import with_effects
from torch._library.fake_class_registry import FakeScriptObject
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _get_default_store
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "SYMPY_INTERP",
    "AsyncCollectiveTensor",
    "FakeTensor",
    "FakeTensorMode",
    "FloorDiv",
    "HigherOrderOperator",
    "Max",
    "Min",
    "Mod",
    "MutationType",
    "OpOverload",
    "OpOverloadPacket",
    "OutputType",
    "PythonMod",
    "PythonPrinter",
    "ShapeEnv",
    "TracingContext",
    "ViewAndMutationMeta",
    "aot_config",
    "aot_module_simplified",
    "associative_scan_op",
    "core_aten_decompositions",
    "flatten_graph_inputs",
    "get_decompositions",
    "min_cut_rematerialization_partition",
    "pytree",
    "suggest_memory_format",
    "tracing",
    "with_effects",
]

autocast_disabled = torch._C._DisableAutocast
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
set_grad_enabled = torch._C._set_grad_enabled
function_modes_disabled = torch._C.DisableTorchFunction
outside_tracing = _disable_current_modes
has_storage = torch._C._has_storage
assert_on_device = torch._assert_async
is_zero_tensor = torch.Tensor._is_zerotensor
storage_id = torch._C._storage_address  # type: ignore[attr-defined]

_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_are_functorch_transforms_active = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing


def is_intercepted() -> bool:
    """Whether something must see each op: a tracer (ours too), a dispatch mode, vmap, forward-mode autograd."""
    return (
        _count_dispatch_modes() > 0
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_jit_tracing()
    )


are_function_modes_active = torch._C._is_torch_function_mode_enabled


def check_of_tensors(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Whether its arguments are distinct tensors like these in type, dtype, device, layout and dispatch keys."""
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def check_of_settings() -> Callable[[], bool]:
    """Whether the global settings that Dynamo guards on are as they are now."""
    return torch._C._dynamo.guards.GlobalStateGuard().check


# Tensors and memory


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def strided_storage_id(value: Any) -> int | None:
    """The `storage_id` of a strided tensor, and None for anything else."""
    return storage_id(value) if isinstance(value, torch.Tensor) and value.layout == torch.strided else None


def version_of(tensor: torch.Tensor) -> int | None:
    """How often it has been written, which inference mode does not count."""
    return None if tensor.is_inference() else tensor._version


def has_no_data(value: Any) -> bool:
    """Whether an argument of the graph that is being compiled is a tensor that only pretends to have elements."""
    if isinstance(value, FakeTensor):  # DistributedDataParallel's splitter passes the trace's own
        context = TracingContext.try_get()
        return context is not None and not context.fakify_first_call and value.fake_mode is not context.fake_mode
    return isinstance(value, torch.Tensor) and is_zero_tensor(value)


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def current_raw_stream(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)


def forget_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def stop_allocating_to_pool(device_index: int, pool: Any) -> None:
    torch._C._cuda_endAllocateToPool(device_index, pool)


# DTensors

default_store = _get_default_store


def local_tensor(x: DTensor) -> torch.Tensor:
    """`x.to_local()`, without its autograd.Function, and once any collective that fills it has finished."""
    local = x._local_tensor
    return local.trigger_wait() if type(local) is AsyncCollectiveTensor else local


def dtensor_spec(
    mesh: DeviceMesh, placements: tuple[Placement, ...], shape: Any, strides: Any, dtype: torch.dtype
) -> DTensorSpec:
    return DTensorSpec(mesh, placements, TensorMeta(torch.Size(shape), strides, dtype))


def wrap_local(local: torch.Tensor, spec: DTensorSpec) -> DTensor:
    """`DTensor.from_local`, without its checks and its autograd.Function."""
    return DTensor.__new__(DTensor, local, spec, requires_grad=False)  # its __init__ does nothing, slowly


def alias_of(x: torch.Tensor) -> torch.Tensor:
    """`x.detach()`, which for a DTensor would give a rank outside its mesh an element."""
    return wrap_local(local_tensor(x), x._spec) if isinstance(x, DTensor) else x.detach()


def as_parameter(x: DTensor, requires_grad: bool) -> nn.Parameter:
    """`nn.Parameter(x)`, which would move it to the CPU on a rank outside its mesh."""
    parameter: Any = alias_of(x).requires_grad_(requires_grad)
    parameter._is_param = True
    return parameter


def plain_stand_in(x: DTensor, fixed_dims: Sequence[int]) -> torch.Tensor:
    """A fake tensor of the whole shape, which Dynamo traces as a plain one."""
    # On a rank outside the mesh, torch's own ops leave their results on the CPU.
    device = x.device if x.is_meta or x.device_mesh.get_coordinate() is not None else x.device_mesh.device_type
    with plainly(), FakeTensorMode(), torch.inference_mode(False):
        fake: Any = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
        fake.requires_grad_(x.requires_grad)
        if not x.is_leaf:
            with torch.enable_grad():
                fake = torch._C._functions.DelayedError("this tensor only stands in for a DTensor", 1)(fake)
    fake._dynamo_static_indices = set(fixed_dims)
    fake._is_param = isinstance(x, nn.Parameter)
    return fake


def real_object(value: Any) -> Any:
    """From torch 2.12, a trace shows a DeviceMesh in a wrapper."""
    return value.real_obj if isinstance(value, FakeScriptObject) else value


def root_mesh(mesh: DeviceMesh) -> DeviceMesh:
    return mesh._get_root_mesh()


# Autograd

_native_apply = vars(torch._C._FunctionBase)["apply"]


def native_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the microseconds that its Python wrapper spends looking for functorch."""
    return _native_apply.__get__(None, function)


def has_saved_tensor_hooks() -> bool:
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(True))


def uses_compiled_autograd() -> bool:
    return torch._dynamo.config.compiled_autograd or torch._dynamo.compiled_autograd.compiled_autograd_enabled


next_autograd_step = torch.autograd._get_sequence_nr


def autograd_step(node: Any) -> int:
    """Its place in the order in which this thread made its autograd nodes."""
    return node._sequence_nr()


# Tracing


def is_traced(value: Any) -> bool:
    """Whether it is a tensor of a trace, with no data."""
    if isinstance(value, (FunctionalTensor, FakeTensor)):
        return True
    return isinstance(value, torch.Tensor) and torch._is_functional_tensor(value)


def was_written(traced: torch.Tensor) -> bool:
    """Whether the function that Dynamo traced has changed it in place, itself or through a view."""
    return not traced.is_inference() and traced._version > 0


def count_writes(traced: torch.Tensor) -> int:
    """How often its storage has been written. Unlike a version, this is counted in inference mode too."""
    return torch._functionalize_mutation_counter(traced.elem) if isinstance(traced, FunctionalTensor) else 0


def traced_storage_id(value: Any) -> int | None:
    """The same for a tensor of a trace and for its views."""
    return storage_id(value.elem) if isinstance(value, FunctionalTensor) else None


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Look at real tensors as they are, in the middle of a trace."""
    with function_modes_disabled(), outside_tracing():
        yield


def new_size_symbol(shape_env: ShapeEnv, value: int) -> torch.SymInt:
    """A size that is `value` for now, and is not assumed to equal any other."""
    source = LocalSource(f"size{len(shape_env.var_to_range)}")
    symbol = shape_env.create_symbol(value, source, DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=value, source=source)  # type: ignore[return-value]


def guards_on(symbols: Sequence[Any]) -> str:
    """All that tracing has assumed of these symbolic numbers, as Python in which the first is `L['t0']`.

    torch's `produce_guards_expression` leaves out the brackets, so one guard with an `or` can excuse all later ones.
    """
    if not symbols:
        return "True"
    shape_env = symbols[0].node.shape_env
    known = {symbol for each in symbols for symbol in each.node._expr.free_symbols}
    guards = [guard for guard in shape_env.guards if guard.expr.free_symbols <= known]
    sources: list[Any] = [LocalSource(f"t{number}") for number in range(len(symbols))]
    conditions = shape_env.produce_guards(symbols, sources, guards=guards)
    return " and ".join(f"({condition})" for condition in conditions) or "True"


def holds_for_examples(guards: str, symbols: Sequence[Any]) -> bool:
    try:
        return _evaluate(guards, [symbol.node.hint for symbol in symbols])
    except (ArithmeticError, ValueError):  # values that the trace never saw may make it divide by zero
        return False


def assume_guards(guards: str, symbols: Sequence[Any]) -> None:
    """Make them guards of the present trace."""
    _evaluate(guards, symbols)


def _evaluate(guards: str, values: Sequence[Any]) -> bool:
    return bool(eval(guards, dict(SYMPY_INTERP), {"L": {f"t{number}": x for number, x in enumerate(values)}}))


def example_value(shape_env: ShapeEnv, symbol: Any) -> int | None:
    """What the symbol was in the traced call, unless it depends on data."""
    value = shape_env.backed_var_to_val.get(symbol)
    return None if value is None else int(value)


def with_held_tensors(module: nn.Module, arguments: Sequence[Any]) -> list[Any]:
    """All of a graph's inputs, in AOTAutograd's order. Dynamo stores some in the module, such as an optimizer's."""
    return [*module._parameters.values(), *module._buffers.values(), *arguments]


def is_static_input(placeholder: fx.Node) -> bool:
    """Whether Dynamo expects it at the same address in every call."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def tracing_state() -> tuple[Any, ...] | None:
    """The settings that change what AOTAutograd makes of a graph. None if the user's own code has a say in that."""
    modes = torch.overrides._get_current_function_mode_stack()
    if any(not isinstance(mode, torch.utils._device.DeviceContext) for mode in modes):
        return None
    if has_saved_tensor_hooks() or aot_config.joint_custom_pass is not None:
        return None
    cuda, kinds = torch.backends.cuda, ("cpu", "cuda")
    return (
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()),
        [mode.device for mode in modes],
        [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds],
        (torch.is_autocast_cache_enabled(), torch.are_deterministic_algorithms_enabled()),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        (torch._C._get_sdp_priority_order(), cuda.fp16_bf16_reduction_math_sdp_allowed()),
        (torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_deterministic()),
        sorted((name, value) for name, value in aot_config.get_config_copy().items() if _is_literal(value)),
    )


def dynamo_state() -> tuple[Any, ...]:
    """The settings that change what Dynamo makes of a frame, and the answers that it takes for constants."""
    configs = (torch._dynamo.config, torch.compiler.config, torch.fx.experimental._config)
    return (
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
        [_literal_settings(config) for config in configs],
        (torch.is_anomaly_enabled(), torch.fx.traceback.get_current_meta().get("custom")),
        (torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision),  # type: ignore[attr-defined]
        _visible_gpus() if torch.cuda.is_available() else None,
    )


def _visible_gpus() -> tuple[Any, ...]:
    """Asking starts CUDA, as any trace does."""
    return torch.cuda.current_device(), [*map(torch.cuda.get_device_name, range(torch.cuda.device_count()))]


def _literal_settings(config: Any) -> list[tuple[str, Any]]:
    settings = config.get_config_copy().items()
    return [(name, value) for name, value in settings if _is_literal(value) and name not in _SETTINGS_OF_ONE_RUN]


_SETTINGS_OF_ONE_RUN = ("debug_dir_root", "base_dir", "job_id")


def _is_literal(value: Any) -> bool:
    return isinstance(value, bool | int | float | str | None)


def is_cast_by_autocast(aten_name: str, device: torch.device) -> bool:
    """Whether autocast is on for the device, and has a rule for the op."""
    if device.type not in ("cpu", "cuda") or not torch.is_autocast_enabled(device.type):
        return False
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{aten_name}", f"Autocast{device.type.upper()}")


def compile_with_inductor(module: torch.fx.GraphModule, fake_inputs: Sequence[Any]) -> Callable[..., Any]:
    """For the symbolic sizes of the current tracing context."""
    from torch._inductor import standalone_compile  # importing it takes a second

    return standalone_compile(module, list(fake_inputs), dynamic_shapes="from_tracing_context")
