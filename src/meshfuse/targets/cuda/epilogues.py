"""The loops of a large product's epilogue, for one tile.

The tensor cores leave a thread with pairs of columns. So a warp passes its results through shared memory, one *patch*
of 1,024 at a time, and each thread gets whole vectors back. From there on it is a map like any other.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch

from meshfuse.graph.symbolic import Axis, Size, ceil_div, is_multiple, substitute
from meshfuse.kernel.ir import extent_of, scalars_of, stride_along
from meshfuse.kernel.large_products import LargeProduct
from meshfuse.kernel.scalars import Load, Scalar, walk
from meshfuse.kernel.split import piece_axis
from meshfuse.loops.accumulate import Accumulator, State, publish, state_of
from meshfuse.loops.ir import Among, Array, AwaitSums, Prefetch, Value
from meshfuse.loops.points import Guard, Point, lane_axis, positions_at
from meshfuse.targets.cuda.code import CudaCode, stepped
from meshfuse.targets.cuda.machine import LINES, QUARTERS, WARP
from meshfuse.targets.cuda.schedules import Tiling

PATCH = 1024
WARPS = 8  # that multiply
BAND = 64  # rows of one multiplication, of which each warp has 16
VECTOR = 8  # elements
_WARP_ROWS = 16
_CACHE_LINE = 128  # bytes, which is also the width of shared memory
_MOST_BYTES_AHEAD = 4  # for each element, that wait in registers for the next patch


def patch_columns(tiling: Tiling) -> int:
    return PATCH * BAND // (tiling.warpgroup_rows * _WARP_ROWS)


def patch_bytes(product: LargeProduct) -> int:
    return PATCH * max(result.dtype.itemsize for result in product.results)


def vector_lanes(product: LargeProduct) -> int:
    """Where whole vectors would be misaligned, it is better for neighbouring threads to take neighbouring columns."""
    inner = product.columns[-1]
    if (product.kernel.reduced or len(product.columns) > 1) and not is_multiple(inner.extent, VECTOR):
        return 1
    accesses = (access for access in product.whole_tile_accesses if stride_along(access, inner) == 1)
    return VECTOR if all(is_multiple(substitute(each.offset, {inner: 0}), VECTOR) for each in accesses) else 1


def reduces_rows(product: LargeProduct) -> bool:
    """Whether its reductions run down the columns, as a bias's gradient does."""
    return product.rows[0] in product.kernel.reduced


def reduction_pieces(product: LargeProduct, tiling: Tiling) -> Size:
    """A tile leaves one state for each of its rows, or a warp one for each of its columns."""
    if reduces_rows(product):
        return ceil_div(extent_of(product.rows), tiling.warpgroup_rows) * (BAND // _WARP_ROWS)
    return ceil_div(extent_of(product.columns), tiling.columns)


def epilogue(code: CudaCode, product: LargeProduct, tiling: Tiling, patches_at: int) -> None:
    """`patches_at` is where in shared memory the warps' patches start."""
    _Epilogue(code, product, tiling, patches_at).run()


class _Epilogue:
    def __init__(self, code: CudaCode, product: LargeProduct, tiling: Tiling, patches_at: int) -> None:
        self.code, self.product, self.tiling, self.patches_at = code, product, tiling, patches_at
        self.kernel, self.lanes = product.kernel, vector_lanes(product)
        self.rows, self.columns = extent_of(product.rows), extent_of(product.columns)
        self.warp_rows, self.width = PATCH // patch_columns(tiling), patch_columns(tiling)  # of a patch
        self.across = min(self.width // self.lanes, WARP)  # threads along a row of it

        names = ("tile.matrix", "tile.piece", "tile.row + pipeline.own_rows()", "tile.column", "tile.end")
        matrix, piece, self.top, self.left, self.end = (code.native(name, (), code.index_dtype) for name in names)
        number = Axis("matrix", extent_of(product.batch))
        counters = {number: matrix, piece_axis(tiling.pieces): piece}
        self.origin = Point(code, positions_at(number, product.batch), counters)

    def run(self) -> None:
        self._find_thread("threadIdx.x")
        self._prefetch()
        self.code.emit(AwaitSums())
        self._find_thread("thread_from_here()")
        self._finish_patches({result: self._pairs_of(result) for result in self.product.results})

    def _find_thread(self, spelled: str) -> None:
        thread = self.code.native(spelled, (), self.code.index_dtype)
        self.warp, self.lane = thread >> 5, thread & (WARP - 1)

    def _at(self, row: Value, column: Value, lanes: int, columns: Size) -> Point:
        """The point at one of this warp's rows and one of the tile's vectors, which ends at `columns`."""
        code, product, tiling = self.code, self.product, self.tiling
        top = stepped(self.top, self.warp & 3, _WARP_ROWS)
        row = stepped(top + (row & (_WARP_ROWS - 1)), row >> 4, BAND)
        has_whole_rows = not product.ends and is_multiple(self.rows, tiling.rows * tiling.cluster)
        down = Axis("row", self.rows)
        point = self.origin.at(
            positions_at(down, product.rows), {down: row}, 1, None if has_whole_rows else row < self.end
        )

        across = Axis(f"columns_in_{lanes}", ceil_div(columns, lanes))
        position, counters = across * lanes + lane_axis(lanes), {across: (self.left >> lanes.bit_length() - 1) + column}
        inside = None
        if not is_multiple(self.columns, tiling.columns * tiling.cluster):
            tested = across * lanes if is_multiple(columns, lanes) else position
            inside = point.at({}, counters, lanes).index(tested) < code.size(columns)
        return point.at(positions_at(position, product.columns), counters, lanes, inside)

    def _prefetch(self) -> None:
        """Whole tiles of the epilogue's operands travel to L2 during the main loop."""
        code, per_row = self.code, WARP // self.warp_rows
        for load in self._early_loads(self.product.whole_tile_accesses):
            for first in range(0, self.tiling.columns, _CACHE_LINE // load.dtype.itemsize * per_row):
                column = stepped(
                    code.constant(first), self.lane >> 4, (per_row - 1) * _CACHE_LINE // load.dtype.itemsize
                )
                point = self._at(self.lane & (self.warp_rows - 1), column, 1, self.columns)
                place, _ = point.place(load, [point.inside(load.axes), column < self.tiling.columns])
                with code.when(place.mask):
                    code.emit(Prefetch(place))

    @staticmethod
    def _early_loads(scalars: Sequence[object]) -> list[Load]:
        """Those whose places wait for no other load."""
        loads = (scalar for scalar in scalars if isinstance(scalar, Load))
        return [load for load in loads if not any(child.children for child in load.children)]

    def _pairs_of(self, result: Scalar) -> dict[tuple[int, int], Value]:
        """This thread's part of a result, by each pair's row and column, not counting the thread's own place."""
        code, pairs = self.code, {}
        line, quarter = self.lane >> 2, self.lane & (QUARTERS - 1)
        for column, row in itertools.product(range(0, self.tiling.columns, LINES), range(0, self.warp_rows, LINES)):
            point = self._at(line + row, quarter + column // 2, 2, self.columns)
            for number, contraction in enumerate(self.product.contractions):
                band, first = row // _WARP_ROWS, (number * self.tiling.columns + column) // 2 + row // LINES % 2 * 2
                both = f"{{{{sums[{band}][{first}], sums[{band}][{first + 1}]}}}}"
                point.values[contraction] = code.native(both, (), torch.float32, 2)
            pairs[row, column] = point.value(result)
        return pairs

    def _places(self) -> Iterator[tuple[Value, Value]]:
        """The row and the vector of a patch that this thread takes, each time that it takes one."""
        row, vector = self.lane >> self.across.bit_length() - 1, self.lane & (self.across - 1)
        for down in range(0, self.warp_rows, WARP // self.across):
            for further in range(0, self.width // self.lanes, self.across):
                yield row + down, vector + further

    def _points(self, patch: Value) -> list[Point]:
        whole_vectors = self.columns // self.lanes * self.lanes
        per_patch = self.width // self.lanes
        return [self._at(row, stepped(at, patch, per_patch), self.lanes, whole_vectors) for row, at in self._places()]

    def _in_patch(self, dtype: torch.dtype, lanes: int, row: Value, column: Value) -> tuple[Array, Value]:
        """Each row has its vectors in another order, so that the threads of an access meet different banks."""
        start = stepped(self.code.constant(self.patches_at), self.warp, patch_bytes(self.product))
        rows_in_a_line = max(_CACHE_LINE // (self.width * dtype.itemsize), 1)
        swizzle = (row >> rows_in_a_line.bit_length() - 1) & (self.width // VECTOR - 1)
        element = stepped(column ^ swizzle * VECTOR, row, self.width)
        return self.code.array(dtype, lanes, PATCH // lanes, start), element >> lanes.bit_length() - 1

    def _finish_patches(self, results: dict[Scalar, dict[tuple[int, int], Value]]) -> None:
        code, count = self.code, self.tiling.columns // self.width
        ahead = _LoadsAhead(code, self._loads_ahead())
        ahead.issue(self._points(code.constant(0)))
        totals = self._totals_of_rows()
        with code.loop(0, count) as patch:
            points = self._points(patch)
            ahead.deliver(points)
            with code.when(patch + 1 < count):
                ahead.issue(self._points(patch + 1))
            ragged = self._ragged_end(patch)
            for result, pairs in results.items():
                self._put(result, pairs, patch)
                for point, (row, vector) in zip(points, self._places()):
                    point.values[result] = code.get(*self._in_patch(result.dtype, self.lanes, row, vector * self.lanes))
                for point, row, column in ragged:
                    point.values[result] = code.get(*self._in_patch(result.dtype, 1, row, column))
            self._store(points)
            for point, _, _ in ragged:
                with code.when(point.inside(frozenset(self.kernel.axes)), is_rare=True):
                    point.store(self.kernel.element_stores)
            if self.kernel.reduced:
                self._reduce(points, totals)
        self._finish_rows(totals)

    def _loads_ahead(self) -> list[Load]:
        """As many as fit beside the sums, from those that take the longest."""
        loads = [load for load in self._early_loads(self.product.epilogue) if self.product.columns[-1] in load.axes]
        after = set(self._after_results())
        loads = sorted((load for load in loads if load in after), key=self.product.fills_tiles, reverse=True)
        sizes = itertools.accumulate(max(load.dtype.itemsize, 4 // self.lanes) for load in loads)
        return [load for load, size in zip(loads, sizes) if size <= _MOST_BYTES_AHEAD]

    def _after_results(self) -> list[Scalar]:
        return walk(scalars_of(self.kernel.stores), self.product.results.__contains__)

    def _put(self, result: Scalar, pairs: dict[tuple[int, int], Value], patch: Value) -> None:
        """Registers have no addresses, so each patch has its own statements."""
        code, line, quarter = self.code, self.lane >> 2, self.lane & (QUARTERS - 1)
        code.barrier(Among.WARP)
        for first in range(0, self.tiling.columns, self.width):
            with code.when(patch.equals(first // self.width)):
                for row, column in itertools.product(range(0, self.warp_rows, LINES), range(0, self.width, LINES)):
                    array, index = self._in_patch(result.dtype, 2, line + row, quarter * 2 + column)
                    code.set(array, pairs[row, first + column], index)
        code.barrier(Among.WARP)

    def _ragged_end(self, patch: Value) -> list[tuple[Point, Value, Value]]:
        """The elements past a row's last whole vector, each with its place in the patch. A thread takes a row."""
        if is_multiple(self.columns, self.lanes):
            return []
        code, ragged = self.code, []
        first = code.size(self.columns // self.lanes * self.lanes) - stepped(self.left, patch, self.width)
        is_here = (first >= 0) & (first < self.width) & (self.lane < self.warp_rows)
        row = self.lane & (self.warp_rows - 1)
        for further in range(self.columns % self.lanes if isinstance(self.columns, int) else self.lanes - 1):
            column = (first & (self.width - 1)) + further
            point = self._at(row, stepped(column, patch, self.width), 1, self.columns)
            point.guards = [*point.guards, Guard(frozenset(self.kernel.axes), is_here)]
            ragged.append((point, row, column))
        return ragged

    def _store(self, points: Sequence[Point]) -> None:
        operands = [operand for reduction in self.kernel.reductions for operand in reduction.operands]
        for point in points:
            point.read_ahead([*operands, *scalars_of(self.kernel.element_stores)])
        for point in points:
            for operand in operands:  # before any store, which may be in place
                point.value(operand)
            point.store(self.kernel.element_stores)

    def _totals_of_rows(self) -> list[list[Accumulator]]:
        """If reductions run along the rows: for each row of this thread, the running state of each."""
        if not self.kernel.reduced or reduces_rows(self.product):
            return []
        rows = range(self.warp_rows * self.across // WARP)
        totals = [[Accumulator(self.code, reduction, 1) for reduction in self.kernel.reductions] for _ in rows]
        for total in itertools.chain(*totals):
            total.clear()
        return totals

    def _reduce(self, points: Sequence[Point], totals: list[list[Accumulator]]) -> None:
        per_row = self.width // self.lanes // self.across
        for number, of_row in enumerate(totals):
            for total in of_row:
                total.add(
                    state_of(total.reduction, points[number * per_row : (number + 1) * per_row], across_lanes=True)
                )
        for first in range(0 if totals else per_row):
            column = points[first::per_row]
            states = [state_of(reduction, column, across_lanes=False) for reduction in self.kernel.reductions]
            piece = stepped(self.warp & 3, self.top >> self.tiling.warpgroup_rows.bit_length() - 1, BAND // _WARP_ROWS)
            self._leave_states(column[0], states, piece, range(self.across.bit_length() - 1, 5))

    def _finish_rows(self, totals: list[list[Accumulator]]) -> None:
        points = self._points(self.code.constant(0)) if totals else []
        for point, of_row in zip(points[:: self.width // self.lanes // self.across], totals):
            piece = self.left / self.tiling.columns
            self._leave_states(point, [total.get() for total in of_row], piece, range(self.across.bit_length() - 1))

    def _leave_states(self, point: Point, states: Sequence[State], piece: Value, bits: range) -> None:
        """Merges the states of the threads whose numbers differ only in these bits, and stores them as one piece's."""
        code, pieces = self.code, reduction_pieces(self.product, self.tiling)
        point = Point(code, point.positions, {**point.counters, piece_axis(pieces): piece}, point.lanes, point.guards)
        for reduction, state in zip(self.kernel.reductions, states):
            for bit in bits:
                state = reduction.combiner.merge(state, tuple(self._exchanged(part, 1 << bit) for part in state))
            publish(point, reduction, state)
        is_first = (self.lane & sum(1 << bit for bit in bits)).equals(0)
        point.store(self.kernel.row_stores, is_first & (piece < code.size(pieces)))

    def _exchanged(self, value: Value, distance: int) -> Value:
        code = self.code
        lanes = [code.exchange(code.lanes_of(value, lane, 1), distance) for lane in range(value.lanes)]
        return lanes[0] if value.lanes == 1 else code.shuffle(lanes, tuple(range(value.lanes)))


class _LoadsAhead:
    """Loads that are made one patch early, and wait in registers."""

    def __init__(self, code: CudaCode, loads: Sequence[Load]) -> None:
        self.code, self.loads = code, loads
        self.arrays: dict[tuple[int, Load], Array] = {}

    def issue(self, points: Sequence[Point]) -> None:
        for (number, point), load in itertools.product(enumerate(points), self.loads):
            value = point.value(load)
            if (number, load) not in self.arrays:
                self.arrays[number, load] = self.code.array(value.dtype, value.lanes)
            self.code.set(self.arrays[number, load], value)

    def deliver(self, points: Sequence[Point]) -> None:
        for (number, load), array in self.arrays.items():
            points[number].values[load] = self.code.get(array)
