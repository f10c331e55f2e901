"""The calls to CUDA that recording a graph takes."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from meshfuse.frontend.torch_internals import current_raw_stream, forget_cublas_workspaces, stop_allocating_to_pool

# torch allows one capture at a time in a process, and the filters of `warnings` are global too.
_lock = threading.RLock()
# After a broken capture, torch's allocators may still point at the graph.
_broken_graphs: list[torch.cuda.CUDAGraph] = []


def current_stream(device: torch.device) -> int | None:
    """None while the caller is capturing a graph of their own, which our launches should join."""
    return None if torch.cuda.is_current_stream_capturing() else current_raw_stream(device.index)


def run_watching_for_waits(run: Callable[[], list[Any]]) -> tuple[list[Any], bool]:
    """Also says whether an op waited for the GPU, as a custom one may. That would break a capture."""
    with _lock, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        previous = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode(previous or "warn")
        try:
            outputs = run()
        finally:
            torch.cuda.set_sync_debug_mode(previous)
    others = [warning for warning in caught if "synchronizing CUDA operation" not in str(warning.message)]
    for warning in others:
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    return outputs, len(others) < len(caught)


def capture(run: Callable[[], list[Any]], device: torch.device) -> tuple[Callable[[], None], list[Any]]:
    """Record what `run` launches, executing none of it. Returns what replays it, and the tensors that replay fills."""
    inference_mode = torch.is_inference_mode_enabled()
    with _lock, torch.cuda.device(device):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the graph's pool cannot use what the warm-up left in the ordinary one
        with (
            torch.cuda.stream(_capture_stream(device)),
            _own_cublas_workspace(),
            _capturing(device) as graph,
            torch.inference_mode(inference_mode),
            torch.no_grad(),
        ):
            outputs = run()
    return graph.replay, outputs


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Have cuBLAS take a workspace from the graph's pool, where it lives exactly as long as the graph."""
    forget_cublas_workspaces()
    try:
        yield
    finally:
        forget_cublas_workspaces()


@contextlib.contextmanager
def _capturing(device: torch.device) -> Iterator[torch.cuda.CUDAGraph]:
    # The generator's state is allocated here, and later graphs write to it outside inference mode.
    with torch.inference_mode(False):
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            try:
                _end_capture(graph)
            except RuntimeError:
                _recover(graph, pool, device)
                raise


def _end_capture(graph: torch.cuda.CUDAGraph) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # a program of views launches nothing
        graph.capture_end()


def _recover(broken: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> None:
    """When CUDA rejects a capture, torch leaves its allocator and its generator believing that it goes on."""
    _broken_graphs.append(broken)
    with contextlib.suppress(RuntimeError):  # newer releases have done this
        stop_allocating_to_pool(device.index, pool)
    empty = torch.cuda.CUDAGraph()
    empty.capture_begin(capture_error_mode="thread_local")
    _end_capture(empty)
