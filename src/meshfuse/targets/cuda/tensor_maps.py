"""Encodes the tensor maps that go before a large product's arguments."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from cuda.bindings import driver

from meshfuse.targets.cuda.driver import bind_context, checked
from meshfuse.targets.cuda.large_products import STEP, TensorMap
from meshfuse.targets.plan import Plan

#: Takes an address, three extents, two strides in bytes and the rows of a box.
Encode = Callable[[int, Sequence[int], Sequence[int], int], bytes]

MAP_BYTES = 128
_ALIGNMENT = 64  # of a map, and so of the struct that starts with some
_ELEMENT_BYTES = 2
_REMEMBERED_ADDRESSES = 256
_UINT16, _SWIZZLE_128_BYTES, _PROMOTE_256_BYTES = 1, 3, 3


def with_tensor_maps(
    launch: Callable[[bytes], None], maps: Sequence[tuple[int, TensorMap]], plan: Plan, encode: Encode
) -> Callable[[bytes], None]:
    """A map holds an address, so each launch needs those of its own operands."""

    def encoder(described: TensorMap) -> Callable[[int], bytes]:
        start, *strides = (plan.size(size) * _ELEMENT_BYTES for size in (described.start, *described.strides))
        extents = [plan.size(extent) for extent in described.extents]
        remembering = functools.lru_cache(maxsize=_REMEMBERED_ADDRESSES)
        return remembering(lambda address: encode(address + start, extents, strides, described.box_rows))

    encoders = [(8 * field, encoder(described)) for field, described in maps]
    address_at = struct.Struct("Q").unpack_from

    def launch_with_maps(arguments: bytes) -> None:
        encoded = [map_of(*address_at(arguments, offset)) for offset, map_of in encoders]
        launch(b"".join([*encoded, arguments, bytes(-len(arguments) % _ALIGNMENT)]))

    return launch_with_maps


def encode_on(device_index: int, address: int, extents: Sequence[int], strides: Sequence[int], box_rows: int) -> bytes:
    room = ctypes.create_string_buffer(MAP_BYTES + _ALIGNMENT)
    encoded = ctypes.addressof(room) + -ctypes.addressof(room) % _ALIGNMENT
    sizes = struct.pack("3Q", *extents), struct.pack("2Q", *strides)
    box = struct.pack("3I", STEP, box_rows, 1), struct.pack("3I", 1, 1, 1)
    tensor = _UINT16, len(extents), ctypes.c_void_p(address), *sizes
    arguments = ctypes.c_void_p(encoded), *tensor, *box, 0, _SWIZZLE_128_BYTES, _PROMOTE_256_BYTES, 0
    if _encode_tiled()(*arguments):  # this thread may have yet to touch CUDA
        with torch.cuda.device(device_index):
            bind_context(device_index)
            checked((driver.CUresult(_encode_tiled()(*arguments)),))
    return ctypes.string_at(encoded, MAP_BYTES)


@functools.cache
def _encode_tiled() -> Any:
    """Called through ctypes, for the same reason as a launch."""
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled
