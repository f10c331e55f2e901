"""Deciding, in each call, whether to replay a CUDA graph, record one, or run the program normally."""

import pickle
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from meshfuse.errors import MeshfuseError
from meshfuse.frontend.calling.addresses import Addresses
from meshfuse.frontend.calling.cuda_graphs import device
from meshfuse.frontend.calling.cuda_graphs.plan import ReplayPlan
from meshfuse.frontend.calling.cuda_graphs.recording import ALIGNMENT, Recording, is_lent

# Each recording keeps the memory of a whole run.
MOST_RECORDINGS = 32
_MOST_SIGNATURES_REMEMBERED = 1024


def warn_not_captured(reason: str) -> None:
    warnings.warn(f"meshfuse is running a graph without CUDA graphs: {reason}", stacklevel=2)


class Replayer:
    """Called like the program that it replays.

    Calls with the same signature launch the same kernels on the same addresses. The first of them runs normally,
    which loads those kernels and spares a graph for sizes that never come again. The second is recorded.
    """

    def __init__(self, run: Callable[[list[Any]], list[Any]], plan: ReplayPlan, mutated: Iterable[int]) -> None:
        self._run = run
        self._plan = plan
        in_place = plan.static.union(mutated)
        self._static = [position for position in plan.tensors if position in in_place]
        self._movable = [position for position in plan.tensors if position not in in_place]
        self._recordings: dict[Hashable, list[Recording]] = {}
        self._warmed_up: set[Hashable] = set()
        self._static_addresses: tuple[Addresses, bytes] | None = None  # of the latest call, and as a key
        self._lends_results = True
        self._borrows_arguments = True
        self._can_record = True

    def __call__(self, args: list[Any]) -> list[Any]:
        stream = device.current_stream(self._plan.device)
        if stream is None or not (self._can_record or self._recordings):
            return self._run(args)
        signature = self._signature(args, stream)
        recording = self._free_recording(signature, args)
        if recording is None and self._can_record:
            if signature not in self._warmed_up:
                return self._warm_up(signature, args)
            recording = self._record(signature, args)
        if recording is None:
            return self._run(args)
        return recording.replay(args, self._lends_results)

    def _signature(self, args: list[Any], stream: int) -> Hashable:
        # A recording belongs to one thread and one stream, so its uses are in order without a lock or an event.
        return (
            threading.get_ident(),
            stream,
            *[args[position] for position in self._plan.scalars],
            self._static_key(args),
            *[args[position].data_ptr() % ALIGNMENT for position in self._movable],
            *[(args[position].shape, args[position].stride()) for position in self._plan.resizable],
        )

    def _static_key(self, args: list[Any]) -> bytes:
        """Bytes remember their hash, which a tuple of hundreds of addresses would compute in every call."""
        latest = self._static_addresses
        if latest is None or not latest[0].hold_for(args):
            addresses = Addresses.of(args, self._static)
            latest = self._static_addresses = addresses, pickle.dumps(addresses.by_position)
        return latest[1]

    def _free_recording(self, signature: Hashable, args: list[Any]) -> Recording | None:
        recordings = self._recordings.get(signature, [])
        for recording in list(recordings):
            if not recording.is_held():
                if recording.finds_its_arguments(args):
                    return recording
                # This caller's arguments come from several places, so they are copied from now on.
                recordings.remove(recording)
                self._borrows_arguments = False
            elif self._lends_results and not recording.awaits_backward():
                # This caller keeps results. They can have that memory, and copies from now on.
                recordings.remove(recording)
                self._lends_results = False
        return None

    def _warm_up(self, signature: Hashable, args: list[Any]) -> list[Any]:
        if len(self._warmed_up) >= _MOST_SIGNATURES_REMEMBERED:
            self._warmed_up.clear()
        if self._warmed_up:
            outputs = self._run(args)
        else:
            outputs, has_waited = device.run_watching_for_waits(lambda: self._run(args))
            if has_waited:
                self._stop_recording("one of its ops waits for the GPU.")
        self._warmed_up.add(signature)
        return outputs

    def _record(self, signature: Hashable, args: list[Any]) -> Recording | None:
        if sum(map(len, list(self._recordings.values()))) >= MOST_RECORDINGS:
            self._stop_recording(
                f"it already has {MOST_RECORDINGS}, for other sizes, for arguments at other addresses, "
                "or for calls whose backward has not run. Those are still replayed."
            )
            return None
        borrowed = [position for position in self._movable if self._borrows_arguments and is_lent(args[position])]
        copied = [position for position in self._movable if position not in borrowed]
        try:
            recording = Recording(self._run, args, self._plan, copied, borrowed)
        except MeshfuseError:
            raise
        except RuntimeError as error:
            # A capture executes nothing, so the call can start again. A real fault will then be raised as usual.
            self._stop_recording(f"the capture failed: {error.__context__ or error}")
            return None
        self._recordings.setdefault(signature, []).append(recording)
        return recording

    def _stop_recording(self, reason: str) -> None:
        self._can_record = False
        warn_not_captured(reason)
