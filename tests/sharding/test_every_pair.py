"""Every pair of a producer's and a consumer's placements, with the ranks as threads."""

import collections
import functools
import itertools
import math
import queue
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sharding.one_process import perform, piece_of, sharding_for

from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.combiners import SUM
from meshfuse.graph.interpret import interpret
from meshfuse.graph.ir import Input, Output, TensorType
from meshfuse.graph.layout import dense_strides
from meshfuse.graph.verify import verify
from meshfuse.sharding.transfer import move

PLACEMENTS = [None, 0, 1, SUM]


def sides(*meshes):
    """Each way to place a matrix on each of the meshes."""
    return [
        (shape, ranks, placements)
        for shape, ranks in meshes
        for placements in itertools.product(PLACEMENTS if len(ranks) > 1 else [None], repeat=len(shape))
    ]


def line(*ranks):
    return (len(ranks),), ranks


def moved(rank, mail, x, producer, consumer):
    have, want = (sharding_for(rank, *side, x.shape) for side in (producer, consumer))
    builder, piece, ours = Builder(), piece_of(x, have, rank), None
    if piece is not None:
        type = TensorType(tuple(piece.shape), x.dtype, x.device)
        ours = Tensor(builder, builder.add(Input(dense_strides(type.shape), 0), [], type))
    result = move(builder, ours, TensorType(tuple(x.shape), x.dtype, x.device), have, want, rank)
    graph = verify(builder.finish([Output(result and result.node)]))
    return interpret(graph, [piece] if ours else [], functools.partial(perform, mail))[0]


def check_pairs(rank_count, shape, pairs):
    x = torch.arange(1.0, math.prod(shape) + 1).reshape(shape)
    with ThreadPoolExecutor(rank_count) as pool:
        for producer, consumer in pairs:
            mail = {pair: queue.SimpleQueue() for pair in itertools.product(range(rank_count), repeat=2)}
            run = functools.partial(moved, mail=mail, x=x, producer=producer, consumer=consumer)
            pieces = list(pool.map(run, range(rank_count)))
            assert all(box.empty() for box in mail.values())
            assert_holds(x, pieces, consumer)


def assert_holds(x, pieces, side):
    """The ranks along an axis of terms may hold any that add up."""
    shape, ranks, placements = side
    reduced = sharding_for(0, shape, ranks, [None if each is SUM else each for each in placements], x.shape)
    terms = collections.defaultdict(list)
    for rank in ranks:
        place = tuple(at for at, each in zip(reduced.mesh.coordinates(rank), placements) if each is not SUM)
        terms[place].append(rank)
    for group in terms.values():
        assert torch.equal(sum(pieces[rank] for rank in group), piece_of(x, reduced, group[0])), side
    assert all(piece is None for rank, piece in enumerate(pieces) if rank not in ranks)


SQUARE = sides(((2, 2), (0, 1, 2, 3)))


@pytest.mark.parametrize("ranks", [3, 4])
@pytest.mark.parametrize("shape", [(12, 24), (5, 7), (1, 2)], ids=["even", "uneven", "empty"])
def test_values_on_one_axis(ranks, shape):
    check_pairs(ranks, shape, itertools.product(sides(line(*range(ranks))), repeat=2))


def test_values_when_two_axes_change():
    check_pairs(4, (5, 8), itertools.product(SQUARE, repeat=2))  # the rows do not divide, and the columns do


def test_values_between_meshes():
    every = sides(line(0), line(1), line(2), line(0, 1), line(1, 2), line(0, 2), line(0, 1, 2))
    check_pairs(3, (5, 2), [(a, b) for a in every for b in every if a[1] != b[1]])


def test_values_between_meshes_of_two_axes():
    others = sides(line(0, 1, 2, 3), line(1, 3))
    check_pairs(4, (5, 3), [*itertools.product(SQUARE, others), *itertools.product(others, SQUARE)])
