"""Functional collectives under torch.compile become host statements, are merged, and are waited for late."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from collectives.helpers import assert_same, inputs, mine, reduced
from ranks import on_ranks
from streams.helpers import outline
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import meshfuse
from meshfuse.collectives.channel import GroupChannel
from meshfuse.graph.ops.collective import Collective, Team

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning")

on_both_backends = on_ranks(2, 2, backends=["gloo", "meshfuse"], devices=["cpu", "cuda"])


def compiled(function):
    return torch.compile(function, backend=meshfuse.backend, fullgraph=True)


def kinds(program):
    return [collective.kind for collective in program.report().collectives]


@on_ranks(2, 3, backends=["gloo", "meshfuse"], devices=["cpu", "cuda"])
def test_every_kind_is_ours(world, programs):
    group, rank = dist.group.WORLD, world.rank

    def function(x, uneven):
        return (
            functional.all_reduce(x.T, "max", group) + 0,
            functional.all_gather_tensor(x, 0, group),
            functional.reduce_scatter_tensor(x, "sum", 0, group),
            functional.broadcast(x, 1, group),
            functional.all_to_all_single(uneven, [rank + 1] * world.size, list(range(1, world.size + 1)), group),
        )

    tensors = [x % 100 for x in inputs(world, world.size, 3, dtype=torch.int32)]
    uneven = inputs(world, sum(range(world.size + 1)), 2)
    expected = (
        reduced(tensors, "max").T,
        torch.cat(tensors),
        reduced(tensors)[rank : rank + 1],
        tensors[1],
        torch.cat([each.split(list(range(1, world.size + 1)))[rank] for each in uneven]),
    )
    x = mine(world, tensors)
    for actual, wanted in zip(compiled(function)(x, mine(world, uneven)), expected, strict=True):
        assert_same(actual, wanted)
    assert_same(x, tensors[rank])
    assert kinds(programs[0]) == ["all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all"]
    assert programs[0].report().fallbacks == []


@on_both_backends
def test_a_wait_sinks_to_the_first_use(world, programs):
    def function(x, w):
        total = functional.wait_tensor(functional.all_reduce(x * 2, "sum", dist.group.WORLD))
        return (x @ w) @ total.T

    tensors, w = inputs(world, 300, 256, dtype=torch.float64), torch.eye(256, dtype=torch.float64)
    actual = compiled(function)(mine(world, tensors), w.to(world.device))
    torch.testing.assert_close(actual.cpu(), tensors[world.rank] @ (2 * reduced(tensors)).T)
    assert outline(programs[0]) == ["kernel", "start all_reduce", "mm", "wait", "mm"]


@on_ranks(2, 2)
def test_a_collective_starts_ahead_of_a_matmul_that_it_does_not_need(world, programs):
    def function(x, w):
        return (x @ w) @ functional.all_gather_tensor(w, 0, dist.group.WORLD).T

    tensors = inputs(world, 4, 4)
    x = mine(world, tensors)
    torch.testing.assert_close(compiled(function)(x, x.clone()), x @ x @ torch.cat(tensors).T)
    assert outline(programs[0])[:3] == ["start all_gather", "mm", "wait"]


@on_both_backends
def test_an_operand_is_not_overwritten_while_it_is_in_flight(world, programs):
    def function(x):
        gathered = functional.all_gather_tensor(x, 0, dist.group.WORLD)
        x.zero_()
        return gathered

    tensors = inputs(world, 1 << 17)
    x = mine(world, tensors)
    assert_same(compiled(function)(x), torch.cat(tensors))
    assert not x.any()


@on_ranks(2, 2)
def test_a_sum_of_all_reduces_is_one_unless_a_term_is_needed(world, programs):
    def total(x):
        return functional.all_reduce(x, "sum", dist.group.WORLD)

    def merged(a, b, c):
        return total(a) - b + total(b).T - total(c)

    def kept(a, b, c):
        first = total(a)
        return first + total(b) + c, first

    terms = [inputs(world, 3, 3, seed=seed) for seed in range(3)]
    a, b, c = map(reduced, terms)
    ours = [mine(world, term) for term in terms]
    torch.testing.assert_close(compiled(merged)(*ours), a - ours[1] + b.T - c)
    torch.testing.assert_close(compiled(kept)(*ours), (a + b + ours[2], a))
    assert [kinds(program) for program in programs] == [["all_reduce"], ["all_reduce"] * 2]


@on_ranks(2, 2)
def test_a_merged_sum_of_bfloat16_products_travels_as_bfloat16(world, programs):
    def function(a, b, rest):
        identity = torch.eye(50, dtype=a.dtype, device=a.device)
        first, second = (functional.all_reduce(identity @ x, "sum", dist.group.WORLD) for x in (a, b))
        return rest + first + second

    a, b, rest = ([x.round() for x in inputs(world, 50, dtype=torch.bfloat16, seed=seed)] for seed in range(3))
    actual = compiled(function)(mine(world, a), mine(world, b), mine(world, rest))
    assert_same(actual, reduced(a) + reduced(b) + rest[world.rank])
    assert [collective.nbytes for collective in programs[0].report().collectives] == [100]


@on_ranks(2, 2, backends=["meshfuse"])
def test_a_collective_on_the_background_thread_records_no_gradient(world):
    channel = GroupChannel(Collective("broadcast", Team.of(dist.group.WORLD), root=1))
    weight, result = torch.full([1 << 17], float(world.rank), requires_grad=True), torch.empty(1 << 17)
    with torch.no_grad():
        channel.start(result, weight).get_future().wait()  # unlike the work's own wait, this lends no hand
    assert result.all() and not result.requires_grad


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(8, 8, bias=False) for _ in range(4))

    def forward(self, x):
        return x + self.out(self.q(x) * self.k(x).sigmoid() + self.v(x))


@on_both_backends
def test_dtensors_three_gradient_all_reduces_become_one(world, programs):
    reference = Projections().double().to(world.device)
    plan = {name: ColwiseParallel() for name in "qkv"} | {"out": RowwiseParallel()}
    model = parallelize_module(copy.deepcopy(reference), world.mesh(), plan)
    x = inputs(world, 2, 5, 8, dtype=torch.float64)[0].to(world.device).requires_grad_()

    gradients = [torch.autograd.grad(each(x).square().sum(), x) for each in (compiled(model), reference)]
    torch.testing.assert_close(*gradients)
    assert [kinds(program) for program in programs] == [["all_reduce"], ["all_reduce"]]


@on_ranks(2, 2)
def test_a_program_with_collectives_is_not_kept_for_another_job(world, programs):
    def function(x):
        return functional.all_reduce(x, "sum", dist.group.WORLD) + 1

    for _ in range(2):
        torch.compiler.reset()
        assert compiled(function)(torch.ones(2)).tolist() == [3, 3]
    assert [program.graph is not None for program in programs] == [True, True]  # a loaded program has none


@on_ranks(2, 2, backends=["meshfuse"])
def test_calls_that_break_the_graph_reach_our_group(world):
    @torch.compile(backend=meshfuse.backend)
    def function(x):
        y = x + 1
        work = dist.all_reduce(y, async_op=True)
        dist.barrier()
        work.wait()
        return y * 2

    assert function(torch.ones(2)).tolist() == [8, 8]


@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, fully_shard], ids=["ddp", "fsdp"])
@on_ranks(2, 2, backends=["meshfuse"], devices=["cpu", "cuda"])
def test_data_parallel_wrappers_compile_on_our_group(world, programs, wrap):
    reference = Projections().double()
    options = {"mesh": world.mesh()} if wrap is fully_shard else {}
    model = wrap(copy.deepcopy(reference).to(world.device), **options)
    step, batches = torch.compile(model, backend=meshfuse.backend), inputs(world, 4, 8, dtype=torch.float64)
    for _ in range(3):  # DDP talks to the group again in the second step, to rebuild its buckets
        step(mine(world, batches)).square().mean().backward()
        reference(torch.cat(batches)).square().mean().backward()
    for parameter, expected in zip(model.parameters(), reference.parameters(), strict=True):
        gradient = parameter.grad.full_tensor() if wrap is fully_shard else parameter.grad
        torch.testing.assert_close(gradient.cpu(), expected.grad)
    assert programs


@on_both_backends
def test_a_coalesced_result_is_not_copied_to_other_strides_before_it_is_complete(world, programs):
    def function(x):
        return [y + 0 for y in functional.all_reduce_coalesced([(x * 2).t(), x + 1], "sum", dist.group.WORLD)]

    tensors, run = [x % 100 for x in inputs(world, 200, 300, dtype=torch.int32)], compiled(function)
    for _ in range(5):
        doubled, raised = run(mine(world, tensors))
        assert_same(doubled, reduced(tensors).t() * 2)
        assert_same(raised, reduced(tensors) + world.size)
    assert "restrided(wait_tensor" in programs[0].source
