"""Runs the chunks of a stream loop.

A chunk is a generator, which yields where it would wait for a collective. To overlap, chunks are dealt to two workers
that take turns, so one computes while the other communicates. The turns do not depend on timing, so all ranks start
their collectives in the same order. On a GPU each of the two has a CUDA stream of its own.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator

import torch

from meshfuse.graph.ops.loop import WORKERS, chunk_range

Chunk = Callable[[int, int, int], Iterator[None]]  # of its number, its start and its length


def for_chunks(chunk: Chunk, extent: int, chunks: int) -> None:
    """Runs one chunk after another, on the caller's CUDA stream."""
    _take_turns([in_turn(chunk, extent, chunks)])


def overlap_chunks(chunk: Chunk, extent: int, chunks: int, gpu: int | None = None) -> None:
    count = min(chunks, extent)
    workers = [_worker(chunk, extent, count, first) for first in range(min(WORKERS, count))]
    if gpu is None:
        _take_turns(workers)
        return
    # Whole tensors belong to the caller's stream, and are not freed before the join. A chunk's temporaries are made,
    # used and freed on one worker's stream. So the caching allocator never hands out memory that is still in use.
    caller, streams = torch.cuda.current_stream(gpu), _worker_streams(gpu)[: len(workers)]
    for stream in streams:
        stream.wait_stream(caller)
    try:
        _take_turns([_on_stream(stream, worker) for stream, worker in zip(streams, workers)])
    finally:
        torch.cuda.set_stream(caller)
        for stream in streams:
            caller.wait_stream(stream)


def one_forward_one_backward(chunk: Chunk, extent: int, chunks: int, lag: int) -> None:
    """Runs a stage of a pipeline: each chunk's forward, and then the backward of the one `lag` before it.

    A chunk yields three times, which leaves four parts: the forward, its sends, the backward's receives, and the
    backward. The earlier chunk's receives go before the later one's sends, as they do in the next stage.
    """
    count, started = min(chunks, extent), deque[Iterator[None]]()
    for number in range(count + lag):
        later = chunk(number, *chunk_range(number, count, extent)) if number < count else iter(())
        started.append(later)
        earlier = started.popleft() if number >= lag else iter(())
        for part in (later, earlier, later, earlier):
            next(part, None)


def in_turn(chunk: Chunk, extent: int, chunks: int) -> Iterator[None]:
    """The chunks of a loop, one after another on the worker that reached it."""
    count = min(chunks, extent)
    for number in range(count):
        yield from chunk(number, *chunk_range(number, count, extent))


def _worker(chunk: Chunk, extent: int, count: int, first: int) -> Iterator[None]:
    for number in range(first, count, WORKERS):
        yield from chunk(number, *chunk_range(number, count, extent))


def _take_turns(workers: list[Iterator[None]]) -> None:
    waiting = deque(workers)
    while waiting:
        worker = waiting.popleft()
        for _ in worker:
            waiting.append(worker)
            break


def _on_stream(stream: torch.cuda.Stream, worker: Iterator[None]) -> Iterator[None]:
    torch.cuda.set_stream(stream)
    for _ in worker:
        yield
        torch.cuda.set_stream(stream)


@functools.cache
def _worker_streams(gpu: int) -> list[torch.cuda.Stream]:
    """Always the same ones, because the allocator keeps a pool of memory for each stream."""
    return [torch.cuda.Stream(gpu) for _ in range(WORKERS)]
