"""Every private name that we take from torch, so that a new release of it breaks one file."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint
from torch._C._dynamo.guards import TensorGuards
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo import eval_frame
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import GlobalStateSource, LocalSource
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache, BypassAOTAutogradCache
from torch._functorch._aot_autograd.schemas import (
    MutationType,
    OutputType,
    SerializableAOTDispatchCompiler,
    ViewAndMutationMeta,
)
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext, tracing
from torch._higher_order_ops.effects import with_effects
from torch._inductor import codecache
from torch._inductor.output_code import OutputCode
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes, suggest_memory_format
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _get_default_store
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.functions import CleanDiv, FloorDiv, Max, Min, Mod, PythonMod
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "ELEMENTWISE_TYPE_PROMOTION_KIND",
    "SYMPY_INTERP",
    "BypassAOTAutogradCache",
    "CleanDiv",
    "DataDependentOutputException",
    "FakeTensor",
    "FakeTensorMode",
    "FloorDiv",
    "GuardOnDataDependentSymNode",
    "HigherOrderOperator",
    "Max",
    "Min",
    "Mod",
    "MutationType",
    "OpOverload",
    "OutputCode",
    "OutputType",
    "PythonMod",
    "PythonPrinter",
    "SerializableAOTDispatchCompiler",
    "ShapeEnv",
    "TensorGuards",
    "TracingContext",
    "ViewAndMutationMeta",
    "aot_config",
    "aot_module_simplified",
    "compile_lock",
    "core_aten_decompositions",
    "elementwise_dtypes",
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
count_function_modes = torch._C._len_torch_function_stack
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


# Tensors and memory


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def with_history(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, which requires grad, with the same strides but no longer a leaf."""
    return torch._C._functions.DelayedError("this tensor only stands in for an argument", 1)(tensor)


def count_users(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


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


def root_mesh(mesh: DeviceMesh) -> DeviceMesh:
    return mesh._get_root_mesh()


# Autograd

_native_apply = vars(torch._C._FunctionBase)["apply"]


def native_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the microseconds that its Python wrapper spends looking for functorch."""
    return _native_apply.__get__(None, function)


def uses_compiled_autograd() -> bool:
    return torch._dynamo.config.compiled_autograd or torch._dynamo.compiled_autograd.compiled_autograd_enabled


def skip_unused_gradients(context: Any) -> None:
    """Leave the gradients of non-differentiable outputs as None, where autograd would fill them with zeros."""
    context._materialize_non_diff_grads = False


@contextlib.contextmanager
def intercept_custom_functions(apply: Callable[..., Any]) -> Iterator[None]:
    """Send each `SomeFunction.apply(*args)` to `apply(SomeFunction, *args)`, in every thread."""
    # Until torch 2.14 `Function.apply` is Python that calls its parent's, so aliases taken earlier are caught too.
    is_native = vars(torch.autograd.Function)["apply"] is _native_apply
    owner = torch.autograd.Function if is_native else torch.autograd.function._SingleLevelFunction
    with mock.patch.object(owner, "apply", classmethod(lambda *args, **kwargs: apply(*args, **kwargs))):
        yield


@contextlib.contextmanager
def intercept_checkpoints(intercept: Callable[[Callable[[], Iterator[None]]], Iterator[None]]) -> Iterator[None]:
    """Replace the generator that `checkpoint` runs around its function by `intercept(original)`, in every thread."""
    name = "_checkpoint_without_reentrant_generator"
    if hasattr(torch.utils.checkpoint, name + "_impl"):  # from torch 2.14
        name += "_impl"
    original = getattr(torch.utils.checkpoint, name)

    def replacement(*args: Any, **kwargs: Any) -> Iterator[None]:
        return intercept(lambda: original(*args, **kwargs))

    with mock.patch.object(torch.utils.checkpoint, name, replacement):
        yield


# Tracing


def is_traced(value: Any) -> bool:
    """Whether it is a tensor of a trace, with no data."""
    if isinstance(value, (FunctionalTensor, FakeTensor)):
        return True
    return isinstance(value, torch.Tensor) and torch._is_functional_tensor(value)


def was_written(traced: torch.Tensor) -> bool:
    """Whether the traced function has changed it in place, itself or through a view."""
    return isinstance(traced, FunctionalTensor) and torch._functionalize_has_data_mutation(traced.elem)  # type: ignore[attr-defined]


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


def guards_expression(
    shape_env: ShapeEnv, placeholders: Sequence[Any], guards: Any = None, ignore_static: bool = True
) -> str | None:
    """All that tracing assumed, as Python in which placeholder 0 is `L['t0']`.

    torch's `produce_guards_expression` leaves out the brackets, so one guard with an `or` can excuse all later ones.
    """
    sources: list[Any] = [LocalSource(f"t{number}") for number in range(len(placeholders))]
    conditions = shape_env.produce_guards(placeholders, sources, guards=guards, ignore_static=ignore_static)
    return " and ".join(f"({condition})" for condition in conditions) or None


def example_value(shape_env: ShapeEnv, symbol: Any) -> int | None:
    """What the symbol was in the traced call, unless it depends on data."""
    value = shape_env.backed_var_to_val.get(symbol)
    return None if value is None else int(value)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true, and inline the functions that `torch.compile` has wrapped."""
    with (
        mock.patch.object(torch.compiler, "_is_compiling_flag", True),
        mock.patch.object(eval_frame, "_stance", eval_frame.DynamoStance("force_eager")),
        # Fake tensors log each error as well as raising it.
        mock.patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True),
    ):
        yield


@contextlib.contextmanager
def without_onednn() -> Iterator[None]:
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def recompile_unless(condition: Callable[[], bool]) -> None:
    """Have Dynamo reuse the frame that it is compiling only while `condition()` holds."""

    def install(builder: Any, guard: Any) -> None:
        code = [f"{condition.__name__}()"]
        builder.add_python_lambda_leaf_guard_to_root(code, code, closure_vars={condition.__name__: condition})

    if context := TracingContext.try_get():
        context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(install))


@contextlib.contextmanager
def aot_cache_kept_in(
    candidates: Callable[[str], Iterator[tuple[Any, bytes]]], write: Callable[[str, bytes], None]
) -> Iterator[None]:
    """Have AOTAutograd's cache store whole programs through these two, and leave Inductor out of its keys.

    Inductor's part of a key imports its code generators and hashes all of torch and Triton, which takes a second.
    """

    def local_candidates(_local: bool, _remote: object, key: str) -> Iterator[tuple[Any, bytes, bool]]:
        return ((entry, content, True) for entry, content in candidates(key))

    with (
        aot_config.patch(bundled_autograd_cache=True, enable_remote_autograd_cache=False),
        _patched(AOTAutogradCache, "iterate_over_candidates", local_candidates),
        _patched(AOTAutogradCache, "_write_to_local_cache", write),
        _patched(ShapeEnv, "produce_guards_expression", guards_expression),
        _patched(autograd_cache, "has_triton_package", lambda: False),
        _patched(codecache, "torch_key", lambda: f"{torch.__version__} {torch.version.git_version}".encode()),
        _patched(codecache.CacheBase, "get_system", dict),
        _patched(codecache, "init_backend_registration", lambda: None),
    ):
        yield


def _patched(owner: Any, name: str, replacement: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """For this thread only: another may be compiling one of Inductor's backward graphs, which takes no lock."""
    thread, original = threading.get_ident(), getattr(owner, name)

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    return mock.patch.object(owner, name, choose)


def pytree_node(value: Any) -> pytree.NodeDef | None:
    """How to take `value` apart and put it together again, or None for a leaf."""
    return pytree.SUPPORTED_NODES.get(pytree._get_node_type(value))
