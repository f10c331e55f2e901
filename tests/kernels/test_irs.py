"""Kernels and loops that are built by hand: their scopes, and what their verifiers refuse."""

import dataclasses

import pytest
import torch
from harness import device_of, generating_for, on_targets

from meshfuse.graph.combiners import MAX, SUM
from meshfuse.graph.symbolic import Axis
from meshfuse.kernel.ir import Kernel, Store
from meshfuse.kernel.scalars import Buffer, LookedUp, Part, Position, Reduction, Space, load
from meshfuse.kernel.scopes import Kind
from meshfuse.kernel.verify import verify
from meshfuse.loops import verify as loop_verifier
from meshfuse.loops.ir import Place, Write
from meshfuse.targets import installed_target
from meshfuse.targets.cuda.code import CudaCode
from meshfuse.targets.cuda.machine import Gpu
from meshfuse.targets.launch import Launchers

ROW, COLUMN, FEATURE = Axis("i", 5), Axis("j", 37), Axis("e", 24)
X, Y, OUT = (Buffer(name, torch.float32) for name in ("x", "y", "out"))
ELEMENT = load(X, ROW * 37 + COLUMN)


def reduced(combiner, value, *over):
    return Part(Reduction(combiner, (value,), frozenset(over)), 0)


def kernel_of(value, *stored_along, reduces=(COLUMN,)):
    offset = ROW * 37 + COLUMN if len(stored_along) == 2 else stored_along[0]
    return Kernel((ROW, COLUMN), reduces, (Store(OUT, offset, value, frozenset(stored_along)),))


SCORE = reduced(SUM, load(X, ROW * 24 + FEATURE) * load(Y, COLUMN * 24 + FEATURE), FEATURE)
BEST_SCORE = kernel_of(reduced(MAX, SCORE, COLUMN), ROW)


@pytest.mark.parametrize(
    ("kernel", "kind", "innermost_first"),
    [
        (kernel_of(-ELEMENT, ROW, COLUMN, reduces=()), Kind.MAP, []),
        (kernel_of(reduced(SUM, ELEMENT - reduced(MAX, ELEMENT, COLUMN), COLUMN), ROW), Kind.ROWS, [COLUMN]),
        (
            kernel_of(reduced(SUM, ELEMENT - reduced(MAX, ELEMENT, COLUMN), ROW), COLUMN),
            Kind.ROWS_AND_COLUMNS,
            [COLUMN, ROW],
        ),
        (BEST_SCORE, Kind.NESTED, [FEATURE, COLUMN]),
    ],
)
def test_the_tree_of_scopes_gives_a_kernel_its_kind(kernel, kind, innermost_first):
    assert verify(kernel).kind is kind
    assert [scope.over for scope in kernel.scopes] == [{axis} for axis in innermost_first]


@on_targets
def test_a_reduction_feeds_another_over_other_axes(target):
    device = torch.device(device_of(target), 0 if target == "cuda" else None)
    x, y = (torch.randint(-4, 5, (rows, 24), device=device).float() for rows in (5, 37))
    tensors = {X: x, Y: y, OUT: torch.empty(5, device=device)}
    with generating_for(target):
        launch = Launchers("best_score", BEST_SCORE, installed_target(device))[()]
    launch(*(tensors[buffer].data_ptr() for buffer in BEST_SCORE.buffers))
    assert torch.equal(tensors[OUT], (x @ y.T).amax(-1))


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        (kernel_of(ELEMENT, ROW), "nothing binds"),
        (kernel_of(load(X, FEATURE), ROW, COLUMN), "nothing binds"),
        (kernel_of(ELEMENT > 0, ROW, COLUMN), "stores a torch.bool"),
        (kernel_of(ELEMENT + ELEMENT.to(torch.float64), ROW, COLUMN), "mixes dtypes"),
        (kernel_of(reduced(SUM, ELEMENT, ROW, COLUMN), ROW), "neither along its rows"),
        (kernel_of(ELEMENT, ROW, COLUMN, reduces=(FEATURE,)), "not its own"),
    ],
)
def test_the_kernel_verifier_names_what_is_wrong(kernel, problem):
    with pytest.raises(AssertionError, match=problem):
        verify(kernel)


def barrier_for_some_threads(code):
    with code.when(code.x < 3):
        code.barrier()


def value_after_its_loop(code):
    with code.loop(0, 4) as counter:
        code.barrier()
    code.emit(Write(Place(OUT, counter, None, False), code.constant(1.0, torch.float32)))


def integer_into_floats(code):
    code.emit(Write(Place(OUT, code.x, None, False), code.x))


def shared_buffer_with_no_place(code):
    code.read(Place(Buffer("tile", torch.float32, Space.SHARED), code.x, None, False), 1)


def registers_of_another_block(code):
    code.get_from_block(code.array(torch.float32, 1), code.constant(0), code.x)


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (barrier_for_some_threads, "only some of the threads"),
        (value_after_its_loop, "outside its block"),
        (integer_into_floats, "moves a torch.int32"),
        (shared_buffer_with_no_place, "before it has a place"),
        (registers_of_another_block, "in shared memory"),
    ],
)
def test_the_loop_verifier_names_what_is_wrong(build, problem):
    code = CudaCode(BEST_SCORE, torch.int32, frozenset(), Gpu(90, 4))
    build(code)
    with pytest.raises(AssertionError, match=problem):
        loop_verifier.verify(code, thread_numbers=(code.x, code.y))


def test_scalars_and_values_cannot_be_changed():
    code = CudaCode(BEST_SCORE, torch.int32, frozenset(), Gpu(90, 4))
    for frozen, name in [(ELEMENT, "offset"), (SCORE, "axes"), (code.x, "lanes"), (BEST_SCORE, "stores")]:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(frozen, name, None)


def test_an_index_that_is_looked_up_in_two_tables_keeps_the_range_of_each():
    number, table = Position(ROW), Buffer("table", torch.float32)
    short, long = (load(table, LookedUp(number, extent) % 8) for extent in (8, 64))
    assert short is not long and LookedUp(number, 8) != LookedUp(number, 64)
