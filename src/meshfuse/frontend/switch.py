"""The off switch."""

import contextlib
import contextvars
import os
from collections.abc import Iterator

_disabled = contextvars.ContextVar("meshfuse.disabled", default=False)

# Every compiled call asks, and `os.environ.get` takes twenty times as long as the dictionary behind it.
_environment = os.environ._data  # type: ignore[attr-defined]
_VARIABLE = os.environ.encodekey("MESHFUSE_DISABLE")
_LEFT_ON = {None, os.environ.encodevalue(""), os.environ.encodevalue("0")}


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Run without fusion in this thread, even functions that are already compiled. Also a decorator."""
    token = _disabled.set(True)
    try:
        yield
    finally:
        _disabled.reset(token)


def is_disabled() -> bool:
    return _disabled.get() or _environment.get(_VARIABLE) not in _LEFT_ON
