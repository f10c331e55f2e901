"""What to raise when a function cannot be traced."""

import gc
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from meshfuse.errors import MeshfuseError
from meshfuse.frontend.lines import user_line
from meshfuse.frontend.torch_internals import DataDependentOutputException, GuardOnDataDependentSymNode, pytree

# What these hold is captured, or read at each call, or never changes.
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_NOT_SEARCHED = (*_CODE, nn.Module, DeviceMesh)
_MOST_OBJECTS_SEARCHED = 10_000
_USE_COMPILE = 'Use torch.compile(..., backend="meshfuse"), which splits the program there.'


def reject_hidden_tensors(value: Any, what: str) -> None:
    if _holds_tensors(value):
        raise MeshfuseError(
            f"{what} contains a {type(value).__name__}, which holds tensors but is not a pytree, so meshfuse.jit "
            "cannot follow them. Use tuples, lists and dicts, register the class with "
            "torch.export.register_dataclass, or use torch.compile. For a Hugging Face cache, pass use_cache=False."
        )


def _holds_tensors(root: Any) -> bool:
    found, seen = [root], {id(root)}
    for value in found:
        if isinstance(value, torch.Tensor):
            return True
        if isinstance(value, _NOT_SEARCHED) or len(found) > _MOST_OBJECTS_SEARCHED:
            continue
        held = {id(inner): inner for inner in gc.get_referents(value) if id(inner) not in seen}
        seen.update(held)
        found.extend(held.values())
    return False


@dataclass(frozen=True)
class FailedOp:
    """A call of the user's into torch, which raised while tracing."""

    error: Exception
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def eagers_error(self) -> Exception | None:
        """Fake tensors have their own exception types and wording, so the op is tried on real ones, full of zeros."""
        try:
            args, kwargs = pytree.tree_map(_concrete, self.arguments)
        except (RuntimeError, TypeError):  # no memory, or a size that depends on data
            return None
        try:
            self.function(*args, **kwargs)
        except Exception as error:
            return error.with_traceback(self.error.__traceback__)
        return None


def explain_failure(error: Exception, op: FailedOp | None) -> Exception:
    """What to raise for an error that ended a trace. Call this once tracing is over."""
    if isinstance(error, (GuardOnDataDependentSymNode, DataDependentOutputException)):
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        return value_needed(user_line(frames[-1]))
    if op and op.error is error:
        return op.eagers_error() or error
    return error


def value_needed(line: str) -> MeshfuseError:
    return MeshfuseError(
        "meshfuse.jit cannot trace control flow on tensor values, or other Python code that needs them:\n"
        f"{line}{_USE_COMPILE}"
    )


def backward_inside(line: str) -> MeshfuseError:
    return MeshfuseError(f"meshfuse.jit cannot trace a change to `.grad`; do that outside it:\n{line}{_USE_COMPILE}")


def _concrete(value: Any) -> Any:
    if isinstance(value, torch.SymInt):
        return int(value.node.hint)
    if not isinstance(value, torch.Tensor):
        return value
    shape, strides = [*map(_concrete, value.shape)], [*map(_concrete, value.stride())]
    zeros = torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
    zeros.untyped_storage().fill_(0)  # type: ignore[attr-defined]
    return zeros
