"""The globals of every host program: allocators, views and the loop over chunks."""

import ctypes
import math
import mmap
import sys
from typing import Any

import torch

from meshfuse.runtime.workers import for_chunks, in_turn, one_forward_one_backward, overlap_chunks
from meshfuse.support import torch_runtime

_HUGE_PAGE = 2 << 20
LARGE_ALLOCATION = 2 * _HUGE_PAGE

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)


def empty_in_huge_pages(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Faulting a large tensor in, small page by small page, takes several times longer than computing it."""
    tensor = torch_runtime.empty_cpu(shape, strides, dtype)
    if sys.platform == "linux" and tensor.nbytes >= LARGE_ALLOCATION:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(
            tensor.data_ptr() + skipped, (tensor.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_HUGEPAGE
        )
    return tensor


def restrided(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    if all(extent <= 1 or ours == theirs for extent, ours, theirs in zip(tensor.shape, tensor.stride(), strides)):
        return tensor
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[distinct] = tensor[distinct]
    return copy


def alias(base: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> torch.Tensor:
    """A view that shares its base's version, so that autograd notices when a saved one is overwritten."""
    return base.as_strided(shape, strides, base.storage_offset() + offset).detach()


def is_spare(saved: torch.Tensor) -> bool:
    """Whether a backward pass may overwrite it: no later one needs it, and no other tensor has its memory."""
    if torch_runtime.keeps_autograd_graph() or saved.storage_offset():
        return False
    storage = saved.untyped_storage()
    # The two users are `saved` and `storage`. Memory that cannot be resized is borrowed, from a file or an array.
    return torch_runtime.count_users(storage) == 2 and storage.resizable()


def on_device(index: int, run: Any, arguments: list[Any]) -> list[Any]:
    with torch.cuda.device(index):
        return run(arguments)


#: The globals of every host program.
NAMES: dict[str, Any] = {
    "torch": torch,
    "math": math,
    "inf": math.inf,
    "nan": math.nan,
    "empty_cpu": torch_runtime.empty_cpu,
    "empty_cuda": torch_runtime.empty_cuda,
    "empty_in_huge_pages": empty_in_huge_pages,
    "view": torch_runtime.reinterpret_tensor,
    "alias": alias,
    "restrided": restrided,
    "is_spare": is_spare,
    "for_chunks": for_chunks,
    "one_forward_one_backward": one_forward_one_backward,
    "overlap_chunks": overlap_chunks,
    "in_turn": in_turn,
    "on_device": on_device,
    "current_device": torch_runtime.current_device,
}
