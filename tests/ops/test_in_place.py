import copy
import functools

import pytest
import torch
from harness import check, device_of, on_devices, on_targets
from ops.tables import over_dtypes, sample

import meshfuse
from meshfuse.frontend.calling.compiled_graph import CompiledGraph

CACHE_WRITES = {
    "slice": lambda cache, new, at: cache[:, :, 7:9].copy_(new),
    "index_copy": lambda cache, new, at: cache.index_copy_(2, at, new),
    "index_put": lambda cache, new, at: cache.__setitem__((slice(None), slice(None), at), new),
    "one_layer": lambda cache, new, at: cache[1].index_copy_(1, at, new[1]),
    "paged": lambda cache, new, at: cache.view(-1, 16).__setitem__(at - 5, new[0, 0]),
    "paged_slice": lambda cache, new, at: cache.view(-1, 16)[49:51].copy_(new[0, 0]),
    "split": lambda cache, new, at: cache.unflatten(3, (4, 4)).index_copy_(2, at, new.unflatten(3, (4, 4))),
    "permuted": lambda cache, new, at: cache.permute(2, 0, 1, 3).index_copy_(0, at, new.permute(2, 0, 1, 3)),
    "unsqueezed": lambda cache, new, at: cache[None].index_copy_(3, at, new[None]),
    "one_layer_transposed": lambda cache, new, at: cache[1].mT.index_copy_(2, at, new[1].mT),
    "one_layer_paged": lambda cache, new, at: cache[1].view(-1, 16).index_copy_(0, at, new[1, 0]),
    "one_head_of_all_layers": lambda cache, new, at: cache.view(6, 50, 16)[4].index_copy_(0, at, new[1, 0]),
}


def _allocations(report):
    return report.host_program.count("= empty_")


@on_targets
@pytest.mark.parametrize("write", CACHE_WRITES)
def test_a_cache_write_is_one_kernel_and_no_copy(target, write):
    def step(cache, new, at):
        CACHE_WRITES[write](cache, new * 2, at)

    cache, new = sample(2, 3, 50, 16, dtype=torch.bfloat16), sample(2, 3, 2, 16, dtype=torch.bfloat16)
    report = check(target, step, cache, new, torch.tensor([30, 4]), exact=True)
    assert (len(report.kernels), _allocations(report)) == (1, 0)
    assert report.kernels[0].nbytes < cache.nbytes / 4


@on_targets
def test_writes_through_different_views_need_no_copy(target):
    def step(cache, new, at):
        for write in CACHE_WRITES.values():
            new = new + 1
            write(cache, new, at)

    report = check(target, step, sample(2, 3, 50, 16), sample(2, 3, 2, 16), torch.tensor([30, 4]), exact=True)
    assert "(2, 3, 50, 16), (" not in report.host_program


@on_devices
@pytest.mark.parametrize("returns_the_view", [False, True])
def test_attention_reads_a_paged_cache_where_it_was_written(target, returns_the_view):
    def decode(cache, new, at):
        slots = cache.view(-1, 16)
        slots[at] = new
        return new @ slots.T, slots if returns_the_view else None

    report = check(target, decode, sample(3, 50, 16), sample(2, 16), torch.tensor([130, 4]))
    assert _allocations(report) == 1  # the product's result


@on_devices
def test_attention_reads_the_cache_where_it_was_written(target):
    def decode(cache, new, at):
        cache.index_copy_(1, at, new)
        at += 1
        return new @ cache.mT

    report = check(target, decode, sample(3, 50, 16), sample(3, 1, 16), torch.tensor([30]))
    assert _allocations(report) == 0


def _swap(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)


def _old_value_is_returned(x, y):
    before = x * y
    x[3:5] = 0
    return before, x.sum(0)


@on_targets
@pytest.mark.parametrize(
    "update",
    [
        pytest.param(lambda x, y: x.copy_(x.T * y), id="transpose"),
        pytest.param(lambda x, y: x[1:].copy_(x[:-1] + y[1:]), id="shift"),
        pytest.param(lambda x, y: x.sub_(x[0] * y), id="first_row"),
        pytest.param(lambda x, y: x.sub_(x.amax(0) * y), id="column_maximum"),
        _swap,
        _old_value_is_returned,
    ],
)
def test_an_update_overwrites_nothing_that_is_still_to_be_read(target, update):
    check(target, update, sample(40, 40).round(), sample(40, 40, seed=1).round(), exact=True)


@pytest.mark.parametrize("compiler", [meshfuse.jit, functools.partial(torch.compile, backend=meshfuse.backend)])
@pytest.mark.parametrize("step", [1, 2])
def test_a_returned_view_of_an_updated_argument_starts_where_eagers_does(compiler, step):
    compiled = compiler(lambda x: x.mul_(2)[x.shape[0] // 2 :])
    for length in (16, 48, 20):  # the second has a symbolic size
        x = sample(3 + length * step)[3::step].detach()
        assert compiled(x).is_set_to(x[length // 2 :])
    torch.compiler.reset()


def test_an_update_through_a_view_whose_sizes_only_a_guard_relates_to_the_arguments():
    def update(x):
        pairs = x.unflatten(0, (-1, 2))
        pairs[::2, 1] = 1
        return pairs[1:], x.flatten() + 1

    compiled = meshfuse.jit(update)
    for rows in (12, 8, 14):
        x, expected = sample(rows, 3), sample(rows, 3)
        torch.testing.assert_close((compiled(x), x), (update(expected), expected), rtol=0, atol=0)


@on_devices
@over_dtypes(torch.float32, torch.bfloat16)
def test_foreach_ops(target, dtype):
    def step(xs, ys):
        torch._foreach_mul_(xs, [0.5, 0.25])
        torch._foreach_addcmul_(xs, ys, ys, value=0.125)
        torch._foreach_clamp_min_(ys, 1)
        return torch._foreach_div(xs, torch._foreach_sqrt(ys)), torch._foreach_norm(ys)

    lists = [[sample(*shape, dtype=dtype, seed=seed).round() for shape in ((7, 9), (33,))] for seed in (0, 1)]
    check(target, step, *lists)


@pytest.fixture
def reports(monkeypatch):
    """Of each graph that is compiled during the test."""
    made, wait = [], CompiledGraph.wait
    monkeypatch.setattr(CompiledGraph, "wait", lambda graph: (made.append(graph.report()), wait(graph)))
    yield made
    torch.compiler.reset()


@on_devices
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [(torch.optim.AdamW, {}), (torch.optim.SGD, {"momentum": 0.9}), (torch.optim.RMSprop, {})],
    ids=["AdamW", "SGD", "RMSprop"],
)
def test_optimizers_step_in_place(target, optimizer, options, reports):
    ours = [sample(*shape).to(device_of(target)).requires_grad_() for shape in ((7, 9), (33,))]
    eagers = copy.deepcopy(ours)
    our_optimizer, eagers_optimizer = (optimizer(each, lr=0.01, foreach=True, **options) for each in (ours, eagers))
    step = torch.compile(our_optimizer.step, backend=meshfuse.backend)
    for seed in range(3):
        for parameter in ours + eagers:
            parameter.grad = sample(*parameter.shape, seed=seed).to(parameter.device)
        step()
        eagers_optimizer.step()
    torch.testing.assert_close(ours, eagers)
    assert reports[-1].kernels and reports[-1].fallbacks == []
    assert not any(f"empty_{ours[0].device.type}({shape}" in reports[-1].host_program for shape in ("(7, 9)", "(33,)"))
