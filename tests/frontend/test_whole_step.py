"""A training step, with `backward()` and the optimizer, as one jitted function."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import compilations
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import meshfuse as mf
from meshfuse.bench.measure import peak_cpu_bytes
from meshfuse.passes import recompute

pytestmark = pytest.mark.filterwarnings("error:meshfuse.jit", "error:Dynamo does not know", "error:Detected call of")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def graphs_of_each_call(make_step, calls=2, device="cpu", between=lambda model: None):
    """Trains one model under jit and a copy in eager, and compares the two after each call."""
    reference = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8, bias=False)).to(device)
    model = copy.deepcopy(reference)
    ours, eagers, counts = mf.jit(make_step(model)), make_step(reference), []
    for x in torch.randn(calls, 6, 8, device=device):
        with compilations() as made:
            result = ours(x)
        counts.append(len(made))
        assert_close(result, eagers(x))
        assert_close(model.state_dict(), reference.state_dict())
        assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
        between(model), between(reference)
    return counts


def descending(model, forward=None):
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        optimizer.zero_grad()
        loss = (forward or model)(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


@on_each_device
@pytest.mark.parametrize(
    "make_optimizer", [optim.AdamW, lambda groups: optim.SGD(groups, momentum=0.9)], ids=["AdamW", "SGD"]
)
def test_a_clipped_step_is_one_graph_and_a_schedule_traces_it_once_more(make_optimizer, device):
    def make_step(model):
        groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[2].parameters()}]
        optimizer = make_optimizer(groups)
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.7)

        def step(x):
            model.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            schedule.step()
            return loss, norm

        return step

    assert graphs_of_each_call(make_step, 4, device) == [1, 1, 0, 0]


@on_each_device
def test_a_rate_of_zero_leaves_a_weight_with_no_gradient_alone(device):
    def make_step(model):
        optimizer = optim.Adam(model[0].parameters(), lr=0.0)

        def step(x):
            model[0](x * 0).sum().backward()
            optimizer.step()

        return step

    assert graphs_of_each_call(make_step, 1, device) == [1]


def test_gradients_accumulate_within_a_call_and_between_calls_and_an_unused_parameter_gets_none():
    def make_step(model):
        def step(x):
            for part in x.chunk(2):
                (model[0](part).square().mean() + model[2].weight.detach().sum()).backward()

        return step

    assert graphs_of_each_call(make_step, 3) == [1, 1, 0]


def test_an_update_by_hand_of_tied_weights():
    def make_step(model):
        model[2].weight = model[0].weight

        def step(x):
            model(x).square().mean().backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.1 * parameter.grad
                    parameter.grad = None

        return step

    assert graphs_of_each_call(make_step) == [1, 0]


def test_a_hook_that_is_added_later_is_called():
    def add_hook(model):
        model[0].weight.register_hook(lambda gradient: gradient * 3)

    whole, in_pieces = graphs_of_each_call(descending, between=add_hook)
    assert whole == 1 and in_pieces > 1


def test_an_activation_checkpoint_keeps_its_own_backward():
    def make_step(model):
        return descending(model, lambda x: checkpoint(model, x, use_reentrant=False))

    assert graphs_of_each_call(make_step, 1)[0] > 1


def test_a_history_from_before_the_call_gets_its_gradient():
    weight = torch.randn(4, requires_grad=True)
    mf.jit(lambda hidden: (hidden * weight).sum().backward())(weight.exp())
    assert_close(weight.grad, (weight.exp() * (1 + weight)).detach())


def test_a_result_can_be_differentiated_again_only_if_eagers_can():
    weight = torch.randn(4, requires_grad=True)

    def step(retain_graph):
        loss = weight.square().sum()
        loss.backward(retain_graph=retain_graph)
        return loss

    mf.jit(step)(True).backward()
    assert_close(weight.grad, 4 * weight.detach())
    with pytest.raises(RuntimeError, match="a second time"):
        mf.jit(step)(False).backward()


@on_each_device
def test_the_backward_sees_the_forwards_random_numbers(device):
    weight = torch.ones(256, device=device, requires_grad=True)

    def step():
        first, second = F.dropout(weight), F.dropout(weight)
        (first + 3 * second).sum().backward()
        return first.detach(), second.detach()

    with compilations() as made:
        first, second = mf.jit(step)()
    assert len(made) == 1 and made[0].backward is None
    assert not torch.equal(first, second)
    assert_close(weight.grad, first + 3 * second)


def test_explaining_a_step_changes_nothing():
    model = nn.Linear(4, 4)
    optimizer = optim.Adam(model.parameters())

    def step(x):
        model(x).sum().backward()
        optimizer.step()

    report = mf.explain(step, torch.randn(2, 4))
    assert report.kernels and report.backward is None
    assert not optimizer.state and model.weight.grad is None
    model.weight.register_hook(lambda gradient: gradient)
    with pytest.raises(mf.MeshfuseError, match="a parameter has a hook"):
        mf.explain(step, torch.randn(2, 4))


def test_an_activations_result_is_written_again_for_its_late_use(monkeypatch):
    monkeypatch.setattr(recompute, "FEWEST_BYTES", 0)
    x, layers = torch.randn(1024, 96), [part for _ in range(12) for part in (nn.Linear(96, 96), nn.GELU())]
    model = nn.Sequential(*layers)
    reference = copy.deepcopy(model)
    step = mf.jit(lambda: model(x).square().mean().backward())
    step()
    reference(x).square().mean().backward()
    assert_close(*([parameter.grad for parameter in each.parameters()] for each in (model, reference)))
    step()  # which adds to the gradients, so it is another graph
    assert peak_cpu_bytes(step) < 21 * x.nbytes  # each layer would hold two such tensors
