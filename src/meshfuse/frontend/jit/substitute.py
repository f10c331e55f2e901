"""Swapping real tensors for their stand-ins while the user's function runs.

The swap happens as a tensor is used. Modules are left as they are, so other threads can go on running them.
"""

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.fx import traceback as fx_traceback
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction, CheckpointPolicy

from meshfuse.frontend.jit.failures import FailedOp, backward_inside, value_needed
from meshfuse.frontend.jit.indexing import ScalarIndexing
from meshfuse.frontend.jit.inputs import Inputs
from meshfuse.frontend.jit.sizes import like_in_autograd
from meshfuse.frontend.jit.snapshot import Snapshot
from meshfuse.frontend.lines import user_line
from meshfuse.frontend.torch_internals import (
    function_modes_disabled,
    intercept_checkpoints,
    intercept_custom_functions,
    is_traced,
    native_apply,
    plainly,
    pytree,
    view_base,
    without_onednn,
)

_READ_GRAD = torch.Tensor.grad.__get__  # type: ignore[union-attr]
_WRITE_GRAD = (torch.Tensor.grad.__set__, torch.Tensor.backward, torch.autograd.backward)  # type: ignore[union-attr]
_NO_WRITE = {"requires_grad_", "detach_"}
_DEPEND_ON_OFFSET = {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "storage_offset"}


def is_real(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not is_traced(value)


class Substitution(TorchFunctionMode):
    """For one pass over the function. It also tags each op with the user's line.

    With `discover`, what the function reaches by itself (tensors, modules, gradients) is added to `inputs`. Otherwise
    an unknown tensor is a constant: the function must have made it, as from a NumPy array.
    """

    def __init__(self, inputs: Inputs, stand_ins: Sequence[torch.Tensor], discover: bool) -> None:
        super().__init__()
        self.failed_op: FailedOp | None = None
        self.reads_offsets = False
        self._inputs = inputs
        self._discover = discover
        self._stand_ins = {id(given.tensor): stand_in for given, stand_in in zip(inputs.tensors, stand_ins)}
        self._originals = {id(stand_in): given.tensor for given, stand_in in zip(inputs.tensors, stand_ins)}
        self._snapshot = Snapshot()
        self._indexing = ScalarIndexing()
        self._thread = threading.get_ident()
        self._checkpoints = itertools.count()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self._snapshot.include(self._inputs.modules.values())
        try:
            with (
                mock.patch.object(nn.Module, "__getattr__", self._module_getattr(nn.Module.__getattr__)),
                nn.modules.module.register_module_forward_pre_hook(lambda module, _args: self._meet(module)),
                intercept_custom_functions(self._apply_custom_function),
                intercept_checkpoints(self._checkpoint),
                self,
            ):
                yield
        finally:
            rebound = self._snapshot.restore(self._originals)
        if rebound:
            raise rebound

    def swap_arguments(self, tree: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, self._stand_in, tree)

    def swap_up_to_date(self, values: Any) -> Any:
        """For values that leave the function's code without passing through a torch function."""
        with function_modes_disabled():
            self._indexing.before_use(values)
        return self.swap(values)

    def swap(self, value: Any) -> Any:
        """For what the function hands to torch, or returns. A real tensor there is one that it captured."""
        if type(value) in (tuple, list):
            return type(value)(map(self.swap, value))
        if type(value) is slice:
            return slice(self.swap(value.start), self.swap(value.stop), self.swap(value.step))
        if not is_real(value):
            return value
        if self._discover:
            with plainly():
                self._inputs.add_captured(value)
        return self._stand_in(value)

    def _stand_in(self, real: torch.Tensor) -> torch.Tensor:
        if id(real) not in self._stand_ins and self._discover:
            # Good enough to reach the end of this pass, after which tracing starts again with the new input.
            with function_modes_disabled():
                stand_in = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=real.device)
                self._stand_ins[id(real)] = stand_in = like_in_autograd(stand_in, real)
            self._originals[id(stand_in)] = real
        return self._stand_ins.get(id(real), real)

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        line = user_line(sys._getframe())
        if function == _READ_GRAD:
            return self._gradient(args[0])
        if function in _WRITE_GRAD:
            raise backward_inside(line)
        name = getattr(function, "__name__", "")
        if name in ("numpy", "__array__"):
            raise value_needed(line)
        if name in ("__repr__", "__format__"):
            return f"traced tensor({list(args[0].shape)}, dtype={args[0].dtype})"
        self.reads_offsets |= name.partition(".")[0] in _DEPEND_ON_OFFSET

        traced_args, traced_kwargs = self.swap(args), {key: self.swap(value) for key, value in (kwargs or {}).items()}
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__") and name not in _NO_WRITE)
        if writes and args:
            self._reject_write_to_leaf(traced_args[0])
        fx_traceback.set_stack_trace([line])
        try:
            self._indexing.before_use((traced_args, traced_kwargs))
            if name in ("__getitem__", "__setitem__"):
                traced_args = (*self._indexing.apply(*traced_args[:2]), *traced_args[2:])
            # oneDNN's LSTM returns what its backward needs only in grad mode, and graphs run outside it.
            with without_onednn() if function is torch.lstm else contextlib.nullcontext():
                result = function(*traced_args, **traced_kwargs)
            self._indexing.after_use((traced_args, traced_kwargs))
        except Exception as error:
            self.failed_op = FailedOp(error, function, (traced_args, traced_kwargs))
            raise
        if name.endswith("_") and args and is_real(args[0]) and result is traced_args[0]:
            return args[0]  # `total += x` stores this result where `total` was
        return result

    def _reject_write_to_leaf(self, target: Any) -> None:
        """AOTAutograd would allow it, since none of its stand-ins is a leaf."""
        if not (isinstance(target, torch.Tensor) and target.requires_grad and torch.is_grad_enabled()):
            return
        base = view_base(target)
        real = self._originals.get(id(target if base is None else base))
        if real is not None and real.is_leaf and real.requires_grad:
            what = "a leaf Variable" if base is None else "a view of a leaf Variable"
            raise RuntimeError(f"{what} that requires grad is being used in an in-place operation.")

    def _gradient(self, tensor: torch.Tensor) -> torch.Tensor | None:
        real = self._originals.get(id(self.swap(tensor)))
        if real is None:
            return None
        with plainly():
            if self._discover:
                self._inputs.add_gradient_of(real)
            gradient = real.grad
        return None if gradient is None else self._stand_in(gradient)

    def _meet(self, module: nn.Module) -> None:
        if threading.get_ident() != self._thread or id(module) in self._snapshot:
            return
        self._snapshot.include([module])
        with plainly():
            # A module that the function has just built has no state that outlives the call.
            if self._discover and all(map(is_real, [*module.parameters(), *module.buffers()])):
                self._inputs.add_module(module, type(module).__name__)
                self._snapshot.include(module.modules())

    def _module_getattr(self, original: Callable[[nn.Module, str], Any]) -> Callable[[nn.Module, str], Any]:
        """Parameters are swapped as they are read, so code that never reaches a torch function sees stand-ins too."""

        def module_getattr(module: nn.Module, name: str) -> Any:
            value = original(module, name)
            if threading.get_ident() != self._thread or not is_real(value):
                return value
            self._meet(module)
            return self._stand_in(value) if id(module) in self._inputs.modules else self.swap(value)

        return module_getattr

    def _apply_custom_function(self, function: type[torch.autograd.Function], *args: Any, **kwargs: Any) -> Any:
        """Autograd connects a custom function to its arguments without consulting torch function modes."""
        if threading.get_ident() != self._thread:
            return native_apply(function)(*args, **kwargs)
        if function is CheckpointFunction:
            checkpointed, _preserve_rng_state, *rest = args
            with self._recomputed():
                return checkpointed(*rest)
        return native_apply(function)(*self.swap_up_to_date(args), **kwargs)

    def _checkpoint(self, original: Callable[[], Iterator[None]]) -> Iterator[None]:
        if threading.get_ident() != self._thread:
            yield from original()
        else:
            with self._recomputed():
                yield

    @contextlib.contextmanager
    def _recomputed(self) -> Iterator[None]:
        """Leave checkpointing to the partitioner. Eager's way would trace a second draw of its random numbers."""
        tags = {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": next(self._checkpoints)}
        with mock.patch.dict(fx_traceback.get_current_meta(), tags):
            yield
