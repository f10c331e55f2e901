"""A line on the terminal that says what a slow compile is doing, and is erased when it ends."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import TextIO

QUIET_SECONDS = 3.0
_REDRAW_SECONDS = 0.25
_ERASE_TO_END = "\x1b[K"

# The steps that this thread is in the middle of, outermost first.
_steps: ContextVar[list[str]] = ContextVar("steps")


@contextlib.contextmanager
def step(description: str) -> Iterator[None]:
    """Also a decorator. Steps nest: the outermost starts the clock, and the innermost is shown."""
    steps = _steps.get([])
    is_outermost = not steps
    steps.append(description)
    token = _steps.set(steps)
    try:
        with _drawing(steps, sys.stderr) if is_outermost and _is_terminal(sys.stderr) else contextlib.nullcontext():
            yield
    finally:
        steps.pop()
        _steps.reset(token)


def _is_terminal(stream: TextIO | None) -> bool:
    # A logging shim that stands in for stderr often has nothing but `write`.
    return hasattr(stream, "isatty") and stream.isatty() and os.environ.get("TERM") != "dumb"  # type: ignore[union-attr]


@contextlib.contextmanager
def _drawing(steps: Sequence[str], terminal: TextIO) -> Iterator[None]:
    start, has_ended = time.monotonic(), threading.Event()

    def draw(text: str) -> None:
        # The cursor goes back to the margin, so that other output overwrites the line and does not follow it.
        print(f"{text}{_ERASE_TO_END}", end="\r", file=terminal, flush=True)

    def keep_drawing() -> None:
        if has_ended.wait(QUIET_SECONDS):
            return
        while not has_ended.is_set():
            draw(f"meshfuse: compiling for {time.monotonic() - start:.0f} s: {steps[-1]}")
            has_ended.wait(_REDRAW_SECONDS)
        draw("")

    thread = threading.Thread(target=keep_drawing, name="meshfuse-progress", daemon=True)
    with contextlib.suppress(RuntimeError):  # from Python 3.12 on, no thread starts while the interpreter shuts down
        thread.start()
    try:
        yield
    finally:
        has_ended.set()
        if thread.is_alive():
            thread.join()
