"""The analysis of in-place updates, against an enumeration of who reads and writes each element."""

import itertools

import pytest
import torch

from meshfuse.fusion.sweep import fuse
from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.ir import Input, Scatter, TensorType, Update, positions
from meshfuse.graph.layout import dense_strides
from meshfuse.passes.memory import plan_memory


def is_done_in_one_kernel(shape, walked, written, read):
    """For x[written] = -x[read], where both are functions of the positions in `walked`."""
    builder, type = Builder(), TensorType(shape, torch.float32, torch.device("cpu"))
    x = Tensor(builder, builder.add(Input(dense_strides(shape), 0), [], type))
    values = -x.view(walked, read(*positions(walked)))
    updated = builder.tensor(Scatter(written(*positions(walked))), [x, values], type).stored(distinct=True)
    return len(fuse(plan_memory(builder.finish([], [Update(x.node, updated.node)]))).steps) == 1


def has_a_race(walked, written, read):
    places = list(itertools.product(*map(range, walked)))
    writers = {written(*place): place for place in places}
    return any(writers.get(read(*place), place) != place for place in places)


def slices(extent, length):
    starts_and_steps = itertools.product(range(extent), (1, 2, 3, 0, -1))
    return [(start, step) for start, step in starts_and_steps if 0 <= start + (length - 1) * step < extent]


@pytest.mark.parametrize("length", [2, 3, 4])
def test_every_pair_of_slices_of_a_vector(length):
    for (to, to_step), (start, step) in itertools.product(slices(7, length), repeat=2):
        if to_step <= 0:
            continue
        written, read = (lambda i, a=a, b=b: (a + i * b,) for a, b in ((to, to_step), (start, step)))
        is_in_place = is_done_in_one_kernel((7,), (length,), written, read)
        assert not (is_in_place and has_a_race((length,), written, read)), (to, to_step, start, step)
        targets, sources = ([access(i) for i in range(length)] for access in (written, read))
        is_plainly_safe = targets == sources or max(targets) < min(sources) or max(sources) < min(targets)
        assert is_in_place or not is_plainly_safe, (to, to_step, start, step)


def test_every_pair_of_blocks_of_a_matrix():
    corners = list(itertools.product(range(3), repeat=2))
    blocks = [lambda i, j, top=top, left=left: (top + i, left + j) for top, left in corners]
    turned = [lambda i, j, block=block: block(j, i) for block in blocks]
    broadcast = [lambda i, j, block=block: block(0, j) for block in blocks]
    verdicts = set()
    for written, read in itertools.product(blocks, blocks + turned + broadcast):
        verdicts.add((is_done_in_one_kernel((4, 4), (2, 2), written, read), has_a_race((2, 2), written, read)))
    assert (True, True) not in verdicts
    assert {(True, False), (False, True)} <= verdicts
