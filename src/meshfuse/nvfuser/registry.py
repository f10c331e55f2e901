"""The table behind `fd.ops`."""

import functools
from collections.abc import Callable
from typing import Any

Op = Callable[..., Any]

OPS: dict[str, Op] = {}


def op(name: str, **old_keywords: str) -> Callable[[Op], Op]:
    """Register a function that checks its arguments and records a step.

    `old_keywords` maps the spellings of earlier nvFuser releases, which live on in repro scripts, to today's.
    """

    def register(function: Op) -> Op:
        @functools.wraps(function)
        def renaming(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **{old_keywords.get(keyword, keyword): value for keyword, value in kwargs.items()})

        function.__name__ = function.__qualname__ = name  # which Python quotes when the arguments do not fit
        OPS[name] = renaming if old_keywords else function
        return OPS[name]

    return register
