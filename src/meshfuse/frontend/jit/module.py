"""What `jit` returns for a module."""

import copy
from collections.abc import Callable
from typing import Any, Self

from torch import nn

# Shared with the original, so that both modules list the same state under the same names.
_SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_load_state_dict_post_hooks")


class JitModule(nn.Module):
    """Calls go to the compiled function. State, and every attribute that a bare module lacks, are the original's."""

    __wrapped__: nn.Module

    def __init__(self, module: nn.Module, compile_module: Callable[[nn.Module], Callable[..., Any]]) -> None:
        own = vars(nn.Module()) | {name: vars(module)[name] for name in _SHARED}
        del own["training"]
        vars(self).update(own, __wrapped__=module, _compile_module=compile_module, _compiled=compile_module(module))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):  # hooks, for one, are our own
            vars(self)[name] = value
        else:
            setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return JitModule, (self.__wrapped__, self._compile_module)

    def __deepcopy__(self, memo: dict[int, Any]) -> "JitModule":
        return JitModule(copy.deepcopy(self.__wrapped__, memo), self._compile_module)

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"

    # A subclass may override these four, and a parent module reaches its children through them.

    def train(self, mode: bool = True) -> Self:
        self.__wrapped__.train(mode)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self.__wrapped__._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.__wrapped__._load_from_state_dict(*args, **kwargs)
