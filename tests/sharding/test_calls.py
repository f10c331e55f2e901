"""What `jit` promises, on a mesh."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from harness import compilations
from on_mesh import assert_holds, check, kinds, place
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import meshfuse as mf
from meshfuse.frontend.aten import choose
from meshfuse.frontend.calling import compiled_graph
from meshfuse.frontend.mesh import compiler

on_two_ranks = on_ranks(most=2)


@on_ranks(least=1, most=2)
def test_every_result_is_a_dtensor_placed_as_asked(world):
    mesh = world.mesh()

    def results(x, plain):
        return x.sum(), mf.shard(x.sum(0), mesh, [Partial()]), mf.shard(x, mesh, [Shard(-1)]), plain + 1, x

    x, plain = torch.randn(4, 6, requires_grad=True), torch.randn(3, requires_grad=True)
    _, actual = check(results, (x, mesh, [Shard(0)]), plain)
    assert [each.placements[0] for each in actual[:4]] == [Replicate(), Partial(), Shard(1), Replicate()]


@on_two_ranks
def test_a_size_becomes_symbolic_except_along_a_sharded_axis(world):
    mesh = world.mesh()

    def function(x, w, y):
        return F.linear(x, w).softmax(-1), mf.shard(y, mesh, [Shard(0)]) * 2

    compiled, runs = mf.jit(function), []
    for rows, length, columns in [(4, 3, 6), (4, 5, 6), (4, 9, 6), (7, 9, 6), (7, 9, 8)]:
        tensors = [torch.randn(shape, requires_grad=True) for shape in ((3, length, 5), (columns, 5), (rows, length))]
        x, w, y = tensors[0].detach().requires_grad_(), place(tensors[1], mesh, [Shard(0)]), tensors[2]
        with compilations() as made:
            actual = compiled(x, w, y)
        runs.append(bool(made))
        expected = function(*tensors)
        for ours, eagers in zip(actual, expected):
            assert_holds(ours, eagers)
        for result in (actual[0], expected[0]):
            result.square().sum().backward()
        assert_holds(x.grad, tensors[0].grad)
        assert_holds(w.grad, tensors[1].grad)
    assert runs == [True, True, False, True, True]


@on_two_ranks
def test_traces_are_keyed_on_placements_and_meshes(world):
    x, compiled = torch.randn(4, 4), mf.jit(lambda x: x.cumsum(0))
    for mesh, placement in [(world.mesh(), Shard(1)), (world.mesh(), Shard(0)), (DeviceMesh("cpu", [1]), Shard(0))]:
        assert_holds(compiled(place(x, mesh, [placement])), x.cumsum(0))
    assert type(compiled(x)) is torch.Tensor


@on_ranks(most=3, devices=["cpu", "cuda"])
def test_updated_arguments_keep_their_placement(world):
    mesh = world.mesh()

    def update(rows, transposed, plain, cache, step):
        rows.add_(step)
        transposed.mul_(step.T)
        plain.add_(step.sum(0))
        cache[:, 1] = plain[:5]
        return rows + 1

    rows, step, plain, cache = (torch.randn(shape).to(world.device) for shape in ((5, 6), (5, 6), (6,), (5, 3)))
    arguments = [(rows, mesh, [Shard(0)]), (step.T * 2, mesh, [Shard(0)]), plain, (cache, mesh, [Shard(0)])]
    check(update, *arguments, (step, mesh, [Shard(1)]))


@on_two_ranks
def test_pieces_may_have_any_layout(world):
    mesh, x = world.mesh(), torch.randn(4, 12)
    gaps = DTensor.from_local(x.clone().chunk(2)[world.rank][:, ::2], mesh, [Shard(0)], shape=(4, 6), stride=(6, 1))
    transposed = place(x[:, :6].T.contiguous(), mesh, [Shard(0)]).T
    result = mf.jit(lambda a, b: a.mul_(2) + b)(gaps, transposed)
    assert_holds(result, x[:, ::2] * 2 + x[:, :6])
    assert_holds(gaps, x[:, ::2] * 2)


@on_two_ranks
def test_gradients_come_in_any_placement_and_share_no_memory(world):
    mesh, seed = world.mesh(), torch.randn(4, 6)
    a, b = (place(torch.randn(4, 6, requires_grad=True), mesh, [Shard(0)]) for _ in range(2))
    add = mf.jit(lambda a, b: (a + b, a * b))
    incoming = [place(seed, mesh, [placement]) for placement in (Shard(0), Shard(1), Replicate())]
    for gradient in [*incoming, DTensor.from_local(seed / 2, mesh, [Partial()]), seed]:
        add(a, b)[0].backward(gradient)
    assert_holds(a.grad, seed * 5)
    assert_holds(b.grad, seed * 5)
    assert_holds(incoming[0], seed)


@on_two_ranks
def test_a_write_between_forward_and_backward_is_noticed(world):
    x = place(torch.randn(4, 6, requires_grad=True), world.mesh(), [Shard(0)])
    y = mf.jit(torch.sin)(x)
    with torch.no_grad():
        x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@on_ranks(most=2, devices=["cpu", "cuda"])
def test_autocast_and_checkpoints(world):
    mesh, kind = world.mesh(), world.device.type

    @torch.autocast(kind, torch.bfloat16)
    def mlp(x, up, down):
        hidden = torch.utils.checkpoint.checkpoint(lambda x: F.linear(x, up).relu(), x, use_reentrant=False)
        return F.linear(hidden, down)

    x, up, down = (torch.randint(-2, 3, s).float().to(kind).requires_grad_() for s in ((3, 4), (6, 4), (4, 6)))
    report, y = check(mlp, x, (up, mesh, [Shard(0)]), (down, mesh, [Shard(1)]), rtol=0.02, atol=0.1)
    assert y.dtype == torch.bfloat16
    assert kinds(report) == kinds(report.backward) == ["all_reduce"]


@on_two_ranks
def test_a_distributed_module_with_buffers_and_tied_weights(world):
    mesh = world.mesh()
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6, bias=False))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    reference, x = copy.deepcopy(model), torch.randn(7, 6)
    with torch.no_grad():
        model[1].weight += world.rank  # the first rank's values count

    assert mf.distribute(model, mesh, {"2.weight": [Shard(0)]}) is model
    assert model[0].weight is model[2].weight and not model[0].bias.requires_grad
    assert [each.placements for each in model.parameters()] == [(Shard(0),)] + [(Replicate(),)] * 3
    actual, expected = mf.jit(model)(place(x, mesh, [Shard(0)])), reference(x)
    assert_holds(actual, expected)
    actual.sin().sum().backward()
    expected.sin().sum().backward()
    assert_holds(model[0].weight.grad, reference[0].weight.grad)
    torch.testing.assert_close(model[1].running_var, reference[1].running_var)


@on_two_ranks
def test_outside_a_trace(world):
    mesh, x = world.mesh(), torch.randn(4, 6, requires_grad=True)
    assert mf.shard(x, mesh, [Shard(0)]) is x and mf.stream(x, 0, 2) is x
    rows, last = place(x, mesh, [Shard(0)]), DeviceMesh("cpu", [1])
    columns = mf.shard(rows, mesh, [Shard(1)])
    assert torch.equal(columns.to_local(), x.chunk(2, 1)[world.rank])
    moved = mf.shard(columns, last, [Replicate()])
    assert_holds(moved, x)
    moved.backward(place(x.detach(), last, [Replicate()]))
    assert_holds(rows.grad, x)


@on_ranks(most=2, devices=["cpu", "cuda"])
def test_the_off_switch_partitions_but_generates_nothing(world, monkeypatch):
    mesh = world.mesh()
    x, weight = (torch.randn(shape).to(world.device).requires_grad_() for shape in ((5, 6), (4, 6)))
    captured = place(weight, mesh, [Shard(1)])
    functions = [
        (lambda x, w: F.linear(x, w).softmax(0), (x, captured)),
        (lambda x: F.linear(x, captured).softmax(0), (x,)),
        (lambda x: mf.stream(mf.shard(x, mesh, [Shard(0)]), 0, 2).tanh(), (x,)),
    ]
    compiled = [(mf.jit(function), arguments) for function, arguments in functions]
    expected = [function(*arguments) for function, arguments in compiled]
    gradients = [torch.autograd.grad(result.square().sum(), x) for result in expected]

    monkeypatch.setattr(compiled_graph, "compile_graph", None)
    os.environ["MESHFUSE_DISABLE"] = "1"
    for (function, arguments), fused, gradient in zip(compiled, expected, gradients):
        result = function(*arguments)
        assert result.placements == fused.placements
        torch.testing.assert_close(result.to_local(), fused.to_local())
        torch.testing.assert_close(torch.autograd.grad(result.square().sum(), x), gradient)
    # A single-device function is called as it is, even one that no trace could follow.
    counter = torch.zeros(())
    assert mf.jit(lambda n: n.add_(1).item())(counter) == counter == 1


@on_two_ranks
def test_explain_never_communicates(world):
    x = place(torch.randn(4, 6), world.mesh(), [Shard(0)])
    if world.rank == 1:
        (collective,) = mf.explain(lambda x: x.sum(0), x).collectives
        assert (collective.kind, collective.team, collective.root, collective.nbytes) == (
            "all_reduce",
            (0, 1),
            None,
            24,
        )


@on_two_ranks
def test_a_device_with_no_target_runs_op_by_op(world, monkeypatch):
    for module in (choose, compiler):
        monkeypatch.setattr(module, "generates_for", lambda device: False)
    monkeypatch.setattr(compiled_graph, "compile_graph", None)
    x = torch.randn(4, 6)
    y = mf.jit(lambda x: x.softmax(1))(place(x, world.mesh(), [Shard(1)]))
    assert y.placements == (Shard(1),)
    assert_holds(y, x.softmax(1))


@on_ranks(most=2)
def test_a_result_that_no_rank_uses_sends_nothing_back(world):
    mesh = world.mesh()
    x, y = (place(torch.zeros(4, requires_grad=True), mesh, [Shard(0)]) for _ in range(2))
    loss, _logged = mf.jit(lambda x, y: ((x * 2).sum(), (x + y).square().mean().sqrt()))(x, y)
    loss.backward()
    assert x.grad.full_tensor().tolist() == [2] * 4 and y.grad is None

    x.grad = None
    results = mf.jit(lambda x: [mf.shard(x.flip(0) * scale, mesh, [Shard(0)]) for scale in (2, 3)])(x)
    results[world.rank].to_local().sum().backward()
    assert x.grad.full_tensor().tolist() == [3, 3, 2, 2]
