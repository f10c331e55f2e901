"""Resharding on real ranks: the values, and the collective chosen. test_every_pair.py has the long lists of cases."""

import math

import pytest
import torch
from on_mesh import assert_holds, check, kinds, place
from ranks import on_ranks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import meshfuse as mf

R, S0, S1, SUM = Replicate(), Shard(0), Shard(1), Partial()

CHOSEN = {
    **{(R, consumer): [] for consumer in (R, S0, S1, SUM)},
    **{(S0, R): ["all_gather"], (S0, S0): [], (S0, S1): ["all_to_all"], (S0, SUM): []},
    **{(S1, R): ["all_gather"], (S1, S0): ["all_to_all"], (S1, S1): [], (S1, SUM): []},
    **{(SUM, R): ["all_reduce"], (SUM, S0): ["reduce_scatter"], (SUM, S1): ["reduce_scatter"], (SUM, SUM): []},
}


def numbers(world, *shape):
    """Whole numbers, so that sums are exact in any order."""
    return torch.arange(math.prod(shape), dtype=torch.float32, device=world.device).reshape(shape) * 24


def produced(tensor, mesh, placements):
    """Along a partial axis of n ranks, each holds a different term, and none holds the sum."""
    x = place(tensor, mesh, [R if each.is_partial() else each for each in placements])
    local = x.to_local()
    for placement, size, at in zip(placements, mesh.shape, mesh.get_coordinate() or ()):
        if placement.is_partial():
            local = local / size + (at if at else -size * (size - 1) // 2)
    return DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=tensor.stride())


def assert_placed(actual, tensor, mesh, placements):
    assert (actual.device_mesh, actual.placements) == (mesh, tuple(placements))
    assert_holds(actual, tensor, rtol=0, atol=0)
    if SUM not in placements and mesh.get_coordinate():
        assert torch.equal(actual.to_local(), place(tensor, mesh, placements).to_local())


def reshard_all(cases):
    """In one program, since tracing each alone would take most of the time."""
    operands = [produced(tensor, *producer) for tensor, producer, _ in cases]
    results = mf.jit(lambda xs: [mf.shard(x, *consumer) for x, (_, _, consumer) in zip(xs, cases)])(operands)
    for result, (tensor, _, consumer) in zip(results, cases):
        assert_placed(result, tensor, *consumer)


@on_ranks(most=2, backends=["gloo", "meshfuse"], devices=["cpu", "cuda"])
def test_values_on_one_axis(world):
    mesh = world.mesh()
    tensors = [numbers(world, 12, 24), numbers(world, 5, 7), numbers(world, 1, 2)]  # even, uneven, and empty pieces
    reshard_all([(x, (mesh, [a]), (mesh, [b])) for x in tensors for a, b in CHOSEN])


@on_ranks(least=3, most=3)
def test_the_collective_on_one_axis(world):
    mesh = world.mesh()
    for (producer, consumer), expected in CHOSEN.items():
        report = mf.explain(mf.shard, produced(numbers(world, 5, 7), mesh, [producer]), mesh, [consumer])
        assert kinds(report) == expected, (producer, consumer)
        assert all(each.team == (0, 1, 2) and each.root is None for each in report.collectives)


@on_ranks(least=4, most=4)
def test_the_collectives_when_two_axes_change(world):
    mesh, x = world.mesh(2, 2), numbers(world, 4, 8)
    column, row = ((0, 2), (1, 3))[world.rank % 2], ((0, 1), (2, 3))[world.rank // 2]
    expected = {
        ((S0, S1), (R, S1)): [("all_gather", column)],
        ((S0, S1), (S0, R)): [("all_gather", row)],
        ((S0, SUM), (R, S1)): [("reduce_scatter", row), ("all_gather", column)],
        ((SUM, R), (R, S0)): [("all_reduce", column)],
        ((SUM, SUM), (R, R)): [("all_reduce", (0, 1, 2, 3))],
        ((S0, R), (S0, S0)): [],
    }
    for (producer, consumer), collectives in expected.items():
        report = mf.explain(mf.shard, produced(x, mesh, producer), mesh, consumer)
        assert [(each.kind, each.team) for each in report.collectives] == collectives
    reshard_all([(x, (mesh, producer), (mesh, consumer)) for producer, consumer in expected])
    sliced_first = mf.explain(mf.shard, produced(x, mesh, (SUM, R)), mesh, (R, S0))
    assert sliced_first.collectives[0].nbytes == x.nbytes // 2


@on_ranks(most=2, backends=["gloo", "meshfuse"], devices=["cpu", "cuda"])
def test_each_reduction(world):
    mesh = world.mesh()
    x = torch.randint(-3, 4, (5, 6)).float().to(world.device)
    x[0, 0] = x[4, 1] = math.nan  # on the first rank, and on a later one

    def reduce(x):
        wholes = [x.sum(0), x.prod(0), x.amax(0), x.amin(0), (x > 2).any(0), x.nan_to_num().short().amax(0)]
        return wholes, [mf.shard(each, mesh, [S0]) for each in (x.sum(1), (x + 1).prod(0), (-x).amax(0), (-x).amin(0))]

    report, _ = check(reduce, (x, mesh, [S0]), rtol=0, atol=0)
    assert sorted(kinds(report)) == ["all_reduce"] * 6 + ["reduce_scatter"] * 3


@on_ranks(least=3, most=3)
@pytest.mark.parametrize("reduction", ["sum", "avg", "max", "min", "product"])
def test_a_partial_argument_of_each_kind(world, reduction):
    mesh, terms = world.mesh(), torch.randint(1, 5, (3, 4, 2)).float() * 3
    total = getattr(terms, {"avg": "mean", "max": "amax", "min": "amin", "product": "prod"}.get(reduction, reduction))(
        0
    )
    x = DTensor.from_local(terms[world.rank], mesh, [Partial(reduction)])
    alone = DeviceMesh("cpu", [1])

    def use(x):
        back = mf.shard(mf.shard(x, mesh, [S0]), mesh, [Partial(reduction)])
        return x + 1, back, mf.shard(x, mesh, [SUM]), mf.shard(x, alone, [R])

    for actual, expected in zip(mf.jit(use)(x), (total + 1, total, total, total)):
        assert_holds(actual, expected)


@on_ranks(least=3, most=3)
def test_pieces_follow_the_order_of_the_mesh(world):
    mesh, x = DeviceMesh("cpu", [2, 0, 1]), numbers(world, 5, 3)
    position = [2, 0, 1].index(world.rank)
    rows = DTensor.from_local(x.chunk(3)[position], mesh, [S0], shape=x.shape, stride=x.stride())
    gathered, columns, total = mf.jit(lambda x: [mf.shard(y, mesh, [p]) for y, p in ((x, R), (x, S1), (x.sum(0), S0))])(
        rows
    )
    assert torch.equal(gathered.to_local(), x)
    assert torch.equal(columns.to_local(), x.chunk(3, 1)[position])
    assert torch.equal(total.to_local(), x.sum(0).chunk(3)[position])


# Between meshes.

# Producer, consumer, and each collective as (kind, root, the ranks that send or receive in it).
BETWEEN = [
    (([0, 1], S0), ([0], R), [("gather", 0, {0, 1})]),
    (([0, 1], S0), ([1], R), [("gather", 1, {0, 1})]),
    (([0, 1], S0), ([2], R), [("gather", 2, {0, 1, 2})]),
    (([1, 2], S0), ([0, 2], R), [("gather", 0, {0, 1, 2}), ("gather", 2, {1, 2})]),
    (([1, 2], SUM), ([0, 2], R), [("reduce", 0, {0, 1, 2}), ("reduce", 2, {1, 2})]),
    (([0, 1], SUM), ([1], R), [("reduce", 1, {0, 1})]),
    (([0], R), ([0, 1, 2], R), [("broadcast", 0, {0, 1, 2})]),
    (([1, 2], R), ([0, 2], R), [("broadcast", 2, {0, 2})]),
    (([0], R), ([1, 2], S1), [("scatter", 0, {0, 1, 2})]),
    (([0, 2], R), ([1, 2], S0), [("scatter", 2, {1, 2})]),
    (([0], R), ([1], R), [("send_recv", 0, {0, 1})]),
    (([1, 2], S0), ([0, 2], S0), [("send_recv", 1, {0, 1})]),
    (([0, 1], S0), ([1, 2], S1), [("all_to_all", None, {0, 1, 2})]),
    (([0, 1, 2], R), ([1, 2], S0), []),
]


def meshes_of(world, *rank_lists):
    return {tuple(ranks): DeviceMesh(world.device.type, ranks) for ranks in sorted(set(map(tuple, rank_lists)))}


@on_ranks(least=3, most=3)
def test_the_collective_between_meshes(world):
    meshes = meshes_of(world, *(side[0] for case in BETWEEN for side in case[:2]))
    everyone = meshes[0, 1, 2]
    for (senders, producer), (receivers, consumer), expected in BETWEEN:
        x = produced(numbers(world, 5, 4), meshes[tuple(senders)], [producer])
        bystander = place(torch.zeros(1), everyone, [R])
        report = mf.explain(lambda x, _: mf.shard(x, meshes[tuple(receivers)], [consumer]), x, bystander)  # noqa: B023
        ours = [(kind, root) for kind, root, ranks in expected if world.rank in ranks]
        assert [(each.kind, each.root) for each in report.collectives] == ours, (senders, receivers)


@on_ranks(least=3, most=3, backends=["gloo", "meshfuse"])
def test_values_between_meshes(world):
    meshes = meshes_of(world, [0], [1], [2], [0, 1], [1, 2], [0, 2], [0, 1, 2])
    x = numbers(world, 5, 2)
    reshard_all([(x, (meshes[tuple(a)], [p]), (meshes[tuple(b)], [q])) for (a, p), (b, q), _ in BETWEEN])


@on_ranks(most=2, devices=["cpu", "cuda"])
def test_two_ranks_and_each_of_them_alone(world):
    meshes = meshes_of(world, [0], [1], [0, 1])
    sides = [(meshes[0,], [R]), (meshes[1,], [R]), *((meshes[0, 1], [p]) for p in (R, S0, S1, SUM))]
    reshard_all([(numbers(world, 5, 2), a, b) for a in sides for b in sides])


@on_ranks(least=4, most=4)
def test_values_between_meshes_of_two_axes(world):
    square, line, pair = world.mesh(2, 2), world.mesh(), DeviceMesh("cpu", [1, 3])
    in_square = [(square, placements) for placements in [(S0, SUM), (S1, S0)]]
    others = [(line, [R]), (line, [S0]), (pair, [S1]), (pair, [SUM])]
    x = numbers(world, 5, 3)
    with mf.disabled():
        reshard_all([(x, *pair) for a in in_square for b in others for pair in ((a, b), (b, a))])
