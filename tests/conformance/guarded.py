"""Memory in which an access out of bounds does not go unnoticed.

Each buffer has a mapping of its own, between two pages that fault when touched. The bytes between the buffer and those
pages are canaries, and so is the buffer at first, so that an element that is never written stands out too.
"""

import contextlib
import ctypes
import mmap
from enum import Enum
from unittest import mock

import torch
from shim import ShimTarget

from meshfuse.runtime import namespace
from meshfuse.targets.cpu.target import CpuTarget

_CANARY = 0xA5
_ALIGNMENT = 64  # of torch's own allocations
_NO_ACCESS = 0

_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)


class Placement(Enum):
    """Only a guard page catches a stray read, and a buffer can touch just one of its two."""

    AT_START = "at start"
    AT_END = "at end"
    NEAR_END = "near end"  # as near as it can be while aligned, since kernels take other paths when it is not


class GuardedMemory:
    def __init__(self, placement):
        self._placement = placement
        self._margins = []

    def allocate(self, nbytes, must_align=False):
        inside = nbytes + -nbytes % mmap.PAGESIZE
        mapping = mmap.mmap(-1, inside + 2 * mmap.PAGESIZE)
        whole = torch.frombuffer(mapping, dtype=torch.uint8).fill_(_CANARY)
        for page in (whole.data_ptr(), whole.data_ptr() + mmap.PAGESIZE + inside):
            if _mprotect(page, mmap.PAGESIZE, _NO_ACCESS):
                raise OSError(ctypes.get_errno(), "mprotect")
        slack = 0 if self._placement is Placement.AT_START else inside - nbytes
        if must_align or self._placement is Placement.NEAR_END:
            slack -= slack % _ALIGNMENT
        start = mmap.PAGESIZE + slack
        self._margins += [whole[mmap.PAGESIZE : start], whole[start + nbytes : mmap.PAGESIZE + inside]]
        if not nbytes:
            return torch.empty(0, dtype=torch.uint8)
        return torch.frombuffer(mapping, dtype=torch.uint8, offset=start, count=nbytes)

    def empty_strided(self, shape, strides, dtype):
        span = 0 if 0 in shape else 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides))
        storage = self.allocate(span * dtype.itemsize).untyped_storage()
        return torch.empty(0, dtype=dtype).set_(storage, 0, shape, strides)

    def copy_of(self, tensor):
        """With the same offset and strides, in a copy of its whole storage."""
        storage = self.allocate(tensor.untyped_storage().nbytes()).untyped_storage()
        storage.copy_(tensor.untyped_storage())
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    @contextlib.contextmanager
    def serving_programs(self):
        """Programs that are compiled within this take their results, temporaries and scratch space from here."""

        def scratch(target, size):
            return self.allocate(size, must_align=True)

        allocators = dict.fromkeys(("empty_cpu", "empty_in_huge_pages"), self.empty_strided)
        assert allocators.keys() <= namespace.NAMES.keys()
        with (
            mock.patch.dict(namespace.NAMES, allocators),
            mock.patch.object(CpuTarget, "allocate", scratch),
            mock.patch.object(ShimTarget, "allocate", scratch),
        ):
            yield

    def assert_intact(self):
        assert all((margin == _CANARY).all() for margin in self._margins), "something was written outside a buffer"

    def release(self):
        self._margins.clear()
