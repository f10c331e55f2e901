"""`plan` in one process: what it finds, and what it refuses."""

import itertools
import math
import re

import manual
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard

import meshfuse as mf
from meshfuse.frontend.planning import api, problem
from meshfuse.frontend.planning.stacks import find_stacks
from meshfuse.search import solve
from meshfuse.search.estimate import Estimator
from meshfuse.search.forecast import forecast
from meshfuse.search.problem import FULLY_SHARDED


def mlp(width, hidden):
    with torch.device("meta"):
        return nn.Sequential(nn.Linear(width, hidden, bias=False), nn.GELU(), nn.Linear(hidden, width, bias=False))


def rows(count, width):
    return torch.empty(count, width, device="meta")


class Calls(nn.Module):
    def __init__(self, layers, function):
        super().__init__()
        self.layers, self.function = layers, function

    def forward(self, *args, **kwargs):
        return self.function(self.layers, *args, **kwargs)


@pytest.fixture
def mesh(become):
    become(0, 4)
    return init_device_mesh("cpu", (4,))


@pytest.fixture
def problems(monkeypatch):
    """Those that `plan` has posed."""
    posed = []

    def pose(*args):
        posed.append(problem.pose(*args))
        return posed[-1]

    monkeypatch.setattr(api, "pose", pose)
    return posed


def least_memory(*args):
    with pytest.raises(mf.ShardingError, match="no plan that fits in 1 B") as raised:
        mf.plan(*args, memory=1)
    return int(re.search(r"memory=(\d+)", str(raised.value))[1])


def test_on_a_small_graph_it_is_the_best_by_enumeration_at_each_limit(mesh, problems):
    call = mlp(256, 1024), mesh, (rows(2048, 256),)
    least = least_memory(*call)
    posed = problems[0].problem
    of_a_weight, of_the_batch = [(None,), (0,), (1,), (FULLY_SHARDED,)], [(None,), (0,), (1,)]
    candidates = list(itertools.product(of_a_weight, of_a_weight, of_the_batch))
    figures = [(Estimator(posed).estimate(each).seconds, forecast(posed, each).memory) for each in candidates]
    assert least == min(memory for _, memory in figures)
    _, of_the_fastest = min(figures)
    assert least < of_the_fastest
    for limit in (None, of_the_fastest - 1, least):
        plan = mf.plan(*call, memory=limit)
        assert (plan.seconds, plan.memory) in figures and plan.memory <= (limit or math.inf)
        assert plan.seconds == min(seconds for seconds, memory in figures if memory <= (limit or math.inf))


@pytest.mark.parametrize("count, batch", [(8, None), (16384, 0)])
def test_descent_finds_what_enumeration_does(mesh, monkeypatch, count, batch):
    posed = problem.pose(mlp(256, 1024), mesh, (rows(count, 256),), {}).problem
    best = solve.solve(posed)
    assert best.candidate[-1] == (batch,)
    monkeypatch.setattr(solve, "_NODES_TO_ENUMERATE", 0)
    assert solve.solve(posed).seconds == best.seconds
    least = solve.solve(posed, memory=1).forecast.memory
    assert solve.solve(posed, memory=least).forecast.memory <= least


@pytest.mark.slow
def test_an_8b_llama_for_64_ranks_is_no_worse_than_plans_by_hand(become, problems):
    pytest.importorskip("transformers")
    example = manual.run("planning.md", manual.examples("planning.md")[-1:])
    plan, model, (posed,) = example["plan"], example["model"], problems
    assert sum(parameter.numel() for parameter in model.parameters()) > 8e9
    assert all(parameter.is_meta for parameter in model.parameters()) and len(model.model.layers) == 32
    assert set(plan) == set(dict(model.named_parameters())) and plan.memory <= 70 << 30
    assert sum(trace.size for trace in posed.problem.traces) < 2000  # of about 10,000 nodes, which keeps it quick

    def seconds(of_parameter, of_tokens):
        choices = {posed.variable_of[x]: of_parameter(name) for name, x in model.named_parameters()}
        return Estimator(posed.problem).estimate((*choices.values(), of_tokens)).seconds

    def megatron(name):
        return None if "norm" in name else int("o_proj" in name or "down_proj" in name)

    assert plan.seconds <= seconds(lambda name: (None, megatron(name)), (0, None))
    assert plan.seconds <= seconds(lambda name: (FULLY_SHARDED, megatron(name)), (0, None))
    assert plan.seconds <= seconds(lambda name: (FULLY_SHARDED, FULLY_SHARDED), (0, 1))
    assert "model.layers.{0..31}.mlp.up_proj.weight" in str(plan)


def test_every_rank_gets_the_same_plan_although_pieces_are_uneven(become):
    printed = set()
    for rank in (0, 5):
        become(rank, 6)
        with torch.no_grad():
            plan = mf.plan(mlp(1001, 7)[0], init_device_mesh("cpu", (2, 3)), (rows(5, 1001),), memory=20_000)
        printed.add((str(plan), plan.seconds, plan.traffic, plan.memory))
    assert len(printed) == 1 and plan["weight"] != [Replicate(), Replicate()]


def test_layers_that_are_left_out_count_as_if_they_were_traced(mesh, monkeypatch):
    model, x = nn.Sequential(*(mlp(64, 256) for _ in range(6))), rows(512, 64)
    shortened = problem.pose(model, mesh, (x,), {}).problem
    monkeypatch.setattr(problem, "_MOST_REPEATS_TRACED", 6)
    whole = problem.pose(model, mesh, (x,), {}).problem
    assert [trace.weight for trace in shortened.traces] == [5, -4] and len(whole.traces) == 1
    for candidate in (((0,), (1,), (None,)), ((FULLY_SHARDED,), (None,), (0,))):
        ours, theirs = forecast(shortened, candidate), forecast(whole, candidate)
        assert ours.traffic == theirs.traffic > 0
        assert ours.memory == pytest.approx(theirs.memory, rel=0.1)
        assert Estimator(shortened).estimate(candidate).seconds == pytest.approx(
            Estimator(whole).estimate(candidate).seconds
        )


def test_a_module_that_counts_its_layers_is_traced_whole(mesh):
    def each_in_turn(layers, x):
        for number in range(5):
            x = layers[number](x)
        return x

    model = Calls(nn.ModuleList(mlp(8, 8) for _ in range(5)), each_in_turn)
    with torch.no_grad():
        (trace,) = problem.pose(model, mesh, (rows(4, 8),), {}).problem.traces
    assert len(trace.variables) == 11 and len(model.layers) == 5


def test_which_layers_repeat():
    def runs(layers):
        return [(stack.start, stack.period, stack.repeats) for stack in find_stacks(nn.Sequential(*layers))]

    assert runs([mlp(4, 4), *(mlp(8, 8) for _ in range(3)), nn.ReLU()]) == [(1, 1, 3)]
    assert runs(mlp(8, 8 << number % 2) for number in range(6)) == [(0, 2, 3)]
    assert runs(nn.Linear(8, 8) for _ in range(6)) == [(0, 2, 3)]  # by columns and by rows in turn
    assert runs([mlp(8, 8)] * 4) == []
    tied = [mlp(8, 8) for _ in range(3)]
    tied[1][0].weight = tied[0][0].weight
    assert runs(tied) == []


def test_nested_arguments_and_the_modules_own_annotations(mesh):
    def function(layers, batch, scale, *, offset):
        return layers(mf.shard(batch["x"], mesh, [Shard(0)])) * scale + offset

    model = Calls(mlp(64, 64), function)
    with torch.no_grad():
        plan = mf.plan(mf.jit(model), mesh, ({"x": rows(64, 64), "name": "a"}, 2.0), {"offset": torch.ones(64)})
    assert plan.inputs == ({"x": [Shard(0)], "name": None}, None)
    assert plan.traffic == 0 and plan["layers.0.weight"] == [Replicate()]


def test_bad_input_is_named_and_leaves_the_module_as_it_was(mesh):
    model, x, square = mlp(8, 8), rows(4, 8), init_device_mesh("cpu", (2, 2))
    parameters = list(model.parameters())
    elsewhere = Calls(model, lambda layers, x: layers(mf.shard(x, square, [Shard(0), Replicate()])))
    for arguments, message in [
        ((torch.relu, mesh, (x,)), "takes a module"),
        ((model, [0, 1], (x,)), "takes a DeviceMesh"),
        ((model, mesh, x), r"`args` as a tuple"),
        ((model, mesh, (x,), [x]), r"`kwargs` as a dict"),
        ((nn.LazyLinear(4), mesh, (x,)), "`weight` has no shape yet"),
        ((mf.distribute(nn.Linear(8, 8), mesh, {}), mesh, (x,)), "`weight` is already a DTensor"),
        ((model, mesh, (torch.eye(8).to_sparse(),)), r"`args\[0\]` has the layout"),
        ((model, mesh, (rows(4, 5),)), "same reduction dim"),
        ((Calls(model, lambda layers, x: x if x.sum() > 0 else layers(x)), mesh, (x,)), "as one graph"),
        ((elsewhere, mesh, (x,)), r"(?s)plans for one mesh.*test_search\.py"),
    ]:
        with pytest.raises(mf.MeshfuseError, match=message):
            mf.plan(*arguments)
    for memory in ("8GB", 0, float("nan"), True):
        with pytest.raises(mf.ShardingError, match="positive number of bytes"):
            mf.plan(model, mesh, (x,), memory=memory)
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
