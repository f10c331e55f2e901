"""Keeps a rank's collectives in the order it issued them, across streams and replays of CUDA graphs."""

import torch

from meshfuse.collectives.p2p.gpu import Gpu

_NOT_CAPTURED = None


class Order:
    """A replay is not seen by Python. So once a collective has been captured, all of them take turns through an event.

    A graph waits for it before its first collective and records it after each. CUDA ties both to the graph's launch.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.has_graphs = False
        self.stream = torch.cuda.current_stream(gpu.device)  # of the latest collective
        self._gpu = gpu
        self._event = gpu.create_event()
        self._capture: int | None = _NOT_CAPTURED
        self._latest_streams: dict[int | None, torch.cuda.Stream] = {_NOT_CAPTURED: self.stream}  # for each capture

    def begin(self) -> None:
        """Make the current stream wait for the collectives before this one."""
        gpu = self._gpu
        stream = torch.cuda.current_stream(gpu.device)
        capture = gpu.capture_of(stream)
        is_captured = capture is not _NOT_CAPTURED
        if is_captured and not self.has_graphs:
            self.has_graphs = True
            if gpu.capture_of(self.stream) is _NOT_CAPTURED:  # or else torch has synchronised the device
                gpu.record(self._event, self.stream, is_captured=False)

        latest = self._latest_streams.get(capture)
        if self.has_graphs and (latest is None or not is_captured):
            gpu.wait(self._event, stream, is_captured)
        elif latest is not None and latest != stream:
            stream.wait_stream(latest)
        self._capture = capture
        self.stream = self._latest_streams[capture] = stream

    def end(self) -> None:
        if self.has_graphs:
            self._gpu.record(self._event, self.stream, self._capture is not _NOT_CAPTURED)

    def is_idle(self) -> bool:
        return self._latest_streams[_NOT_CAPTURED].query() and self._gpu.has_happened(self._event)
