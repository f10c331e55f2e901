"""Every schedule of both targets, at sizes that reach it and at the awkward ones beside them."""

import re

import pytest
import torch
import torch.nn.functional as F
from harness import AVX2, GPU, check, device_of, generating_for, on_every_processor, on_targets

import meshfuse


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def whole_numbers(*shape, dtype=torch.float32):
    """Their sums are exact in any order, so a single element dropped or counted twice shows."""
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@on_every_processor
@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (16, 64), (37, 197), (301, 3), (9, 16400), (11, 1001), (3, 16403)])
def test_maps(target, shape):
    def function(x, row, column):
        return x * row + column, (x > row).to(torch.int8)

    rows, columns = shape
    for dtype in (torch.float32, torch.bfloat16):
        operands = randn(*shape, dtype=dtype), randn(columns, dtype=dtype), randn(rows, 1, dtype=dtype)
        assert len(check(target, function, *operands, exact=True).kernels) == 1


@on_every_processor
@pytest.mark.parametrize("shape", [(2, 64, 128), (3, 37, 53), (1, 12, 300), (2, 270, 67)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_transposes(target, shape, dtype):
    x, y = randn(*shape, dtype=dtype), randn(shape[0], shape[2], shape[1], dtype=dtype)
    report = check(target, lambda x, y: x + y.mT, x, y, exact=True)
    assert "transpos" in report.kernels[0].schedule


@pytest.fixture
def two_threads():
    """The CPU cuts work by the number of threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def assert_reached(kernel, target, on_cpu, on_shim):
    """A real GPU's schedule depends on its size, so nothing is asked of it."""
    if pattern := {"cpu": on_cpu, "shim": on_shim}.get(target):
        assert re.fullmatch(pattern, kernel.schedule), kernel.schedule


WHOLE_ROWS = "rows, one thread to a row"
# For each shape, the schedule of its sums on the CPU and on the shim.
ROWS = {
    (70, 3): ("a map.*", "a map.*"),
    (33, 8): ("a map.*", "rows in registers, 1 threads.* vector"),
    (9, 100): (WHOLE_ROWS, "rows in registers.* 4 elements to a vector, staged in shared memory"),
    (6, 197): (WHOLE_ROWS, "rows in registers.* 1 elements to a vector, staged in shared memory"),
    (5, 768): (WHOLE_ROWS, "rows in registers.* vector"),
    (3, 4099): (WHOLE_ROWS, "rows in registers.* ends peeled"),
    (20, 9000): (WHOLE_ROWS, "rows in registers.* vector"),
    (2, 40001): (WHOLE_ROWS, "rows read again.* ends peeled, cut into .*, then a map.*"),
    (1, 300000): ("rows.* cut into .*", "rows read again.* cut into .*, then rows in registers.*"),
}


@on_targets
@pytest.mark.parametrize("shape", ROWS)
def test_row_sums(target, shape, two_threads):
    def function(x, weight):
        y = x * weight
        return y.float().sum(-1), y.argmax(-1), y

    operands = (whole_numbers(*extents, dtype=torch.bfloat16) for extents in (shape, shape[1:]))
    (kernel,) = check(target, function, *operands, exact=True).kernels
    assert_reached(kernel, target, *ROWS[shape])


@on_every_processor
@pytest.mark.parametrize("shape", ROWS)
def test_softmax(target, shape):
    x = randn(*shape) * 3
    x[0, : shape[1] // 2] = -torch.inf
    # With AVX2, eager's own float32 sum of the longest row is off by more than the tolerance.
    assert len(check(target, lambda x: x.softmax(-1), x, in_float64=True, rtol=1e-5, atol=0).kernels) == 1


@pytest.mark.parametrize("target", ["cpu", AVX2, "portable"])
@pytest.mark.parametrize("length", [4097, 50257])
def test_large_misaligned_results_are_peeled_and_stored_past_the_cache(target, length):
    x, weight = whole_numbers(2**22 // length + 1, length), whole_numbers(length)
    for function, exact in [
        (torch.add, True),
        (lambda x, weight: x - (x * weight).sum(-1, keepdim=True), True),
        (lambda x, weight: (x + weight).softmax(-1), False),
    ]:
        (kernel,) = check(target, function, x, weight, exact=exact).kernels
        assert "ends peeled" in kernel.schedule
        assert "!nontemporal" in kernel.source


@pytest.mark.parametrize("shape", [(19, 17), (17, 197), (18, 4099), (17, 8193)])
def test_peeling_visits_each_element_once_at_every_alignment(shape):
    x = whole_numbers(*shape, dtype=torch.bfloat16)
    for function in (lambda x: x + x[0], lambda x: (x + 1, x.float().sum(-1), x.argmax(-1))):
        (kernel,) = check("non-temporal", function, x, exact=True).kernels
        assert "ends peeled" in kernel.schedule


@pytest.mark.parametrize(
    "length, dtype, is_kept",
    [(2**18, torch.float32, True), (2**18 + 1, torch.float32, False), (2**18, torch.float64, False)],
)
def test_a_long_row_keeps_its_exponentials_while_they_fit_the_stack(length, dtype, is_kept):
    x = randn(torch.get_num_threads(), length, dtype=dtype)
    (kernel,) = check("cpu", lambda x: x.softmax(-1), x, rtol=2e-5, atol=0).kernels
    assert ("kept" in kernel.schedule) == is_kept


@on_targets
@pytest.mark.parametrize("shape", [(130, 4), (37, 64), (300, 200), (21, 197), (40, 4096), (9, 2304), (5, 40000)])
def test_layer_norm_with_both_kinds_of_gradient(target, shape):
    operands = [randn(*extents).double().requires_grad_() for extents in (shape, shape[1:], (1, shape[1]))]
    report = check(target, lambda x, w, b: F.layer_norm(x + 3, shape[1:], w, b[0]), *operands)
    assert len(report.kernels) == len(report.backward.kernels) == 1


def centre_and_sum_both_ways(x, weight):
    y = x * weight
    centred = y - y.amax(-1, keepdim=True)
    return centred, y.float().sum(-1), centred.float().sum(0)


@pytest.mark.parametrize("target", ["shim", GPU])
@pytest.mark.parametrize(
    "shape, dtype",
    [
        ((3, 49), torch.bfloat16),
        ((531, 127), torch.bfloat16),
        ((256, 198), torch.float32),
        ((43, 577), torch.float32),
        ((19, 4099), torch.bfloat16),
    ],
)
def test_misaligned_rows_carry_their_columns_in_whole_vectors(target, shape, dtype):
    operands = whole_numbers(*shape, dtype=dtype), whole_numbers(shape[1], dtype=dtype)
    (kernel,) = check(target, centre_and_sum_both_ways, *operands, exact=True).kernels
    assert "ends peeled, column sums carried" in kernel.schedule


@pytest.mark.parametrize("target", ["shim", GPU])
@pytest.mark.parametrize("length", [3, 17, 50])
def test_rows_too_short_to_peel_carry_their_columns_in_narrow_vectors(target, length):
    operands = whole_numbers(701, length, dtype=torch.bfloat16), whole_numbers(length, dtype=torch.bfloat16)
    (kernel,) = check(target, centre_and_sum_both_ways, *operands, exact=True).kernels
    assert "to a vector, column sums carried" in kernel.schedule


WHOLE_COLUMNS = "columns, one thread to a tile"
COLUMNS = {
    (1, 5000, 3): (WHOLE_COLUMNS, "columns, .* cut into .*"),
    (1, 2, 4099): ("a map.*", "a map.*"),
    (1, 700, 256): ("columns.* cut into .*, then a map.*", "columns, .* cut into .*"),
    (6, 33, 40): (WHOLE_COLUMNS, "columns in registers.* 2 elements to a vector"),
    (3, 1000, 7): (WHOLE_COLUMNS, "columns in registers.* 1 elements to a vector"),
    (1, 130, 2100): (WHOLE_COLUMNS, "columns in registers.* 2 elements to a vector"),
    (2, 1024, 21): ("columns.* cut into .*, then a map.*", "columns in registers.* 1 elements to a vector"),
}


@on_targets
@pytest.mark.parametrize("shape", COLUMNS)
def test_columns(target, shape, two_threads):
    def function(x):
        return x.sum(1), x.argmin(1), x - x.amax(1, keepdim=True)

    (kernel,) = check(target, function, whole_numbers(*shape), exact=True).kernels
    assert_reached(kernel, target, *COLUMNS[shape])
    check(target, lambda x: (x.softmax(1), x.var(1)), randn(*shape).double() + 100)


@on_targets
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(2, 20, 16, 16), (17, 12, 7, 7)])
def test_image_norms(target, layout, shape):
    def function(x, weight, bias):
        grouped = F.silu(F.group_norm(x, 4, weight, bias))
        return grouped, F.batch_norm(x, None, None, weight, bias, training=True).relu()

    x = randn(*shape).double().contiguous(memory_format=layout)
    check(
        target, function, *(t.requires_grad_() for t in (x, randn(shape[1]).double(), randn(1, shape[1])[0].double()))
    )


@on_targets
@pytest.mark.parametrize("offset", [1, 3, 8])
def test_inputs_that_start_anywhere(target, offset):
    def function(x, y):
        x.add_(y)
        return x[:, 1:].float().sum(-1), y[:, 2:] * 2

    x, y = (whole_numbers(2000 + extra, dtype=torch.float16)[offset : offset + 1600].view(4, 400) for extra in (0, 1))
    check(target, function, x, y, exact=True)


@on_targets
def test_one_program_serves_every_size(target):
    def function(x, weight):
        y = F.layer_norm(x * weight, x.shape[-1:], weight)
        return y.softmax(-1), x.sum(0), x.mT.contiguous()

    device = device_of(target)
    torch.compiler.reset()
    with generating_for(target):
        compiled = torch.compile(function, backend=meshfuse.backend, dynamic=True, fullgraph=True)
        for shape in [(5, 64), (40, 33), (3, 2), (7, 1024), (300, 130), (2, 9001), (2, 40000)]:
            operands = [t.double().to(device).requires_grad_() for t in (randn(*shape), randn(shape[1]))]
            actual, expected = compiled(*operands), function(*operands)
            torch.testing.assert_close(actual, expected)
            seeds = [torch.randn_like(result) for result in expected]
            torch.testing.assert_close(
                *(torch.autograd.grad(results, operands, seeds) for results in (actual, expected))
            )


@on_every_processor
@pytest.mark.parametrize("rows", [1, 37, 256])
@pytest.mark.parametrize("length", [2, 3, 7])
def test_tiny_rows_become_a_map(target, rows, length):
    def function(x):
        return x - x.amax(-1, keepdim=True), x.argmin(-1), x.float().sum(-1)

    (kernel,) = check(target, function, whole_numbers(rows, length, dtype=torch.bfloat16), exact=True).kernels
    assert "a map" in kernel.schedule


@on_every_processor
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64])
def test_interleaved_accesses(target, dtype):
    def swap_pairs(x):
        return torch.stack((x[..., 1::2], x[..., ::2] + 1), -1).flatten(-2)

    image = whole_numbers(2, 9, 16, 3).abs().to(dtype)
    check(target, swap_pairs, whole_numbers(5, 70).abs().to(dtype), exact=True)
    check(target, lambda x: x.permute(0, 3, 1, 2).contiguous(), image, exact=True)
    check(target, lambda x: x.permute(0, 2, 3, 1).contiguous(), image.permute(0, 3, 1, 2).contiguous(), exact=True)


@on_targets
@pytest.mark.parametrize("shape", [(1, 9), (301, 17), (256, 50), (35, 197)])
def test_short_misaligned_rows_in_place(target, shape):
    def function(x, y, weight):
        x.sub_((x * weight + y).amax(-1, keepdim=True))
        return (y > x.amin(-1, keepdim=True)), x.float().sum(-1)

    operands = whole_numbers(*shape, dtype=torch.float16), whole_numbers(*shape), whole_numbers(shape[1])
    check(target, function, *operands, exact=True)


@on_targets
@pytest.mark.parametrize("shape", [(64, 128), (37, 70)])
def test_a_map_that_stores_in_two_layouts(target, shape):
    def function(x, y):
        z = x * y.mT
        return z, (z + 1).mT.contiguous()

    assert len(check(target, function, randn(*shape), randn(*shape[::-1]), exact=True).kernels) == 1


@on_targets
@pytest.mark.parametrize(
    "length, bias_rows, is_staged", [(65, 1, True), (129, 1, False), (145, 1, True), (49, 7, True), (145, 7, False)]
)
def test_odd_rows_are_not_staged_into_the_same_banks_or_beside_a_shared_bias(target, length, bias_rows, is_staged):
    def function(x, bias):
        return x + bias - (x + bias).amax(-1, keepdim=True)

    operands = (whole_numbers(*shape, length, dtype=torch.bfloat16) for shape in [(5, 7), (bias_rows,)])
    (kernel,) = check(target, function, *operands, exact=True).kernels
    assert target == "cpu" or ("staged" in kernel.schedule) == is_staged


@on_targets
def test_a_reduction_over_two_layouts_transposes_first(target):
    x, y = whole_numbers(512, 520), whole_numbers(520, 512)
    (kernel,) = check(target, lambda x, y: (x * y.mT).sum(-1), x, y, exact=True).kernels
    assert "transpos" in kernel.schedule


@on_targets
def test_a_reduction_that_stores_against_the_grain_transposes_last(target):
    def function(x, y, z):
        total = x + y + z
        return torch.empty_like(x.mT, memory_format=torch.contiguous_format).mT.copy_(total), total.sum(-1)

    report = check(target, function, *(whole_numbers(512, 520) + n for n in range(3)), exact=True)
    assert any("transpos" in kernel.schedule for kernel in report.kernels)


@on_targets
def test_a_sum_down_columns_reads_one_tensor_against_the_grain(target):
    x, y = whole_numbers(4, 1030, 64), whole_numbers(4, 64, 1030)
    (kernel,) = check(target, lambda x, y, z: (x * y.mT * z).sum(1), x, y, x + 1, exact=True).kernels
    assert ("transpos" in kernel.schedule) == (target == "cpu")


@on_targets
def test_a_value_of_a_column_keeps_its_axes_beside_one_of_each_sample_and_group(target):
    def function(x, of_group, of_channel):
        total = (x * of_group * of_channel).sum((0, 1))
        return total * of_channel

    operands = whole_numbers(4, 400, 32, 5), whole_numbers(4, 1, 32, 1), whole_numbers(32, 5)
    check(target, function, *operands, exact=True)


def test_a_cpu_computes_what_is_the_same_down_a_column_in_a_loop_of_its_own():
    (kernel,) = check("cpu", lambda x: x / x.square().sum(0).sqrt(), randn(40, 100)).kernels
    blocks = re.split(r"^\S+:$", kernel.source.partition("define")[2], flags=re.MULTILINE)
    with_roots = [block for block in blocks if "@llvm.sqrt" in block]
    assert with_roots and not any("fdiv" in block for block in with_roots)


@on_targets
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_half_rounds_to_float8_as_in_eager(target, dtype):
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    check(target, lambda x: x.float().to(dtype).float(), halves, exact=True)


@on_targets
def test_a_loss_shares_the_kernel_of_its_softmax(target):
    report = check(target, lambda x, y: (x.log_softmax(-1) * y).sum(), randn(30, 500).double(), randn(30, 500).double())
    assert report.kernels[1].nbytes == 31 * 8


@on_targets
def test_rows_of_several_short_runs(target):
    check(target, lambda x: x.sum((0, 2)), whole_numbers(6, 300, 10), exact=True)


@on_every_processor
@pytest.mark.parametrize("length", [17, 25, 31])
@pytest.mark.parametrize("source", [torch.int16, torch.int32, torch.int64, torch.float32])
def test_a_narrowed_tail_leaves_its_neighbours_alone(target, length, source):
    def function(x, *results):
        for result in results:
            result[:, :length] = x

    dtypes = torch.bool, torch.int8, torch.int16, torch.int32, torch.bfloat16, torch.float16
    results = [torch.full((3, 40), -1).to(dtype) for dtype in dtypes]
    check(target, function, whole_numbers(3, length, dtype=source), *results, exact=True)


@pytest.mark.parametrize("rows", [2, 3])
def test_a_reduction_that_becomes_a_map_stores_only_aligned_results_past_the_cache(rows):
    def function(x, result):
        result.copy_(x.sum(0))

    check("non-temporal", function, whole_numbers(rows, 640), torch.zeros(641)[1:], exact=True)


@on_every_processor
@pytest.mark.parametrize(("group", "pixels"), [(3, 40), (5, 35), (16, 70)])
def test_a_transpose_takes_the_axes_that_only_small_operands_tell_apart_as_one(target, group, pixels):
    def to_tokens(x, scale):
        return (x.unflatten(1, (8, group)) * scale).flatten(1, 2).mT.contiguous()

    x, scale = randn(2, 8 * group, pixels, dtype=torch.bfloat16), randn(2, 8, 1, 1, dtype=torch.bfloat16)
    (kernel,) = check(target, to_tokens, x, scale, exact=True).kernels
    assert "transpos" in kernel.schedule


@on_targets
def test_transposes_with_whole_vectors_on_one_side_alone(target):
    x = randn(2, 67, 72, dtype=torch.float16)
    (kernel,) = check(target, lambda x, y: y + x.mT, x.mT.contiguous(), x, exact=True).kernels
    (back,) = check(target, lambda x, y: y + x.mT, x, x.mT.contiguous(), exact=True).kernels
    assert "transpos" in kernel.schedule and "transpos" in back.schedule


@pytest.mark.parametrize("target", ["shim", GPU])
def test_a_long_row_keeps_the_values_that_are_costly_to_compute_again(target):
    def function(x):
        costly = (x.square() + 1).log().tanh().erf().sin() + x.cos()
        return costly * x / costly.square().sum(-1, keepdim=True)

    (kernel,) = check(target, function, randn(3, 20011)).kernels
    assert "shared memory" in kernel.schedule and "costly values kept" in kernel.schedule


@pytest.mark.parametrize("target", ["shim", GPU])
def test_a_cluster_reads_a_long_and_costly_row_again(target):
    def entropy(x):
        logarithms = (5 * x.tanh()).log_softmax(-1)
        return (logarithms.exp() * logarithms).sum(-1)

    (kernel,) = check(target, entropy, randn(8 if target == "shim" else 140, 70001), in_float64=True).kernels
    assert "read again" in kernel.schedule and "cluster" in kernel.schedule
