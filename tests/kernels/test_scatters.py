"""Scatters that accumulate: their numbers, their errors, and that they repeat."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, device_of, generating_for, on_every_processor, on_targets

import meshfuse


def whole(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def indices(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(high))


def skewed(high, count):
    """Most are one of two values."""
    index = indices(high, count)
    return torch.where(indices(10, count) < 8, index % 2 * (high // 2), index)


@on_every_processor
@pytest.mark.parametrize("rows, count, features", [(7, 5, 3), (20, 300, 16), (50, 5000, 4)])
def test_rows_are_added_with_their_prologue(target, rows, count, features):
    def gather_scale_add(x, source, goal):
        return x.index_add(0, goal, x[source] * 2, alpha=3) + 1

    check(target, gather_scale_add, whole(rows, features), indices(rows, count), skewed(rows, count), exact=True)


@on_targets
@pytest.mark.parametrize("count", [6, 90])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_any_dim_with_an_index_for_each_element(target, dim, count):
    shape = [3, 4, 5]
    shape[dim] = count
    x, source = whole(5, 5, 6).requires_grad_(), whole(*shape).requires_grad_()
    check(target, lambda x, index, source: x.scatter_add(dim, index, source), x, indices(5, *shape), source, exact=True)


@on_targets
@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
@pytest.mark.parametrize("dtype, include_self", [(torch.float32, False), (torch.int64, True), (torch.int32, False)])
def test_each_reduction(target, reduce, dtype, include_self):
    def reduced(x, index, source):
        return x.scatter_reduce(0, index[:, None].expand(-1, 4), source, reduce, include_self=include_self)

    check(target, reduced, whole(30, 4, dtype=dtype), indices(30, 40), whole(40, 4, dtype=dtype))


@on_targets
def test_index_put_with_several_indices_from_the_end(target):
    def put(x, rows, columns, values):
        return x.index_put((rows, columns), values, accumulate=True)

    check(target, put, whole(6, 7, 2), indices(12, 50) - 6, indices(7, 1), whole(50, 2), exact=True)


@on_targets
@pytest.mark.parametrize("dim, shape", [(1, (3, 200)), (0, (200, 3)), (1, (2, 5000))])
def test_a_few_values_go_to_each_long_row(target, dim, shape):
    x = whole(*(25_000 if each == dim else extent for each, extent in enumerate(shape)))
    places = skewed(25_000, shape[0] * shape[1]).view(shape)
    check(target, lambda x, *rest: (x * 2).scatter_add(dim, *rest), x, places, whole(*shape), exact=True)


@on_targets
def test_a_sparse_16_bit_gradient_rounds_once(target):
    def spread(places, values):
        return values.new_zeros(3, 9000).scatter_add(1, places, values)

    device, places = device_of(target), skewed(9000, 3000).view(3, 1000)
    values = whole(3, 1000, dtype=torch.bfloat16).abs()
    with generating_for(target):
        actual = meshfuse.jit(spread)(places.to(device), values.to(device))
    assert torch.equal(actual.cpu(), spread(places, values.float()).bfloat16())


@pytest.mark.parametrize("count, sorts", [(4096, 0), (4097, 1)])
def test_scatters_by_the_same_indices_share_a_library_sort_and_few_need_none(count, sorts):
    def twice(x, index, values):
        return x.index_add(0, index, values - x.index_reduce(0, index, values, "amax")[index])

    report = check("shim", twice, whole(50, 4), skewed(50, count), whole(count, 4), exact=True)
    assert report.library_calls == ["aten.sort.stable"] * sorts
    assert all("index" in kernel.name for kernel in report.kernels)


@on_targets
@pytest.mark.parametrize("count", [4, 200, 5000])
def test_in_place_touches_only_its_rows(target, count):
    table, index, values = whole(200_000, 8), skewed(200_000, count), whole(count, 8)
    report = check(target, lambda table, *rest: table.index_add_(0, *rest)[0].sum(), table, index, values, exact=True)
    assert sum(kernel.nbytes for kernel in report.kernels) < table.nbytes


@on_targets
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("places", [lambda i, j: i * 4 + j, lambda i, j: i // 4 + j * 0], ids=["overlap", "repeat"])
def test_computed_indices_may_collide_too(target, places, dtype):
    def add_frames(frames):
        frame, sample = (torch.arange(extent, device=frames.device) for extent in frames.shape)
        return frames.new_zeros(48).scatter_add(0, places(frame[:, None], sample).flatten(), frames.flatten())

    frames = whole(2, 8, dtype=dtype)
    (*_, kernel) = check(target, add_frames, frames, exact=True).kernels
    assert target == "cpu" or ("atomic" in kernel.text if dtype == torch.int64 else "< 16;" in kernel.text)


@on_targets
def test_in_place_reads_its_own_old_rows(target):
    check(target, lambda x, index: x.index_add_(0, index, x.flip(0)), whole(9, 4), indices(9, 9), exact=True)


@on_targets
@pytest.mark.parametrize("options", [{}, {"padding_idx": 0}, {"scale_grad_by_freq": True}], ids=str)
def test_the_gradient_of_an_embedding(target, options):
    weight = whole(30, 8, dtype=torch.float64).requires_grad_()
    check(target, lambda weight, ids: F.embedding(ids, weight, **options), weight, skewed(30, 200).view(4, 50))


@on_targets
def test_a_16_bit_gradient_rounds_once(target):
    device = device_of(target)
    weight, ids = (
        torch.zeros(2, 8, dtype=torch.bfloat16, device=device, requires_grad=True),
        indices(1, 1024).to(device),
    )
    with generating_for(target):
        meshfuse.jit(F.embedding)(ids, weight).sum().backward()
    assert weight.grad[:, 0].tolist() == [1024, 0]


@on_targets
def test_the_gradients_of_indexing(target):
    x = whole(8, 30, dtype=torch.float64).requires_grad_()
    check(target, lambda x, i: (x[:, i[0]], x.gather(1, i), x.index_select(1, i[1])), x, indices(30, 8, 25))


@on_targets
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 3, "include_last_offset": True}], ids=str)
def test_bags(target, mode, options):
    weight, offsets = torch.randn(12, 6, requires_grad=True), torch.tensor([0, 0, 3, 4, 20, 40])
    check(
        target,
        lambda w, *rest: F.embedding_bag(rest[0], w, rest[1], mode=mode, **options),
        weight,
        indices(12, 40),
        offsets,
    )


@on_targets
def test_weighted_bags(target):
    def bags(weight, ids, scales):
        return F.embedding_bag(ids, weight, mode="sum", per_sample_weights=scales)

    check(
        target, bags, torch.randn(12, 8, requires_grad=True), indices(12, 5, 7), torch.randn(5, 7, requires_grad=True)
    )


@on_targets
@pytest.mark.parametrize("count, ends", [(500, (-2, 2)), (500, (0, 0)), (70_000, (-3, 3))])
def test_a_histogram(target, count, ends):
    report = check(target, lambda x: torch.histc(x, 6, *ends), whole(count), exact=True)
    assert target == "cpu" or any("atomic" in kernel.text for kernel in report.kernels)


@on_targets
@pytest.mark.parametrize("minlength", [0, 50])
def test_bincount(target, minlength):
    check(target, lambda x, w: (x.bincount(minlength=minlength), x.bincount(w)), indices(20, 99), whole(99), exact=True)


BAD = {
    "index_add": lambda x, i: x.index_add_(0, i, x[:2].clone()),
    "scatter_add": lambda x, i: x.scatter_add_(0, i, x[:2].clone()),
    "index_put": lambda x, i: x.index_put_((i * 2,), x[:2].clone(), accumulate=True),
}


@pytest.mark.parametrize("name", BAD)
@pytest.mark.parametrize("bad", [-3, 4])
def test_a_bad_index_raises_and_writes_nowhere(name, bad):
    x = torch.ones(4)
    with pytest.raises(IndexError):
        meshfuse.jit(BAD[name])(x, torch.tensor([bad, bad]))
    assert x.tolist() == [1] * 4


def test_bad_offsets_and_negative_counts_raise():
    with pytest.raises(RuntimeError, match="offsets"):
        meshfuse.jit(F.embedding_bag)(indices(3, 5), torch.ones(3, 2), torch.tensor([0, 9]))
    with pytest.raises(RuntimeError, match="non-negative"):
        meshfuse.jit(torch.bincount)(torch.tensor([1, -1]))


@on_targets
def test_sums_repeat_bit_for_bit_at_any_size(target):
    device = device_of(target)
    torch.compiler.reset()  # or the code of another target would be used again
    with generating_for(target):
        add = torch.compile(
            lambda x, index, values: x.index_add(0, index, values), backend=meshfuse.backend, dynamic=True
        )
        for count in (3, 3000):
            arguments = [x.to(device) for x in (torch.zeros(9, 4), skewed(9, count), torch.randn(count, 4))]
            assert torch.equal(add(*arguments), add(*arguments))
            torch.testing.assert_close(add(*arguments), arguments[0].index_add(0, *arguments[1:]), rtol=1e-4, atol=1e-3)
