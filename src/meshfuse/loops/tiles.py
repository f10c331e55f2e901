"""Maps whose tensors disagree about which axis is innermost.

A square tile, as wide as a vector, is read along the axis that suits each tensor and transposed in registers.
"""

from collections.abc import Callable, Sequence

from meshfuse.graph.symbolic import Axis, Size, hint
from meshfuse.kernel.ir import Access, Kernel, digits_of, extent_of, stride_along
from meshfuse.kernel.scalars import TRUE, Load, axes_of
from meshfuse.loops.ir import Transpose, Value
from meshfuse.loops.points import Point, lane_axis, positions_at

_SHORTEST_SIDE = 4


def innermost_axes(kernel: Kernel) -> tuple[Axis, ...]:
    """The last axes of a map that its large accesses walk as one, such as the groups and channels of a group norm."""
    run = kernel.axes[-1:]
    for axis in () if kernel.reduced else reversed(kernel.axes[:-1]):
        strides = [(stride_along(a, axis), stride_along(a, kernel.axes[-1])) for a in kernel.dominant_accesses]
        if any(inner is None or outer != inner * extent_of(run) for outer, inner in strides):
            break
        run = (axis, *run)
    return run


def crosswise_axes(kernel: Kernel, value_of: Callable[[Size], int] = hint) -> tuple[Axis, ...]:
    """The axes along which a large access is contiguous, if the innermost axes are not among them."""
    if len(kernel.axes) < 2 or value_of(extent_of(along := innermost_axes(kernel))) < _SHORTEST_SIDE:
        return ()
    for access in kernel.dominant_accesses:
        if access.mask is TRUE and stride_along(access, kernel.axes[-1]) not in (0, 1, -1, None):
            run: list[Axis] = []
            for axis in reversed(digits_of(access.offset)):
                if axis in along or stride_along(access, axis) != extent_of(run):
                    break
                run.insert(0, axis)
            if value_of(extent_of(run)) >= _SHORTEST_SIDE:
                return tuple(run)
    return ()


def untiled_axes(kernel: Kernel, across: Sequence[Axis]) -> list[Axis]:
    tiled = (*across, *innermost_axes(kernel))
    return [axis for axis in kernel.axes if axis not in tiled]


def crosswise_accesses(kernel: Kernel, across: tuple[Axis, ...]) -> list[Access]:
    def is_crosswise(access: Access) -> bool:
        is_contiguous = all(stride_along(access, axis) == extent_of(across[n + 1 :]) for n, axis in enumerate(across))
        return is_contiguous and access.mask is TRUE and kernel.axes[-1] in axes_of(access.offset)

    return list(filter(is_crosswise, kernel.accesses))


def emit_tile(
    kernel: Kernel,
    outer: Point,
    across: tuple[Axis, ...],
    lanes: int,
    tile: tuple[Value, Value],
    unrolled: bool,
    prefetch: Callable[[Sequence[Access], Point], None] = lambda _accesses, _line: None,
) -> None:
    """`tile` counts whole tiles, along `across` and along the innermost axes. Tiles may overhang the tensor."""
    code, along = outer.code, innermost_axes(kernel)
    line = Axis("line", lanes)

    def side(axes: tuple[Axis, ...], name: str, number: Value) -> Callable[[Point, Value | None], Point]:
        extent = extent_of(axes)
        counter = Axis(name, (extent + lanes - 1) // lanes)

        def enter(point: Point, at_line: Value | None) -> Point:
            """One line of the tile, or with None all of its lines as lanes."""
            within: Size = lane_axis(lanes) if at_line is None else line
            counters = {counter: number} if at_line is None else {counter: number, line: at_line}
            flat, width = counter * lanes + within, lanes if at_line is None else 1
            inside = None if extent % lanes == 0 else point.at({}, counters, width).index(flat) < point.index(extent)
            return point.at(positions_at(flat, axes), counters, width, inside)

        return enter

    enter_across, enter_along = side(across, "across", tile[0]), side(along, "along", tile[1])
    crosswise = crosswise_accesses(kernel, across)
    loads = {load: code.array(load.dtype, lanes, lanes) for load in crosswise if isinstance(load, Load)}
    results = {store: code.array(store.buffer.dtype, lanes, lanes) for store in kernel.stores}
    with code.loop(0, lanes, unrolled=unrolled) as number:
        point = enter_across(enter_along(outer, number), None)
        prefetch(crosswise, point)
        for load, array in loads.items():
            code.set(array, point.value(load), number)
    for array in loads.values():
        code.emit(Transpose(array))
    with code.loop(0, lanes, unrolled=unrolled) as number:
        point = enter_along(enter_across(outer, number), None)
        prefetch([access for access in kernel.dominant_accesses if access not in crosswise], point)
        point.values.update({load: code.get(array, number) for load, array in loads.items()})
        for store, array in results.items():
            code.set(array, point.value(store.value), number)
    # Stores come last, so that no load has to wait for one.
    for is_crosswise in (True, False):
        stores = [store for store in kernel.stores if (store in crosswise) == is_crosswise]
        for store in stores if is_crosswise else ():
            code.emit(Transpose(results[store]))
        with code.loop(0, lanes, unrolled=unrolled) as number:
            first, second = (enter_along, enter_across) if is_crosswise else (enter_across, enter_along)
            point = second(first(outer, number), None)
            point.values.update({store.value: code.get(results[store], number) for store in stores})
            point.store(stores)
