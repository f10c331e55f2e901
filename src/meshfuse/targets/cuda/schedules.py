"""How a kernel's work is laid over CUDA threads.

`planning` lists a kernel's schedules, and the module of each kind gives them meaning.
"""

from dataclasses import dataclass
from enum import Enum

from meshfuse.graph.symbolic import Axis, Size
from meshfuse.targets.cuda.machine import LINES

BLOCK = 256  # threads, unless a schedule has a reason for another number
LARGEST_TEAM = 512  # with more threads in a block, each would have too few registers
BLOCK_SIZES = (BLOCK // 2, BLOCK, LARGEST_TEAM)  # those that are worth trying


@dataclass(frozen=True)
class Map:
    """All the axes as one run of vectors."""

    lanes: int
    unroll: int
    threads: int
    tests_for_row_end: bool = False  # few vectors cross into the next row, and the others find their row just once

    def __str__(self) -> str:
        return f"a map, each thread taking {self.unroll} x {self.lanes} elements"


@dataclass(frozen=True)
class Tiles:
    """Each thread transposes a square of `lanes` by `lanes`."""

    lanes: int
    across: tuple[Axis, ...]
    block: tuple[int, int]  # threads along the innermost axis, and across it

    def __str__(self) -> str:
        return f"a map, each thread transposing {self.lanes} x {self.lanes} elements"


@dataclass(frozen=True)
class SharedTiles:
    """A block transposes a square through shared memory, with vectors of another width on each side if need be."""

    across: tuple[Axis, ...]
    side: int
    lanes: tuple[int, int]  # along the innermost axes, and across them
    threads: int

    def __str__(self) -> str:
        return f"a map, each block transposing {self.side} x {self.side} elements in shared memory"


class Residence(Enum):
    """Where a row waits between passes."""

    REGISTERS = "in registers"
    SHARED = "in shared memory"
    GLOBAL = "read again for each pass"


@dataclass(frozen=True)
class Rows:
    """A team of threads owns a row: part of a warp, a block, or several blocks."""

    lanes: int
    residence: Residence
    team: Size  # threads of one block
    items: Size  # vectors per thread, where a row stays on chip
    rows_per_block: Size = 1
    peels: bool = False  # rows start misaligned, so their ends are done element by element
    cluster: Size = 1
    pieces: Size | None = None  # blocks that share a row, and leave their states to a second launch
    carriers: Size | None = None  # blocks that share all the rows, and carry the column reductions along
    unroll: int = 1  # vectors in flight for each thread, where a row is walked in a loop
    blocks_per_sm: int = 1  # the compiler keeps to few enough registers for this many
    keeps_costly: bool = False  # shared memory also has the values that would take long to compute again
    staged_lanes: int = 0  # rows start misaligned, so a block moves all of its own through shared memory in vectors

    def __str__(self) -> str:
        words = [f"rows {self.residence.value}, {self.team} threads to a row, {self.lanes} elements to a vector"]
        words += ["ends peeled"] if self.peels else []
        words += ["costly values kept between passes"] if self.keeps_costly else []
        words += ["staged in shared memory"] if self.staged_lanes else []
        words += [f"over a cluster of {self.cluster}"] if self.cluster != 1 else []
        words += [f"cut into {self.pieces} pieces"] if self.pieces else []
        words += [f"column sums carried by {self.carriers} blocks"] if self.carriers else []
        return ", ".join(words)


@dataclass(frozen=True)
class Columns:
    """A block owns `across` vectors of neighbouring rows, and walks them `down` positions at a time."""

    lanes: int
    unroll: int
    across: Size
    down: Size  # a power of two
    pieces: Size | None = None
    blocks_per_sm: int = 1
    in_registers: bool = False  # a thread has `unroll` positions in all, and holds them between passes

    def __str__(self) -> str:
        cut = f", cut into {self.pieces} pieces" if self.pieces else ""
        columns = "columns in registers" if self.in_registers else "columns"
        return f"{columns}, {self.across} x {self.down} threads to a block, {self.lanes} elements to a vector{cut}"


@dataclass(frozen=True)
class Skinny:
    """A block takes one tile of columns after another. Its warps split the depth, and multiply on tensor cores."""

    depth_lanes: int  # of a vector of weights; either this or the next is 1
    column_lanes: int
    rows: int  # of a tile
    bands: int  # in a tile, each of 8 vectors of columns
    warps: int
    steps: int  # along the depth, whose weights a thread has in flight
    walkers: Size  # blocks that share the columns of one tile of rows
    is_staged: bool  # a block computes the activations once, into shared memory
    blocks_per_sm: int
    pieces: Size | None = None  # of the depth, whose sums a second launch adds

    @property
    def columns(self) -> int:
        """Of a tile."""
        return self.bands * LINES * self.column_lanes

    def __str__(self) -> str:
        words = [f"a skinny product in tiles of {self.rows} x {self.columns}, {self.warps} warps along the depth"]
        words += ["activations in shared memory"] if self.is_staged else []
        words += [f"cut into {self.pieces} pieces"] if self.pieces else []
        return ", ".join(words)


class Shared(Enum):
    """The operand that the two blocks of a cluster load just once."""

    NEITHER = ""
    LEFT = "left"
    RIGHT = "right"


@dataclass(frozen=True)
class Tiling:
    """Each block takes one tile of a large product after another: see large_products.cuh."""

    rows: int
    columns: int  # of each contraction
    takes_turns: bool  # each warpgroup has tiles of its own, and not half of the rows of each
    shared: Shared
    pieces: int = 1  # of the depth, whose sums a second launch adds
    blocks: Size = 1

    @property
    def cluster(self) -> int:
        return 1 if self.shared is Shared.NEITHER else 2

    @property
    def warpgroup_rows(self) -> int:
        return self.rows if self.takes_turns else self.rows // 2

    def __str__(self) -> str:
        words = [f"a large product in tiles of {self.rows} x {self.columns}"]
        words += ["warpgroups taking turns"] if self.takes_turns else []
        words += [f"two blocks sharing the {self.shared.value} operand"] if self.cluster > 1 else []
        words += [f"cut into {self.pieces} pieces"] if self.pieces > 1 else []
        return ", ".join(words)


@dataclass(frozen=True)
class FewQueries:
    """A block, or several, takes all the queries that share some keys. Its warps take turns along the tokens."""

    rows: int  # queries in a tile
    tokens: int  # that a warp takes at a time, or skips if all are hidden
    warps: int
    blocks_per_sm: int
    cluster: int = 1
    pieces: Size | None = None  # clusters that share the tokens, and leave their states to a second launch

    def __str__(self) -> str:
        words = [f"attention for {self.rows} queries at a time, {self.warps} warps taking {self.tokens} tokens each"]
        words += [f"over a cluster of {self.cluster}"] if self.cluster != 1 else []
        words += [f"cut into {self.pieces} pieces"] if self.pieces else []
        return ", ".join(words)


@dataclass(frozen=True)
class Network:
    """A team of threads sorts the keys of a row in registers. All the numbers are powers of two."""

    lanes: int
    held: int  # keys in each thread
    team: int
    kept: int
    rows_per_block: int
    result_lanes: int

    def __str__(self) -> str:
        return f"a sorting network that keeps {self.kept} of {self.held * self.team} keys, {self.team} threads to a row"


@dataclass(frozen=True)
class InTurn:
    """A thread owns some of an accumulation's places, and merges the values for them one after another."""

    lanes: int
    is_atomic: bool = False  # integers merge in any order, so there is a thread for each value instead

    def __str__(self) -> str:
        return "an accumulation by integer atomics" if self.is_atomic else "an accumulation in turn"


Schedule = Map | Tiles | SharedTiles | Rows | Columns | Skinny | Tiling | FewQueries | Network | InTurn


@dataclass(frozen=True)
class Geometry:
    """What a launch needs to know."""

    blocks: Size
    x: Size
    y: Size = 1
    cluster: Size = 1
    blocks_per_sm: int = 1
    most_threads: int = LARGEST_TEAM  # in a block, where that is chosen at launch
