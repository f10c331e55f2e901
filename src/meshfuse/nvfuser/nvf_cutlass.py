"""nvFuser's `nvf_cutlass` module. All its kernels are for Blackwell, so it can be imported but not called."""

from collections.abc import Callable
from typing import Any, NoReturn

from meshfuse.nvfuser.left_out import needs_blackwell


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("_"):  # tools probe modules for such names
        raise AttributeError(name)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise needs_blackwell(f"nvf_cutlass.{name}()")

    return refuse
