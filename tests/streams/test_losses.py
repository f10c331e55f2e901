"""A linear layer and its loss run in chunks of rows, with both gradients, and with no annotation."""

import math
from contextlib import nullcontext

import on_mesh
import pytest
import torch
import torch.nn.functional as F
from harness import check, compilations, device_of, generating_for, on_devices, on_targets
from ranks import on_ranks
from streams.helpers import (
    allocated_shapes,
    chunking_small_tensors,
    loops,
    matmuls,
    outline,
    statements,
    widening_on_the_cpu,
)
from torch.distributed.tensor import Replicate, Shard

import meshfuse
from meshfuse.host import ir

BATCH, LENGTH, WIDTH, CLASSES = 4, 24, 8, 131
ROWS = BATCH * LENGTH


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch, library_products):
    # Products this small would be generated, and then could not be counted.
    monkeypatch.setattr("meshfuse.pipeline.choose_implementations", lambda graph, *_: graph)
    with chunking_small_tensors(large_bytes=ROWS * CLASSES, rows=LENGTH):
        yield


def operands(dtype=torch.float32, batch=BATCH, length=LENGTH, device="cpu", classes=CLASSES):
    torch.manual_seed(length)
    shapes = [(batch, length, WIDTH), (classes, WIDTH)]
    x, weight = (torch.randn(shape).div(2).to(device, dtype).requires_grad_() for shape in shapes)
    labels = torch.randint(classes, (batch, length))
    return x, weight, labels.masked_fill(labels % 5 == 0, -100).to(device)


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def plain(x, weight, labels):
    return cross_entropy(F.linear(x, weight).float(), labels)


def with_z_loss(x, weight, labels):
    logits = F.linear(x, weight)
    return cross_entropy(logits, labels) + 0.01 * logits.logsumexp(-1).square().mean()


def by_hand(x, weight, labels):
    chosen = F.linear(x, weight).log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return -(chosen * (labels >= 0)).sum() / (labels >= 0).sum()


def with_accuracy(x, weight, labels):
    logits = F.linear(x, weight)
    return cross_entropy(logits, labels, reduction="sum") / 7, (logits.argmax(-1) == labels).sum()


LOSSES = {
    "bias": lambda x, w, y: cross_entropy(F.linear(x, w, w[:, 0]), y),
    "tied": lambda x, w, y: plain(x + F.embedding(y.clamp(min=0), w), w, y),
    "soft cap and smoothing": lambda x, w, y: cross_entropy(torch.tanh(x @ w.T / 3) * 3, y, label_smoothing=0.1),
    "shifted logits": lambda x, w, y: cross_entropy(F.linear(x, w)[:, :-1].contiguous(), y[:, 1:]),
    "padded labels": lambda x, w, y: plain(x, w, F.pad(y, (0, 1), value=-100)[:, 1:].contiguous()),
    "z-loss": with_z_loss,
    "by hand": by_hand,
    "accuracy": with_accuracy,
}


def assert_is_chunked(forward, backward):
    (loop,) = loops(forward)
    assert matmuls(loop) == 3 and matmuls(forward) == matmuls(backward) == 0
    assert all(
        math.prod(shape) <= ROWS * CLASSES // 2 for each in (forward, backward) for shape in allocated_shapes(each)
    )


@on_devices
@pytest.mark.parametrize("name", LOSSES)
def test_all_three_matmuls_share_one_loop(target, name, programs):
    check(target, LOSSES[name], *operands())
    assert_is_chunked(*programs[-2:])


@on_targets
def test_one_kernel_turns_a_chunk_of_logits_into_its_gradient_in_place(target, programs, monkeypatch):
    monkeypatch.setattr("meshfuse.host.reuse._FEWEST_BYTES", LENGTH * CLASSES)
    check(target, plain, *operands())
    (loop,) = loops(programs[-2])
    assert sorted(outline(loop)) == ["addmm", "kernel", "kernel", "mm", "mm"]  # the first kernel looks the labels up
    large = [each for each in statements(programs[-2], ir.Allocate) if math.prod(each.type.shape) >= LENGTH * CLASSES]
    assert [type(each) for each in large] == [ir.Reuse]


@on_targets
def test_bfloat16_gradients_are_as_accurate_as_eagers(target, programs, monkeypatch):
    monkeypatch.setattr("meshfuse.host.reuse._FEWEST_BYTES", LENGTH * CLASSES)
    monkeypatch.setattr("meshfuse.frontend.tracing.early_gradients._SAVING_THAT_REPAYS_WIDENING", 1)

    def gradients(function, dtype):
        x, weight, labels = operands(torch.bfloat16, device=device_of(target))
        x, weight = x.to(dtype), weight.to(dtype)
        return torch.autograd.grad(function(x, weight, labels) * 0.3, (x, weight))

    with generating_for(target), compilations(), widening_on_the_cpu() if target == "shim" else nullcontext():
        ours = gradients(meshfuse.jit(plain), torch.bfloat16)
    assert len(statements(programs[-2], ir.Reuse)) == (target != "cpu")  # there the gradient is stored in float32
    assert_is_chunked(*programs[-2:])
    for our, eagers, exact in zip(ours, gradients(plain, torch.bfloat16), gradients(plain, torch.float32)):
        assert our.dtype == torch.bfloat16
        assert (our - exact).norm() < 1.25 * (eagers - exact).norm()


@on_devices
def test_under_torch_compile_with_any_number_of_rows_and_a_kept_graph(target, programs, monkeypatch):
    monkeypatch.setattr("meshfuse.host.reuse._FEWEST_BYTES", 0)
    compiled = torch.compile(plain, backend=meshfuse.backend, dynamic=True)
    with compilations():
        for batch, length in [(BATCH, LENGTH), (3, 37), (2, 3), (9, 20)]:
            arguments = operands(batch=batch, length=length, device=target)
            loss, expected = compiled(*arguments), plain(*arguments)
            torch.testing.assert_close(loss, expected)
            for scale, keeps in [(3.0, True), (-0.7, False)]:
                torch.testing.assert_close(
                    torch.autograd.grad(loss * scale, arguments[:2], retain_graph=keeps),
                    torch.autograd.grad(expected * scale, arguments[:2], retain_graph=keeps),
                )
    assert [len(loops(program)) for program in programs] == [1, 0]


def test_the_weights_gradient_is_rounded_once_the_activations_are_freed(programs):
    def deep(x, weight, labels):
        for _ in range(3):
            x = (x @ weight[:WIDTH].detach()).tanh()
        return plain(x, weight, labels)

    with widening_on_the_cpu():
        meshfuse.explain(deep, *operands(torch.bfloat16))
    assert loops(programs[-2])
    assert allocated_shapes(programs[-1])[-1] == (CLASSES, WIDTH)


def test_the_cpu_keeps_its_16_bit_matmuls_where_little_would_be_saved(programs):
    meshfuse.explain(plain, *operands(torch.bfloat16))
    assert [matmuls(program) for program in programs] == [1, 2]


@on_devices
def test_inference_is_chunked_too(target, programs):
    x, weight, labels = (tensor.detach() for tensor in operands())
    check(target, lambda x, w, y: cross_entropy(F.linear(x, w), y, reduction="none"), x, weight, labels)
    assert [outline(loop) for loop in loops(programs[-1])] == [["mm", "kernel"]]


@on_devices
def test_an_annotation_chooses_the_chunks(target, programs):
    check(target, lambda x, w, y: plain(meshfuse.stream(x, 1, 3), w, y), *operands())
    (loop,) = loops(programs[-2])
    assert (loop.chunks.most, matmuls(loop)) == (3, 3)


# How the rows and the weight are placed, the classes, and for each loop whether it communicates.
MESH_LAYOUTS = {
    "sharded vocabulary": (Replicate(), Shard(0), 132, [True]),
    "data parallel": (Shard(0), Replicate(), 131, [False]),
    "ranks that might choose differently": (Replicate(), Shard(0), 131, []),
}


@on_ranks(2, 2, backends=["gloo"], devices=["cpu", "cuda"])
@pytest.mark.parametrize("layout", MESH_LAYOUTS)
def test_on_a_mesh(world, layout, programs):
    def smoothed(x, weight, labels):
        return cross_entropy(F.linear(x, weight), labels, label_smoothing=0.1)

    mesh, (rows, weights, classes, collectives) = world.mesh(), MESH_LAYOUTS[layout]
    x, weight, labels = operands(device=world.device, classes=classes)
    with chunking_small_tensors(large_bytes=ROWS * CLASSES, rows=LENGTH):
        on_mesh.check(smoothed, (x, mesh, [rows]), (weight, mesh, [weights]), (labels, mesh, [rows]))
    forward = programs[0]
    assert [outline(loop).count("wait") > 0 for loop in loops(forward)] == collectives
    assert all(loop.chunks.workers == 1 and matmuls(loop) == 3 for loop in loops(forward))


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-3, 1e-3)


def two_losses(x, weight, labels):
    logits = F.linear(x, weight)
    return cross_entropy(logits, labels), logits.square().mean()


LEFT_TO_BACKWARD = {
    "clipped gradient": lambda x, w, y: cross_entropy(Clipped.apply(F.linear(x, w)), y),
    "returned logits": lambda x, w, y: (cross_entropy(logits := F.linear(x, w), y), logits.detach()),
    "two tangents": two_losses,
    "a loss for each row": lambda x, w, y: cross_entropy(F.linear(x, w), y, reduction="none"),
}


@pytest.mark.parametrize("name", LEFT_TO_BACKWARD)
def test_gradients_that_are_no_multiple_of_one_scalar_or_that_save_nothing_stay_in_backward(name, programs):
    check("cpu", LEFT_TO_BACKWARD[name], *operands())
    forward, backward = programs[-2:]
    assert (matmuls(forward), matmuls(backward), loops(forward)) == (1, 2, [])


@on_devices
def test_float16_gradients_wait_for_the_loss_scale(target, programs):
    def gradients(function):
        arguments = operands(torch.float16, device=target)
        return torch.autograd.grad(function(*arguments) * 2.0**24, arguments[:2])

    def tiny(*arguments):
        return plain(*arguments) * 2.0**-24

    with compilations():
        torch.testing.assert_close(gradients(meshfuse.jit(tiny)), gradients(tiny))
    assert matmuls(programs[-1]) == 2


NO_LOSSES = {
    "an MLP": lambda x, w: (F.gelu(x @ w.T) @ w.sin().add(x[0])).square().mean(),
    "attention": lambda x, w: ((scores := (x @ w.T).exp()) @ w.add(x[0])) / scores.sum(-1, keepdim=True),
    "a softmax down the columns": lambda x, w: (x @ w.T).softmax(0).square().sum(),
}


@pytest.mark.parametrize("name", NO_LOSSES)
def test_other_large_products_stay_whole(name, programs):
    x, weight, _ = (tensor.detach() for tensor in operands(torch.float64))
    check("cpu", NO_LOSSES[name], x.flatten(0, 1), weight)
    assert not loops(programs[-1])


def test_a_bad_label_is_still_refused():
    x, weight, labels = operands()
    with compilations(), pytest.raises((IndexError, RuntimeError), match="out of"):
        meshfuse.jit(plain)(x, weight, labels + CLASSES)
