"""What `jit` returns for a module."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from meshfuse.frontend.mesh import generating

Compile = Callable[[Callable[..., Any]], Callable[..., Any]]

_OWN_ATTRIBUTES = frozenset(("__class__", "__dict__", "__wrapped__", "__call__"))


class JitModule:
    """A second handle on a module: an instance of a subclass, with the very same `__dict__`.

    Calling it, or its `forward`, is compiled. Other methods are inherited, so those that call the module, as
    `generate` does, run the compiled code.
    """

    __wrapped__: nn.Module
    _compile: Compile

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(self)(...)` makes a plain module, as when a `Sequential` is sliced."""
        return type(cls.__wrapped__)(*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        # Dynamo does not know that the two share their attributes, so it is shown the original's alone.
        if is_dynamo_compiling() and name not in _OWN_ATTRIBUTES:
            return getattr(type(self).__wrapped__, name)
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(type(self).__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__":  # as `fully_shard` does, to add its methods
            object.__setattr__(self, name, value)
        else:
            setattr(type(self).__wrapped__, name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return jit_module, (type(self).__wrapped__, type(self)._compile)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return jit_module(copy.deepcopy(type(self).__wrapped__, memo), type(self)._compile)

    def __repr__(self) -> str:
        return f"jit({type(self).__wrapped__!r})"

    def _replicate_for_data_parallel(self) -> nn.Module:
        return type(self).__wrapped__._replicate_for_data_parallel()

    def get_compiled_call(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        """Hugging Face's `generate` asks for this, and would otherwise hand the module to Inductor."""
        return self.__call__


def jit_module(module: nn.Module, compile: Compile) -> nn.Module:
    if isinstance(module, JitModule):
        module = type(module).__wrapped__
    base = type(module)
    # The class's `forward`, since one that is set on the instance may be a wrapper of ours.
    compiled_forward = compile(types.MethodType(base.forward, module))
    compiled_call = compile(module)

    @functools.wraps(base.forward, updated=())
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return compiled_forward(*args, **kwargs)

    def __call__(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return compiled_call(*args, **kwargs)

    @functools.wraps(getattr(base, "generate", forward), updated=())
    def generate(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        inherited = base.generate  # type: ignore[attr-defined]
        mesh = generating.mesh_of(module)
        if mesh is None:
            return inherited(self, *args, **kwargs)
        with generating.ranks_in_step(mesh):
            return inherited(_with_plain_results(self), *args, **kwargs)

    members = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__call__": __call__,
        "forward": forward,
        "_compile": staticmethod(compile),
    }
    if hasattr(base, "prepare_inputs_for_generation") and hasattr(base, "generate"):  # Hugging Face's
        members["generate"] = generate
    return _handle(module, (JitModule, base), members)


def _with_plain_results(jitted: Any) -> nn.Module:
    """A further handle, for the loop of `generate` to call."""
    jitted_class = type(jitted)

    def __call__(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return generating.with_plain_results(jitted(*args, **kwargs))

    members = {"__module__": jitted_class.__module__, "__call__": __call__}
    return _handle(jitted_class.__wrapped__, (jitted_class,), members)


def _handle(module: nn.Module, bases: tuple[type, ...], members: dict[str, Any]) -> nn.Module:
    subclass: Any = types.new_class(type(module).__name__, bases, exec_body=lambda body: body.update(members))
    subclass.__wrapped__ = module
    handle = object.__new__(subclass)
    object.__setattr__(handle, "__dict__", vars(module))
    return handle
