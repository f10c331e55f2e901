"""Tensor, sequence, data and pipeline parallelism, from annotations alone."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from on_mesh import check, kinds, place
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import meshfuse as mf


def randn(world, *shape, grad=True):
    return (torch.randn(shape) / shape[-1] ** 0.5).to(world.device).requires_grad_(grad)


def mlp(x, up, down):
    return F.linear(F.gelu(F.linear(x, up)), down)


@on_ranks(most=3, backends=["gloo", "meshfuse"], devices=["cpu", "cuda"])
def test_column_then_row_parallel_is_one_all_reduce_each_way(world):
    mesh = world.mesh()
    x, up, down = randn(world, 2, 5, 8), randn(world, 22, 8), randn(world, 8, 22)
    report, y = check(mlp, x, (up, mesh, [Shard(0)]), (down, mesh, [Shard(1)]))
    assert y.placements == (Replicate(),)
    assert kinds(report) == kinds(report.backward) == ["all_reduce"]
    assert report.kernels and not report.fallbacks


class Block(nn.Module):
    """A Llama block with grouped keys, whose head counts are written out as in single-device code."""

    def __init__(self, heads=8, groups=4, head_size=4):
        super().__init__()
        self.heads, self.groups, self.head_size = heads, groups, head_size
        width = heads * head_size
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.o = nn.Linear(width, width, bias=False), nn.Linear(width, width)
        self.k, self.v = (nn.Linear(width, groups * head_size, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * width, width, bias=False)
        self.place_input = self.place_residual = lambda x: x

    def forward(self, x):
        batch, length, _ = x.shape
        h = self.place_input(self.attention_norm(x))
        q = self.q(h).view(batch, length, self.heads, self.head_size).transpose(1, 2)
        k, v = (f(h).view(batch, length, self.groups, self.head_size).transpose(1, 2) for f in (self.k, self.v))
        k, v = (each.repeat_interleave(self.heads // self.groups, 1) for each in (k, v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape)
        x = x + self.o(attended)
        h = self.place_input(self.mlp_norm(x))
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def tensor_parallel(*outer):
    by_rows = {name: [*outer, Shard(0)] for name in ("[qkv].weight", "gate.weight", "up.weight")}
    return by_rows | {name: [*outer, Shard(1)] for name in ("o.weight", "down.weight")}


def check_module(module, mesh, plan, x, **tolerances):
    """As `check`, with the parameters among the arguments."""
    distributed = dict(mf.distribute(copy.deepcopy(module), mesh, plan).named_parameters())
    parameters = [(value, mesh, distributed[name].placements) for name, value in module.named_parameters()]

    def call(x, *values):
        return torch.func.functional_call(module, dict(zip(distributed, values)), x)

    return check(call, x, *parameters, **(tolerances or {"rtol": 1e-4, "atol": 1e-4}))


@on_ranks(devices=["cpu", "cuda"])
def test_a_tensor_parallel_block_is_two_all_reduces_each_way(world):
    block = Block(heads=2 * world.size, groups=world.size, head_size=8).to(world.device)
    x = randn(world, 2, 40, 16 * world.size)
    report, _ = check_module(block, world.mesh(), tensor_parallel(), x)
    assert kinds(report) == kinds(report.backward) == ["all_reduce"] * 2
    assert not report.fallbacks and not report.backward.fallbacks


@on_ranks(most=2)
def test_sums_of_16_bit_terms_are_reduced_once_and_in_16_bits(world):
    block, x = Block().bfloat16(), randn(world, 2, 6, 32).detach().bfloat16().requires_grad_()
    report, _ = check_module(block, world.mesh(), tensor_parallel(), x, rtol=0.05, atol=0.3)
    for half in (report, report.backward):
        assert [(each.kind, each.nbytes) for each in half.collectives] == [("all_reduce", x.nbytes)] * 2


@on_ranks(least=3, most=3)
def test_heads_that_do_not_divide_are_gathered(world):
    report, _ = check_module(Block(), world.mesh(), tensor_parallel(), randn(world, 2, 5, 32))
    assert "all_gather" in kinds(report)


@on_ranks(most=2, devices=["cpu", "cuda"])
def test_sequence_parallel_gathers_and_scatters(world):
    mesh, block = world.mesh(), Block().to(world.device)
    block.place_input = lambda x: mf.shard(x, mesh, [Replicate()])
    report, y = check_module(block, mesh, tensor_parallel(), (randn(world, 3, 7, 32), mesh, [Shard(1)]))
    assert y.placements == (Shard(1),)
    assert kinds(report) == ["all_gather", "reduce_scatter"] * 2
    # The small all-reduce is for the two norms' weights and the bias.
    large = [each.kind for each in report.backward.collectives if each.nbytes > 3 * 32 * 4]
    assert large == ["all_gather", "reduce_scatter"] * 2


@on_ranks(most=2)
def test_sequence_parallel_needs_no_annotation_when_activations_are_the_smaller(world):
    mesh = world.mesh()
    report, y = check_module(Block(), mesh, tensor_parallel(), (randn(world, 2, 4, 32), mesh, [Shard(1)]))
    assert y.placements == (Shard(1),)
    assert kinds(report) == ["all_gather", "reduce_scatter"] * 2


@on_ranks(most=2, devices=["cpu", "cuda"])
def test_data_parallel_reduces_each_gradient_once(world):
    mesh, block = world.mesh(), Block().to(world.device)
    report, y = check_module(block, mesh, {}, (randn(world, 5, 4, 32), mesh, [Shard(0)]))
    assert y.placements == (Shard(0),)
    assert kinds(report) == []
    assert kinds(report.backward) == ["all_reduce"]
    assert report.backward.collectives[0].nbytes == sum(parameter.nbytes for parameter in block.parameters())


def saved_shapes(function, *arguments):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x) or x, lambda x: x):
        mf.jit(function)(*arguments)
    return [tuple(x.shape) for x in shapes if not isinstance(x, DTensor)]


@on_ranks(most=3, devices=["cpu", "cuda"])
@pytest.mark.parametrize("asks", [False, True], ids=["inferred", "annotated"])
def test_sharded_weights_are_gathered_in_both_passes_and_saved_sharded(world, asks):
    mesh = world.mesh()

    def gathered_mlp(x, *weights):
        return mlp(x, *(mf.shard(weight, mesh, [Replicate()]) if asks else weight for weight in weights))

    tensors = [randn(world, 12 if asks else 120, 6), randn(world, 18, 6), randn(world, 6, 18)]
    report, y = check(gathered_mlp, *((tensor, mesh, [Shard(0)]) for tensor in tensors))
    assert y.placements == (Shard(0),)
    assert kinds(report) == ["all_gather"] * 2
    assert sorted(kinds(report.backward)) == ["all_gather"] * 2 + ["reduce_scatter"] * (2 if asks else 1)
    saved = saved_shapes(gathered_mlp, *(place(tensor, mesh, [Shard(0)]) for tensor in tensors))
    assert {(18 // world.size, 6), (6 // world.size, 18)} <= set(saved)
    if len(tensors[0]) // world.size not in (6, 18):
        assert {(18, 6), (6, 18)}.isdisjoint(saved)


@on_ranks(least=4, most=4)
def test_data_and_tensor_parallel_on_two_axes(world):
    mesh, block = world.mesh(2, 2), Block()
    x = randn(world, 4, 5, 32)
    report, y = check_module(block, mesh, tensor_parallel(Replicate()), (x, mesh, [Shard(0), Replicate()]))
    row = (0, 1) if world.rank < 2 else (2, 3)
    assert y.placements == (Shard(0), Replicate())
    assert [(each.kind, each.team) for each in report.collectives] == [("all_reduce", row)] * 2
    assert sum(each.team == row for each in report.backward.collectives) == 2


@on_ranks(least=4, most=4)
def test_slices_of_one_mesh_work_together(world):
    mesh = world.mesh(2, 2, names=("dp", "tp"))
    x, up, down = randn(world, 4, 8), randn(world, 12, 8), randn(world, 8, 12)
    _, y = check(mlp, (x, mesh["dp"], [Shard(0)]), (up, mesh["tp"], [Shard(0)]), (down, mesh["tp"], [Shard(1)]))
    assert (y.device_mesh, y.placements) == (mesh, (Shard(0), Replicate()))
    # Alone, each slice is a world of its own, with its own data.
    x = x * (world.rank // 2 + 1)
    _, y = check(mlp, x, (up, mesh["tp"], [Shard(0)]), (down, mesh["tp"], [Shard(1)]))
    assert y.device_mesh == mesh["tp"]


@on_ranks(most=3, devices=["cpu", "cuda"])
def test_a_sharded_vocabulary_is_never_gathered(world):
    mesh, vocabulary = world.mesh(), 101

    def loss(ids, targets, table, head):
        logits = F.linear(F.embedding(ids, table, padding_idx=3).tanh(), head)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=7)

    ids, targets = torch.randint(vocabulary, (2, 2, 9)).to(world.device)
    ids[0, :3], targets[1, :3] = torch.tensor([0, 3, 100]), torch.tensor([0, 7, 100])
    table, head = ((randn(world, vocabulary, 8), mesh, [Shard(0)]) for _ in range(2))
    report, _ = check(loss, ids, targets, table, head)
    collectives = report.collectives + report.backward.collectives
    assert {each.kind for each in collectives} == {"all_reduce"}
    assert max(each.nbytes for each in collectives) == ids.numel() * 8 * 4
    assert len(report.backward.collectives) == 1


@on_ranks(most=2, devices=["cpu", "cuda"])
def test_picking_a_token_does_not_gather_the_logits(world):
    logits = torch.randint(4, (6, 9)).float().to(world.device)  # with ties, where the first counts
    logits[0, 7] = logits[1, 2] = logits[1, 8] = torch.nan
    report, _ = check(lambda x: (x.argmax(1), *x.min(1)), (logits, world.mesh(), [Shard(1)]))
    assert set(kinds(report)) == {"all_reduce"}


@on_ranks(most=2)
def test_a_bad_index_into_a_sharded_table_raises_on_every_rank(world):
    table = place(randn(world, 9, 4, grad=False), world.mesh(), [Shard(0)])
    for bad in (9, -1):
        with pytest.raises(IndexError):
            mf.jit(F.embedding)(torch.tensor([0, bad]), table)


@on_ranks(devices=["cpu", "cuda"])
def test_dropout_gives_each_element_the_same_bits_on_any_mesh(world):
    x = randn(world, 5, 6, 7)
    drop = mf.jit(lambda x: F.dropout(x, 0.5))
    torch.manual_seed(5)
    expected = drop(x)
    assert 0.3 < (expected == 0).float().mean() < 0.7

    locations = [(world.mesh(), [placement]) for placement in (Replicate(), Shard(0), Shard(2))]
    locations += [(world.mesh(2, 2), [Shard(2), Shard(1)])] if world.size == 4 else []
    for mesh, placements in locations:
        placed = place(x, mesh, placements)
        torch.manual_seed(5 + world.rank)  # the first rank's seed counts
        y = drop(placed)
        assert y.placements == tuple(placements)
        assert torch.equal(y.full_tensor(), expected)
        y.sum().backward()
        assert torch.equal(placed.grad.full_tensor() != 0, expected != 0)


@on_ranks(most=2)
def test_separate_partial_sums_share_one_all_reduce(world):
    mesh = world.mesh()
    a, b = ((randn(world, 4, 6), mesh, [Shard(1)]) for _ in range(2))
    report, _ = check(lambda x, a, b: (x + a @ a.T - 0.5 * (b @ b.T).T).relu(), randn(world, 4, 4), a, b)
    assert kinds(report) == ["all_reduce"]


@on_ranks(most=2)
def test_a_placement_at_the_end_spreads_backwards(world):
    mesh = world.mesh()
    x, up, down = randn(world, 12, 8, grad=False), randn(world, 16, 8), randn(world, 8, 16)
    with torch.no_grad():
        report, _ = check(lambda *xs: mf.shard(mlp(*xs), mesh, [Shard(0)]), x, up, down)
    assert kinds(report) == []
    assert "(6, 16)" in report.host_program and "(12, 16)" not in report.host_program

    operands = x, (up, mesh, [Shard(0)]), (down, mesh, [Shard(1)])
    report, _ = check(lambda *xs: mf.shard(mlp(*xs).tanh() + 1, mesh, [Shard(0)]), *operands)
    assert kinds(report) == ["reduce_scatter"]


@on_ranks(devices=["cpu", "cuda"])
@pytest.mark.parametrize("asks", [False, True], ids=["inferred", "annotated"])
def test_pipeline_stages_compute_only_their_own_part(world, asks):
    middle = world.size // 2
    first, second = (DeviceMesh(world.device.type, list(ranks)) for ranks in (range(middle), range(middle, world.size)))

    def stages(x, up, down, last):
        hidden = mlp(x, up, down)
        return F.linear(mf.shard(hidden, second, [Replicate()]) if asks else hidden, last).tanh()

    weights = (randn(world, 12, 8), first, [Shard(0)]), (randn(world, 8, 12), first, [Shard(1)])
    report, y = check(stages, randn(world, 5, 8), *weights, (randn(world, 3, 8), second, [Replicate()]))
    assert y.device_mesh == second
    assert len(report.library_calls) == (2 if world.rank < middle else 1)
    assert len(report.backward.library_calls) == (4 if world.rank < middle else 2)
    if world.size == 2:
        assert kinds(report) == ["send_recv"]
        assert kinds(report.backward) == ["send_recv", "broadcast"]  # both ranks get the plain argument's gradient


@on_ranks(most=2)
def test_an_op_with_no_rule_gathers_and_the_report_says_so(world):
    x = randn(world, 4, 4, grad=False) + 2 * torch.eye(4)
    report, _ = check(lambda x: (torch.linalg.inv(x), (x * 2).cumsum(0), x.cumsum(1)), (x, world.mesh(), [Shard(0)]))
    assert kinds(report) == ["all_gather"] * 2
    assert re.search(r"linalg_inv\S* has no sharding rule", str(report))
    assert re.search(r"cumsum\S* has no sharding rule for dim 0", str(report))
    # Its backward checks for errors, as the inverse's forward does, and it is complex inside.
    check(lambda x: torch.linalg.eigvals(x).abs().sum(), (x.double().requires_grad_(), world.mesh(), [Shard(0)]))
