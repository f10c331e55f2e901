"""`mode="reduce-overhead"`. Each test runs on a GPU, and on the CPU with graphs imitated."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from meshfuse.frontend.calling import compiled_graph
from meshfuse.frontend.calling.cuda_graphs import device as cuda
from meshfuse.frontend.calling.cuda_graphs import plan, recording, replay


def imitate_graphs(monkeypatch):
    """Like a real graph, the imitation knows its arguments by address, and always writes to the same outputs."""
    initialise = recording.Recording.__init__

    def by_address(tensor):
        if not isinstance(tensor, torch.Tensor):
            return tensor
        storage = tensor.untyped_storage()
        unowned = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
        return tensor.new_empty(0).set_(unowned, tensor.storage_offset(), tensor.shape, tensor.stride())

    def record(self, run, *details):
        seen = {}

        def without_effects(args):
            seen["args"] = [by_address(arg) for arg in args]
            before = [(arg, arg.untyped_storage().clone()) for arg in seen["args"] if isinstance(arg, torch.Tensor)]
            for position in details[2]:
                args[position].untyped_storage().fill_(0)  # a new buffer holds no valid index
            outputs = run(args)
            for arg, contents in before:
                arg.untyped_storage().copy_(contents)
            seen["outputs"] = [by_address(output) for output in outputs]
            return outputs

        def rerun():
            for target, output in zip(seen["outputs"], run(list(seen["args"]))):
                if isinstance(target, torch.Tensor) and target.data_ptr() != output.data_ptr():
                    target.untyped_storage().copy_(output.untyped_storage())

        monkeypatch.setattr(cuda, "capture", lambda launch, _device: (rerun, launch()))
        initialise(self, without_effects, *details)

    monkeypatch.setattr(recording.Recording, "__init__", record)
    monkeypatch.setattr(plan, "_device", lambda _module: torch.device("cpu"))
    monkeypatch.setattr(cuda, "current_stream", lambda _device: 0)
    monkeypatch.setattr(cuda, "run_watching_for_waits", lambda run: (run(), False))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch, programs):
    if request.param == "cpu":
        imitate_graphs(monkeypatch)
        compile_graph = compiled_graph.compile_graph

        def capturable(*args, **options):
            program = compile_graph(*args, **options)
            vars(program)["capture_obstacle"] = None
            return program

        monkeypatch.setattr(compiled_graph, "compile_graph", capturable)
    return request.param


@pytest.fixture
def replays(monkeypatch):
    """The identity of the recording behind each replay so far."""
    log, original = [], recording.Recording.replay

    def logged(self, *args):
        log.append(vars(self).setdefault("identity", object()))
        return original(self, *args)

    monkeypatch.setattr(recording.Recording, "replay", logged)
    return log


@pytest.fixture
def copied(monkeypatch):
    """How many arguments were copied, for each replay that copied any."""
    log, copy_all = [], recording.copy_all
    monkeypatch.setattr(recording, "copy_all", lambda *lists: log.append(len(lists[0])) or copy_all(*lists))
    return log


@pytest.fixture
def graphed(compiler):
    return lambda function: compiler(function, mode="reduce-overhead")


def mlp(device):
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 4), nn.Tanh()).to(device)


@torch.inference_mode()
def test_one_graph_serves_new_inputs_and_updated_parameters(device, graphed, replays, copied):
    model = mlp(device)
    compiled = graphed(model)
    for _ in range(5):
        x = torch.randn(3, 8, device=device)
        assert_close(compiled(x), model(x))
        model[0].weight.mul_(1.5)
    assert (len(replays), len(set(replays))) == (4, 1)
    assert copied == [1] * 4  # x, and no parameter


@torch.no_grad()
def test_a_parameter_that_moves_is_found(device, graphed):
    model, x = mlp(device), torch.randn(3, 8, device=device)
    compiled = graphed(model)
    for step in range(8):
        if step == 4:
            model[0].weight.data = torch.randn(16, 8, device=device)
        assert_close(compiled(x), model(x))


def test_held_results_are_never_overwritten(device, graphed, replays):
    compiled = graphed(lambda x: ((x + 1).t(), x[1:]))
    inputs = [torch.full((2, 3), float(step), device=device) for step in range(8)]
    held = [(result[1], tail) for result, tail in map(compiled, inputs)]  # a view holds the memory too
    for x, (row, tail) in zip(inputs, held):
        assert_close(row, (x + 1).t()[1], check_stride=True)
        assert tail.data_ptr() == x[1:].data_ptr()
    assert (len(replays), len(set(replays))) == (7, 2)


def test_training_with_accumulated_gradients(device, graphed, replays):
    model = mlp(device)
    reference, compiled = copy.deepcopy(model), graphed(model)
    for step in range(9):
        x = torch.randn(3, 8, device=device)
        before = len(replays)
        for module in (compiled, reference):
            module(x).square().sum().backward()
        assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
        if step % 3 == 2:
            for module in (model, reference):
                torch.optim.SGD(module.parameters(), lr=0.01).step()
                module.zero_grad()
    assert len(replays) - before == 2


def test_saved_activations_survive_later_forwards(device, graphed, replays):
    model = mlp(device)
    compiled = graphed(model)
    for _ in range(4):
        batches = torch.randn(3, 4, 8, device=device)
        losses = [sum(module(x).square().sum() for x in batches) for module in (compiled, model)]
        assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))
    assert len(replays) > 11 and len(set(replays)) < 12


def test_one_graph_reads_the_result_of_another_where_it_lies(device, graphed, replays, copied):
    def loss_of(y):
        return y.logsumexp(-1).mean()

    model = mlp(device)
    compiled, compiled_loss = graphed(model), graphed(loss_of)
    for _ in range(5):
        x = torch.randn(3, 8, device=device)
        replays.clear(), copied.clear()
        assert_close(
            torch.autograd.grad(compiled_loss(compiled(x)), list(model.parameters())),
            torch.autograd.grad(loss_of(model(x)), list(model.parameters())),
        )
    assert len(replays) == 4
    assert copied == [1, 1]  # x, and the gradient of the loss


@torch.no_grad()
def test_an_argument_that_stops_coming_from_one_graph_is_copied(device, graphed, replays):
    sources, double = [graphed(lambda x: x + 1), graphed(lambda x: x + 2)], graphed(lambda x: x * 2)
    for step, source in enumerate([0, 0, 0, 1, 1, 0, 1, 0, 1]):
        x = torch.full((4,), float(step), device=device)
        assert double(sources[source](x)).tolist() == [2 * (step + source + 1)] * 4
    assert len(set(replays)) == 4


@torch.no_grad()
def test_graphs_that_feed_each_other_in_a_cycle_settle(device, graphed, replays):
    increment, double = graphed(lambda x: x + 1), graphed(lambda x: x * 2)
    x = torch.zeros(4, device=device)
    for step in range(12):
        x = double(increment(x))
        assert x.tolist() == [2 ** (step + 2) - 2] * 4
    assert len(set(replays)) <= 4


def test_random_numbers_advance_and_follow_the_seed(device, graphed, replays):
    compiled, x = graphed(lambda x: F.dropout(x)), torch.ones(512, device=device)
    draws = [compiled(x).tolist() for _ in range(4)]
    assert len(set(map(tuple, draws))) == 4 and len(replays) == 3
    for _ in range(2):
        torch.manual_seed(1)
        draws.append(compiled(x).tolist())
    assert draws[-1] == draws[-2]


def test_arguments_are_updated_in_place_once_per_call(device, graphed, replays):
    def accumulate(total, x):
        total.add_(x)

    compiled, total = graphed(accumulate), torch.zeros(4, device=device)
    for step in range(5):
        compiled(total, torch.full((4,), float(step), device=device))
    assert total.tolist() == [10] * 4 and len(replays) == 4


def test_expanded_strided_and_misaligned_arguments(device, graphed, replays):
    compiled = graphed(lambda x, y, z: x * y + z)
    for _ in range(3):
        base = torch.randn(4, 16, device=device)
        args = base[0, :8].clone().expand(4, 8), base[:, ::2], base.flatten()[1:33].view(4, 8)
        assert_close(compiled(*args), args[0] * args[1] + args[2])
    assert len(replays) == 2


def test_changing_sizes_get_a_bounded_number_of_graphs(device, graphed, replays, monkeypatch):
    monkeypatch.setattr(replay, "MOST_RECORDINGS", 3)
    compiled = graphed(lambda x: x * 2 + x.shape[0])
    with pytest.warns(UserWarning, match="without CUDA graphs: it already has 3") as caught:
        for length in [*range(2, 9)] * 3:
            x = torch.randn(length, device=device)
            assert_close(compiled(x), x * 2 + length)
    assert sum("CUDA graphs" in str(warning.message) for warning in caught) == 1
    assert len(set(replays)) <= 4  # one more for the first, static, trace


@pytest.mark.gpu
def test_a_graph_with_a_cpu_tensor_runs_normally_and_says_why(graphed, replays):
    compiled = graphed(lambda x: (x + 1).cpu())
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        assert [compiled(torch.full((1,), step, device="cuda")).item() for step in range(3)] == [1, 2, 3]
    assert not replays


WAITING_OPS = """
import warnings, torch, meshfuse

@torch.library.custom_op("test::wait", mutates_args=())
def wait(x: torch.Tensor, unseen: bool) -> torch.Tensor:
    torch.cuda.synchronize() if unseen else x.sum().item()
    return x + 1

wait.register_fake(lambda x, unseen: torch.empty_like(x))

for unseen in (False, True):
    compiled = meshfuse.jit(lambda x: wait(x, unseen) * 2, mode="reduce-overhead")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [compiled(torch.full((1,), step, device="cuda")).item() for step in range(4)] == [2, 4, 6, 8]
    assert sum("without CUDA graphs" in str(warning.message) for warning in caught) == 1, caught
    assert torch.rand(4, device="cuda").sum().item() > 0
    torch.cuda.empty_cache()
"""


@pytest.mark.gpu
def test_an_op_that_breaks_capture_runs_normally():
    # In a process of its own, since a capture that ends badly could spoil the other tests.
    assert subprocess.run([sys.executable, "-c", WAITING_OPS]).returncode == 0
