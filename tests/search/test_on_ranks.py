"""A plan on real ranks: its losses, and its predictions against what happens."""

import copy

import manual
import pytest
import torch
import torch.nn.functional as F
from harness import report_and_result
from on_mesh import place, whole
from ranks import on_ranks
from torch import nn
from torch.distributed.tensor import DTensor
from torch.profiler import ProfilerActivity, profile

import meshfuse as mf
from meshfuse.search import solve


class Tied(nn.Module):
    """A language model with more layers than are traced, and a vocabulary that does not divide."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(1001, 128), nn.Linear(128, 1001, bias=False)
        self.head.weight = self.embedding.weight
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(128, 512, bias=False), nn.ReLU(), nn.Linear(512, 128, bias=False)) for _ in range(5)
        )

    def forward(self, tokens):
        x = self.embedding(tokens) / 32
        for layer in self.layers:
            x = x + layer(x)
        return F.cross_entropy(self.head(x), tokens)


def local_bytes(tensors):
    return sum((x.to_local() if isinstance(x, DTensor) else x).nbytes for x in tensors)


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return whole(loss).item()


@pytest.mark.slow
@on_ranks(most=2)
def test_under_a_limit_it_trains_with_the_traffic_and_memory_that_it_predicts(world, monkeypatch):
    monkeypatch.setattr(solve, "_NODES_TO_DESCEND", 0)  # a short search will do
    torch.manual_seed(0)
    mesh, reference, tokens = world.mesh(), Tied(), torch.randint(1001, (1024,))
    model, limit = copy.deepcopy(reference), 17 << 20
    plan = mf.plan(model, mesh, (tokens,), memory=limit)
    assert [mf.FullyShard()] in plan.values()

    compiled, batch = mf.jit(mf.distribute(model, mesh, plan)), place(tokens, mesh, plan.inputs[0])
    ours, eagers = (torch.optim.AdamW(each.parameters()) for each in (model, reference))
    report, loss = report_and_result(compiled, batch)
    losses = [update(ours, loss)]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        losses.append(update(ours, compiled(batch)))
    torch.testing.assert_close(losses, [update(eagers, reference(tokens)) for _ in losses], rtol=1e-5, atol=0)

    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    moments = [moment for state in ours.state.values() for moment in state.values()]
    used = local_bytes([batch, *model.parameters(), *moments]) + torch.tensor(changes).cumsum(0).max().item()
    assert 0.8 * used <= plan.memory <= min(1.2 * used, limit)
    assert plan.traffic == sum(each.nbytes for each in report.collectives + report.backward.collectives)


@on_ranks(most=2)
def test_the_manual(world):
    *blocks, _run_in_test_search = manual.examples("planning.md")
    assert any("assert" in block for block in blocks)
    manual.run("planning.md", blocks)
