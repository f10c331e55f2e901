"""What the P2P transport asks of the CUDA driver."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver

from meshfuse.collectives.p2p.kernels import THREADS
from meshfuse.targets.cuda.driver import checked, load_function
from meshfuse.targets.cuda.nvrtc import compile_cubin

_IPC_HANDLE_BYTES = 64


class Gpu:
    """Memory here is the driver's and not torch's, whose allocator may hand out memory that cannot be exported."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        major, minor = torch.cuda.get_device_capability(device)
        self.architecture = 10 * major + minor
        self._context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device.index))))

    def allocate_zeros(self, nbytes: int) -> int:
        with self._current():
            address = checked(driver.cuMemAlloc(nbytes))
            checked(driver.cuMemsetD8(address, 0, nbytes))
            checked(driver.cuCtxSynchronize())
        return int(address)

    def export(self, address: int) -> bytes:
        with self._current():
            handle = checked(driver.cuIpcGetMemHandle(driver.CUdeviceptr(address)))
        return ctypes.string_at(handle.getPtr(), _IPC_HANDLE_BYTES)

    def open(self, exported: bytes) -> int:
        handle = driver.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), exported, _IPC_HANDLE_BYTES)
        flags = int(driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        with self._current():
            return int(checked(driver.cuIpcOpenMemHandle(handle, flags)))

    def pinned_zeros(self, nbytes: int) -> tuple[int, int]:
        """The addresses of host memory, for the host and for kernels. It is never freed: a kernel may be queued yet."""
        with self._current():
            address = int(checked(driver.cuMemHostAlloc(nbytes, driver.CU_MEMHOSTALLOC_DEVICEMAP)))
            ctypes.memset(address, 0, nbytes)
            return address, int(checked(driver.cuMemHostGetDevicePointer(address, 0)))

    def view(self, address: int, nbytes: int) -> torch.Tensor:
        interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "strides": None, "version": 2}
        with torch.inference_mode(False), torch.cuda.device(self.device):
            return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self.device)

    def load(self, source: str, name: str) -> Any:
        return _load(source, name, self.architecture, self.device.index)

    def launch(self, kernel: Any, blocks: int, stream: torch.cuda.Stream, argument: ctypes.Structure) -> None:
        """The driver copies `argument`, so it may change as soon as this returns."""
        arguments = ctypes.c_void_p(ctypes.addressof(argument))  # an array of one pointer
        handle = driver.CUstream(stream.cuda_stream)
        with self._current():
            checked(
                driver.cuLaunchKernel(kernel, blocks, 1, 1, THREADS, 1, 1, 0, handle, ctypes.addressof(arguments), 0)
            )

    def capture_of(self, stream: torch.cuda.Stream) -> int | None:
        """The number of the graph capture that the stream is part of."""
        if not stream.cuda_stream:  # the default stream cannot be captured
            return None
        with self._current():
            answer = driver.cuStreamGetCaptureInfo(driver.CUstream(stream.cuda_stream))
        is_captured = checked(answer) != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
        return int(answer[2]) if is_captured else None

    def create_event(self) -> Any:
        """It is never destroyed, since a graph may refer to it."""
        with self._current():
            return checked(driver.cuEventCreate(int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)))

    def record(self, event: Any, stream: torch.cuda.Stream, is_captured: bool) -> None:
        """If captured, every replay records the event, for work outside the graph to wait for."""
        flags = int(driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL) if is_captured else 0
        with self._current():
            checked(driver.cuEventRecordWithFlags(event, driver.CUstream(stream.cuda_stream), flags))

    def wait(self, event: Any, stream: torch.cuda.Stream, is_captured: bool) -> None:
        """If captured, every replay waits for the latest record before its launch."""
        flags = int(driver.CUevent_wait_flags.CU_EVENT_WAIT_EXTERNAL) if is_captured else 0
        with self._current():
            checked(driver.cuStreamWaitEvent(driver.CUstream(stream.cuda_stream), event, flags))

    def has_happened(self, event: Any) -> bool:
        with self._current():
            answer = driver.cuEventQuery(event)
        if answer[0] == driver.CUresult.CUDA_ERROR_NOT_READY:
            return False
        checked(answer)
        return True

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """The calling thread, autograd's for example, may have another device's context or none."""
        checked(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()


@functools.cache
def _load(source: str, name: str, architecture: int, device_index: int) -> Any:
    return load_function(compile_cubin(source, architecture), name, device_index)
