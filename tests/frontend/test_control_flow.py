"""Higher-order ops: their bodies are compiled, and `flex_attention` is PyTorch's fused kernel."""

import pytest
import torch
from harness import check, device_of, generating_for, on_devices, on_targets
from torch._higher_order_ops import scan, while_loop
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import meshfuse


def branches(x, weight):
    def project(x):
        return torch.cond(x.amax() > 9, torch.sin, torch.cos, ((x @ weight).relu() * x.shape[0],))

    return torch.cond(x.sum() > 0, project, lambda x: x.softmax(-1) * 2, (x,)) + 1


def counted(x, weight):
    return while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.sin() * weight[0] + i), (torch.tensor(0), x))[1]


def never(x, weight):
    return while_loop(lambda x: x.abs().sum() < 0, lambda x: (x * weight[0],), (x,))[0]


def recurrent(x, weight):
    return scan(lambda state, row: ((weight @ state + row).tanh(), state * 2), x[0] * 2, x.t().contiguous().t())


@on_targets
@pytest.mark.parametrize("function", [branches, counted, never, recurrent])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_bodies_are_kernels(target, function, requires_grad):
    x, weight = torch.rand(6, 5), torch.randn(5, 5)
    # torch's gradient of a loop reads its step number on the host, to take a view of what that step saved.
    reads_step = requires_grad and function in (counted, never)
    fallbacks = ["aten._local_scalar_dense.default", "aten.select.int"] if reads_step else []
    for sign in (1, -1):
        inputs = (x * sign).requires_grad_(requires_grad), weight.requires_grad_(requires_grad)
        report = check(target, function, *inputs, fallbacks=fallbacks)
    assert "def body" in str(report) and report.kernels


@pytest.mark.parametrize("function", [branches, counted, recurrent])
def test_any_size(function):
    compiled = torch.compile(function, backend=meshfuse.backend, dynamic=True, fullgraph=True)
    for rows, width in ((6, 5), (70, 9), (3, 4)):
        x, weight = torch.rand(rows, width), torch.randn(width, width) / 4
        torch.testing.assert_close(compiled(x, weight), function(x, weight), rtol=1e-4, atol=1e-4)


def test_a_loop_may_count_in_python_and_draw():
    def walk(x):
        return while_loop(lambda i, x: i < 100, lambda i, x: (i + 1, x + torch.randn_like(x)), (0, x))

    steps, ends = meshfuse.jit(walk)(torch.zeros(4000))
    assert steps == 100 and 9.5 < ends.std() < 10.5


def associative(body, *xs):
    """The public function refuses a pointwise body on the CPU, and runs a loop of slices when it is not compiled."""
    if torch.compiler.is_compiling():
        return tuple(torch.ops.higher_order.associative_scan(body, xs, ()))
    states = [tuple(x[0] for x in xs)]
    for row in zip(*(x[1:] for x in xs)):
        states.append(body(*states[-1], *row))
    return tuple(map(torch.stack, zip(*states)))


def affine(decay, total, next_decay, value):
    return decay * next_decay, next_decay * total + value


@on_targets
@pytest.mark.parametrize("dim, shape", [(0, (37, 12)), (1, (3, 300)), (0, (2, 4))])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_linear_recurrence_is_one_kernel(target, dim, shape, requires_grad):
    def recurrence(gate, value):
        states = associative(affine, gate.sigmoid().movedim(dim, 0), value.movedim(dim, 0))[1]
        return (states.movedim(0, dim) * 2).contiguous()

    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=requires_grad) for _ in range(2)]
    report = check(target, recurrence, *inputs)
    assert len(report.kernels) == 1
    assert not requires_grad or len(report.backward.kernels) <= 2


@on_targets
def test_a_body_may_choose_broadcast_and_close_over_tensors(target):
    def restarted(starts, x, cap):
        def body(started, total, restarts, value):
            return started | restarts, torch.where(restarts, value, torch.minimum(total + value, cap + 1))

        return associative(body, starts, x)

    check(target, restarted, torch.rand(50, 1) < 0.2, torch.randint(3, (50, 8)), torch.arange(8) + 2, exact=True)


@on_targets
def test_a_long_16_bit_scan_is_cut_and_keeps_float32(target, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    x = torch.ones(70_000, dtype=torch.bfloat16, device=device_of(target))
    with generating_for(target):
        (totals,) = meshfuse.jit(lambda x: associative(lambda a, b: (a + b,), x))(x)
    assert torch.equal(totals, x.float().cumsum(0).to(x.dtype))


@on_devices
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_a_library_call(target):
    device = device_of(target)
    slopes = torch.rand(2, device=device, requires_grad=target == "cuda")
    causal = create_block_mask(lambda batch, head, query, key: query >= key, None, None, 256, 256, device=device)

    def attend(q, k, v):
        return flex_attention(q * 2, k, v, lambda score, _, head, i, j: score + slopes[head] * (j - i), causal) + 1

    inputs = [torch.randn(1, 2, 256, 32, requires_grad=target == "cuda") for _ in range(3)]
    report = check(target, attend, *inputs, rtol=1e-3, atol=1e-3)
    assert report.library_calls == ["flex_attention"]
