"""A thread for asynchronous operations."""

import queue
import threading
from collections.abc import Callable


class Background:
    """Runs functions in order. Unlike an executor's thread it is a daemon, so exit never waits for a peer."""

    def __init__(self, name: str) -> None:
        self._functions: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def run(self, function: Callable[[], None]) -> None:
        self._functions.put(function)

    def stop(self) -> None:
        """The functions already given must be about to return."""
        self._functions.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _serve(self) -> None:
        for function in iter(self._functions.get, None):
            function()
