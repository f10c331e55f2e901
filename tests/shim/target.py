import ctypes
import functools
import struct
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import torch

from meshfuse.support import cache
from meshfuse.targets.cuda.machine import Gpu
from meshfuse.targets.cuda.source import header
from meshfuse.targets.cuda.target import CudaTarget
from meshfuse.targets.cuda.tensor_maps import MAP_BYTES

_HERE = Path(__file__).parent
_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-w", "-ffp-contract=off", "-fno-strict-aliasing", "-fwrapv", "-pipe"]
_one_at_a_time = threading.Lock()


def _load(source, flags, mode=ctypes.RTLD_LOCAL):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "library.so"

        def build():
            command = ["g++", *_FLAGS, *flags, "-x", "c++", "-", "-o", library]
            result = subprocess.run(command, input=source, text=True, capture_output=True)
            assert result.returncode == 0, result.stderr
            return library.read_bytes()

        library.write_bytes(cache.fetch_or_build(source, f"shim {flags}", build))
        return ctypes.CDLL(str(library), mode)


@functools.cache
def _fibers():
    source = (_HERE / "fibers.cpp").read_text() + (_HERE / "background.cpp").read_text()
    library = _load(source, ["-O1", "-fcf-protection=none"], ctypes.RTLD_GLOBAL)
    library.shim_launch.restype = ctypes.c_char_p
    return library


@dataclass(frozen=True)
class ShimTarget(CudaTarget):
    """A small GPU, so that small tensors reach the schedules that are meant for large ones."""

    gpu: Gpu = Gpu(architecture=90, multiprocessors=4)  # noqa: RUF009 - it is frozen

    def build(self, source):
        with _one_at_a_time:
            _fibers()
        entries = "".join(
            f'extern "C" void call_{entry.name}(const {entry.parameter}* packed) {{ {entry.name}(*packed); }}\n'
            for entry in source.details
        )
        prelude = source.prelude
        for real, stand_in in (("hardware.cuh", "cuda.h"), ("hopper.cuh", "hopper.h")):
            prelude = prelude.replace(header(real), (_HERE / stand_in).read_text())
        return _load(prelude + source.text + entries, ["-O0", "-fsanitize=alignment", "-Wl,--as-needed"])

    def _launcher(self, built, entry, plan, blocks):
        sizes = (entry.geometry.x, entry.geometry.y, entry.geometry.cluster, entry.shared_bytes, self.gpu.shared_bytes)

        def launch(arguments):
            with _one_at_a_time:
                failure = _fibers().shim_launch(built[f"call_{entry.name}"], arguments, blocks, *map(plan.size, sizes))
            if failure:
                raise RuntimeError(f"{entry.name}: {failure.decode()}")

        return launch

    def _encode_map(self, address, extents, strides, box_rows):
        """Refuses what the driver would."""
        assert all(size % 16 == 0 for size in (address, *strides)) and min(extents) > 0 and box_rows <= 256
        return struct.pack("Q6q", address, *extents, *strides, box_rows).ljust(MAP_BYTES, b"\0")

    def allocate(self, size):
        return torch.full((size,), 0xFF, dtype=torch.uint8)
