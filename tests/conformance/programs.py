"""A Hypothesis strategy for whole programs, which are Python source, so that a failing one reads as its own repro.

Inputs hold small whole numbers and most ops keep them whole, so that results are exact in any order of summation and
are compared bit for bit. An op that rounds comes only at the end, where nothing magnifies its error.
"""

from dataclasses import dataclass
from unittest import mock

import hypothesis
import torch
from conformance.guarded import Placement
from conformance.steps import STEPS, Draft, finish_with_rounding
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

_TINY = (2, 3, 4, 5, 6, 1, 0)
_SMALL = (2, 3, 4, 6, 7, 8, 12, 1)
_MEDIUM = (16, 17, 31, 33, 48, 64, 65, 128, 197)
_LARGE = (256, 300, 515, 1000, 1024, 2050)
_LONG = (4097, 8192, 20_000, 33_001, 70_000)
# The classes of a program's three extents. Between them they reach every schedule of both targets.
_PROFILES = (
    *((_TINY, _TINY, _TINY), (_SMALL, _SMALL, _SMALL), (_SMALL, _SMALL, _MEDIUM), (_TINY, _MEDIUM, _MEDIUM)),
    *((_TINY, _MEDIUM, _LARGE), (_TINY, _TINY, _LONG)),
)
_DTYPES = (
    *(torch.float32, torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)
_MOST_ELEMENTS = 300_000
_MOST_STEPS = 12
CALL_COUNTS = (1,) * 11 + (3,)  # symbolic sizes are slow to trace, so few programs get them


@dataclass(frozen=True)
class Argument:
    dims: tuple  # which of the program's extents each one has
    dtype: torch.dtype
    order: tuple  # of the dims in memory, innermost first
    steps: tuple  # 1 is dense, 2 skips every other element, and 0 broadcasts
    padding: int  # elements after each run of the innermost dim
    offset: int

    def make(self, extents, seed):
        shape = [extents[dim] for dim in self.dims]
        strides, span = [0] * len(shape), 1
        for dim in self.order:
            strides[dim] = span * self.steps[dim]
            span = max(strides[dim] * shape[dim], span) + (self.padding if dim == self.order[0] else 0)
        reach = sum(max(extent - 1, 0) * stride for extent, stride in zip(shape, strides))
        low, high = (0, 2) if self.dtype == torch.bool else (-4, 5)
        storage = torch.randint(low, high, (self.offset + reach + 1,), generator=torch.Generator().manual_seed(seed))
        return storage.to(self.dtype).as_strided(shape, strides, self.offset).detach()


@dataclass(frozen=True)
class Program:
    arguments: tuple
    calls: tuple  # the extents for each call; all but the first run with symbolic sizes
    lines: tuple
    exact_results: tuple
    rounded_results: tuple
    placement: Placement

    def source(self, returning=None):
        parameters = ", ".join(f"x{number}" for number in range(len(self.arguments)))
        returning = returning or f"[{', '.join(self.exact_results)}], [{', '.join(self.rounded_results)}]"
        return "\n    ".join([f"def program({parameters}):", *self.lines, f"return {returning}"])

    def function(self, returning=None, mesh=None):
        names = Draft.global_names(mesh)
        exec(self.source(returning), names)
        return names["program"]

    def inputs(self, extents):
        return [argument.make(extents, seed) for seed, argument in enumerate(self.arguments)]

    def __str__(self):
        described = [
            f"# x{number}: {x.dtype} {list(x.shape)}, strides {x.stride()}, offset {x.storage_offset()}"
            for number, x in enumerate(self.inputs(self.calls[0]))
        ]
        return "\n".join([f"# extents {self.calls}, buffers {self.placement.value}", *described, self.source()])


@st.composite
def _arguments(draw, dims, dtype):
    rank = len(dims)
    kept = dims if draw(st.integers(0, 2)) else draw(st.permutations(dims))[: draw(st.integers(0, rank))]
    rank, dtype = len(kept), dtype if draw(st.integers(0, 3)) else draw(st.sampled_from(_DTYPES))
    order = tuple(reversed(range(rank)))
    if draw(st.booleans()):
        return Argument(tuple(kept), dtype, order, (1,) * rank, padding=0, offset=0)
    steps = tuple(draw(st.sampled_from((1, 1, 1, 1, 2, 0))) for _ in kept)
    padding, offset = draw(st.sampled_from((0, 0, 1, 4))), draw(st.sampled_from((0, 1, 3, 8)))
    return Argument(tuple(kept), dtype, tuple(draw(st.permutations(order))), steps, padding, offset)


@st.composite
def _extents(draw, profile):
    extents = [draw(st.sampled_from(choices)) for choices in profile]
    while max(extents[0], 1) * max(extents[1], 1) * extents[2] > _MOST_ELEMENTS:
        extents[0 if extents[0] > 1 else 1] //= 2
    return tuple(extents)


@st.composite
def programs(draw, steps, call_counts):
    profile = draw(st.sampled_from(_PROFILES))
    calls = tuple(draw(_extents(profile)) for _ in range(draw(st.sampled_from(call_counts))))
    dims = draw(st.permutations(range(3)))[: draw(st.sampled_from((2, 3, 3)))]
    dtype = draw(st.sampled_from(_DTYPES))
    arguments = tuple(draw(_arguments(dims, dtype)) for _ in range(draw(st.integers(1, 3))))

    draft = Draft(draw, [argument.make(calls[0], seed) for seed, argument in enumerate(arguments)])
    for _ in range(draw(st.integers(4, _MOST_STEPS))):
        draw(st.sampled_from(steps))(draft)
    rounded = [finish_with_rounding(draft) for _ in range(draw(st.sampled_from((0, 0, 1, 2))))]
    exact = [value.result for value in draft.values if value.name not in draft.used or not draw(st.integers(0, 7))]
    placement = draw(st.sampled_from(Placement))
    return Program(arguments, calls, tuple(draft.lines), tuple(exact), tuple(filter(None, rounded)), placement)


def draw_programs(seed, count, steps=STEPS, call_counts=CALL_COUNTS):
    drawn = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        phases=[hypothesis.Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs(steps, call_counts))
    def keep(program):
        # Hypothesis often varies the example before, and nearly the same lines again would teach little.
        repeated = set(program.lines).intersection(drawn[-1].lines if drawn else ())
        hypothesis.assume(2 * len(repeated) < len(program.lines))
        drawn.append(program)

    # Hypothesis also draws from the constants in our source, which would make every edit change the programs.
    with mock.patch.object(providers, "_get_local_constants", providers.Constants):
        keep()
    return drawn
