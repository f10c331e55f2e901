"""How a kernel's work is laid over CPU threads and vectors.

`planning` lists a kernel's schedules, and the module of each kind gives them meaning.
"""

from dataclasses import dataclass

from meshfuse.graph.symbolic import Axis, Size

CHUNK = 4096  # elements of the innermost axis in one task


@dataclass(frozen=True)
class Map:
    """Vectors run along the last `vector_axes` axes, taken as one."""

    vector_axes: int
    non_temporal: bool
    peels: bool = False

    def __str__(self) -> str:
        return "a map in vectors" + ", stored past the cache" * self.non_temporal + ", ends peeled" * self.peels


@dataclass(frozen=True)
class Tiles:
    across: tuple[Axis, ...]
    non_temporal: bool

    def __str__(self) -> str:
        return "a map in square tiles, transposed in registers"


@dataclass(frozen=True)
class Rows:
    """A thread owns a row, or one of its pieces, or some of the rows with its own sums of their columns."""

    room: int  # elements on the stack for each costly value that later passes need, or 0 to compute it again
    non_temporal: bool
    peels: bool = False
    pieces: Size | None = None
    carriers: Size | None = None

    def __str__(self) -> str:
        words = ["rows, one thread to a row"]
        words += ["costly values kept between passes"] if self.room else []
        words += ["stored past the cache"] if self.non_temporal else []
        words += ["ends peeled"] if self.peels else []
        words += [f"cut into {self.pieces} pieces"] if self.pieces else []
        words += [f"column sums carried in {self.carriers} parts"] if self.carriers else []
        return ", ".join(words)


@dataclass(frozen=True)
class Columns:
    """A thread owns a tile of neighbouring rows, and walks down them together."""

    pieces: Size | None = None
    width: int | None = None  # of a tile, if it is narrower than the cache allows
    non_temporal: bool = False

    def __str__(self) -> str:
        words = ["columns, one thread to a tile"]
        words += ["stored past the cache"] if self.non_temporal else []
        words += [f"cut into {self.pieces} pieces"] if self.pieces else []
        return ", ".join(words)


@dataclass(frozen=True)
class Skinny:
    """A task is some rows and a stretch of columns. It goes over one slab of the depth after another, tile by tile.

    A *place* is one column, or one vector of columns if the weights run along those.
    """

    rows: int  # of a tile, whose sums are in registers
    breadth: int  # places in a tile
    task_rows: int
    stretch: int  # places in a task
    slab: int | None  # positions along the depth, or None for all
    is_staged: bool  # a thread computes the activations once, into its stack

    def __str__(self) -> str:
        words = [f"a skinny product, {self.rows} x {self.breadth} sums in registers"]
        words += [f"{self.slab} deep at a time"] if self.slab else []
        words += ["activations on the stack"] if self.is_staged else []
        return ", ".join(words)


@dataclass(frozen=True)
class FewQueries:
    """A thread takes the queries that share some keys, and one vector of tokens at a time."""

    rows: int  # queries in a tile
    pieces: Size | None = None  # of the tokens, whose states a second launch merges

    def __str__(self) -> str:
        return f"attention for {self.rows} queries at a time" + (
            f", cut into {self.pieces} pieces" if self.pieces else ""
        )


@dataclass(frozen=True)
class Network:
    """A thread sorts the keys of a row on its stack. Both lengths are powers of two, and whole vectors."""

    capacity: int
    kept: int
    room: int  # as for `Rows`, while the keys are made

    def __str__(self) -> str:
        return f"a sorting network that keeps {self.kept} of {self.capacity} keys, one thread to a row"


@dataclass(frozen=True)
class InTurn:
    """A thread owns some of an accumulation's places, and merges the values for them one after another."""

    has_vectors: bool
    ranges: Size  # of the index; the thread of each looks at every value, and skips those of the others

    def __str__(self) -> str:
        return "an accumulation in turn" + f", over {self.ranges} ranges of the target" * (self.ranges != 1)


Schedule = Map | Tiles | Rows | Columns | Skinny | FewQueries | Network | InTurn
