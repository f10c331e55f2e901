"""Runs the chunks of a stream loop.

A chunk is a generator, which yields where it would wait for a collective. Chunks are dealt to two lanes that take
turns, so one computes while the other communicates. The turns do not depend on timing, so all ranks start their
collectives in the same order. On a GPU each lane has a stream of its own.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator

import torch

LANES = 2

Chunk = Callable[[int, int, int], Iterator[None]]  # of its number, its start and its length


def for_chunks(chunk: Chunk, extent: int, chunks: int, gpu: int | None = None) -> None:
    count = min(chunks, extent)
    lanes = [_lane(chunk, extent, count, first) for first in range(min(LANES, count))]
    if gpu is None:
        _take_turns(lanes)
        return
    # Whole tensors belong to the caller's stream, and are not freed before the join. A chunk's temporaries are made,
    # used and freed on one lane's stream. So the caching allocator never hands out memory that is still in use.
    caller, workers = torch.cuda.current_stream(gpu), _worker_streams(gpu)[: len(lanes)]
    for worker in workers:
        worker.wait_stream(caller)
    try:
        _take_turns([_on_stream(worker, lane) for worker, lane in zip(workers, lanes)])
    finally:
        torch.cuda.set_stream(caller)
        for worker in workers:
            caller.wait_stream(worker)


def _lane(chunk: Chunk, extent: int, count: int, first: int) -> Iterator[None]:
    for number in range(first, count, LANES):
        start = extent * number // count
        yield from chunk(number, start, extent * (number + 1) // count - start)


def _take_turns(lanes: list[Iterator[None]]) -> None:
    waiting = deque(lanes)
    while waiting:
        lane = waiting.popleft()
        for _ in lane:
            waiting.append(lane)
            break


def _on_stream(stream: torch.cuda.Stream, lane: Iterator[None]) -> Iterator[None]:
    torch.cuda.set_stream(stream)
    for _ in lane:
        yield
        torch.cuda.set_stream(stream)


@functools.cache
def _worker_streams(gpu: int) -> list[torch.cuda.Stream]:
    """Always the same ones, because the allocator keeps a pool of memory for each stream."""
    return [torch.cuda.Stream(gpu) for _ in range(LANES)]
