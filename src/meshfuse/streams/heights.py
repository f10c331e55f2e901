"""From what size a tensor is not held whole, and how many of its rows a chunk takes."""

from dataclasses import dataclass

from meshfuse.graph.ir import Node
from meshfuse.graph.symbolic import Size, ceil_div, hint, larger

LARGE_BYTES = 64 << 20
_TILE_ROWS = 256  # a multiple of this leaves no tile of a matmul partly empty


@dataclass(frozen=True)
class ChunkSize:
    """A chunk is as tall as the taller of these two."""

    rows: int  # that repay reading the weight, and rewriting its gradient, once more
    bytes: int  # that repay the chunk's launches


CHUNK_SIZES = {"cuda": ChunkSize(2048, 128 << 20), "cpu": ChunkSize(1024, 16 << 20)}


def is_large(nbytes: int) -> bool:
    return nbytes >= LARGE_BYTES


def is_as_large(elements: int, other_elements: int) -> bool:
    """Whether a tensor is of the order of another, as it is after a few rows or columns were sliced off."""
    return 2 * elements >= other_elements


def chunk_count(matrix: Node) -> Size:
    """It follows a symbolic number of rows, so that chunks keep their height."""
    (rows, columns), size = matrix.shape, CHUNK_SIZES[matrix.device.type]
    height = max(size.rows, size.bytes // (hint(columns) * matrix.dtype.itemsize))
    fewest = ceil_div(rows, height)
    if not isinstance(rows, int) or not isinstance(fewest, int):
        return larger(fewest, 1)
    counts = range(fewest, fewest + fewest // 2 + 1)
    return next((count for count in counts if rows % (count * _TILE_ROWS) == 0), fewest)
