"""Large products on Hopper: their tiles and tails, what fuses into them, and when the library is kept."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import GPU, check, compilations, device_of, generating_for

import meshfuse
from meshfuse.passes import large_products as candidates
from meshfuse.passes import padding
from meshfuse.targets.cuda.planning import large_products, tilings
from meshfuse.targets.cuda.planning.product_costs import HopperCosts
from meshfuse.targets.cuda.schedules import Shared, Tiling

pytest.importorskip("cuda.bindings")
HALF, BRAIN = torch.float16, torch.bfloat16
on_hopper = pytest.mark.parametrize("target", ["shim-hopper", GPU])


def small(*shape, dtype=BRAIN):
    """Sums of their products are exact in any order, even in 16 bits, so a term that is dropped or repeated shows."""
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@pytest.fixture(autouse=True)
def needs_hopper(request):
    if request.node.get_closest_marker("gpu") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")


@pytest.fixture
def always(monkeypatch):
    """Products are generated, with all that can be fused, however small they are."""
    monkeypatch.setattr(HopperCosts, "library", lambda *_: 1e3)
    monkeypatch.setattr(HopperCosts, "apart", lambda *_: 1e3)


@pytest.fixture
def use(monkeypatch, always):
    return lambda tiling: monkeypatch.setattr(large_products, "ranked_tilings", lambda *_: [(0, tiling)])


def schedules(report):
    return [kernel.schedule for each in (report, report.backward) if each for kernel in each.kernels]


def check_products(target, function, *arguments, kernels=1, **tolerances):
    """Eager runs on the CPU, because racecheck crashes in the library's 16-bit matmuls."""
    report = check(target, function, *arguments, exact=not tolerances, eager_on="cpu", **tolerances)
    assert report.library_calls == [] and not (report.backward and report.backward.library_calls)
    assert len(schedules(report)) == kernels, schedules(report)
    assert any("large product" in schedule for schedule in schedules(report))
    return report


def matmul(left, right):
    return left @ right


def matrix(rows, columns, is_transposed, dtype=BRAIN):
    """Its rows start aligned, and NaNs lie between them."""
    rows, columns = (columns, rows) if is_transposed else (rows, columns)
    values = F.pad(small(rows, columns, dtype=dtype), (0, -columns % 8), value=math.nan)[:, :columns]
    return values.T if is_transposed else values


EACH_SHAPE = [
    (Tiling(*shape, list(Shared)[number % 3]), number % 2 == 1, number // 2 % 2 == 1)
    for number, shape in enumerate(tilings.SHAPES)
]


@on_hopper
@pytest.mark.parametrize("tiling, left_is_transposed, right_is_transposed", EACH_SHAPE, ids=str)
def test_each_tile_with_tails_on_every_side(target, use, tiling, left_is_transposed, right_is_transposed):
    use(tiling)
    operands = matrix(523, 150, left_is_transposed), matrix(150, 392, right_is_transposed)
    assert schedules(check_products(target, matmul, *operands)) == [str(tiling)]


@pytest.mark.gpu
@pytest.mark.parametrize("shared", Shared)
@pytest.mark.parametrize("left_is_transposed", [False, True])
@pytest.mark.parametrize("right_is_transposed", [False, True])
@pytest.mark.parametrize("takes_turns", [False, True])
def test_many_tiles_to_a_block(use, shared, left_is_transposed, right_is_transposed, takes_turns):
    use(Tiling(128, 192, takes_turns, shared))
    check_products("cuda", matmul, matrix(4999, 200, left_is_transposed), matrix(200, 3000, right_is_transposed))


@on_hopper
def test_float16_and_a_result_whose_rows_are_misaligned(target, always):
    check_products(target, F.linear, matrix(130, 72, False, HALF), matrix(141, 72, False, HALF), small(141, dtype=HALF))


@on_hopper
@pytest.mark.parametrize(
    "left",
    [
        small(130, 75),
        small(130, 81)[:, 1:76],
        small(130 * 80 + 1)[1:].view(130, 80)[:, :75],
        small(1, 75).expand(130, 75),
    ],
    ids=["odd rows", "odd offset", "misaligned pointer", "expanded"],
)
def test_an_operand_that_tma_cannot_address_is_copied(target, always, left):
    check_products(target, matmul, left, small(75, 136))


@on_hopper
def test_batches(target, always):
    def function(x, y, shared, addend):
        return torch.baddbmm(addend, x, y.mT, alpha=2, beta=0.5), torch.bmm(shared.expand(3, -1, -1), x)

    x = small(70, 3, 72).transpose(0, 1)
    check_products(target, function, x, small(3, 80, 72), matrix(90, 70, False), small(3, 70, 80), kernels=2)


@on_hopper
def test_pieces_of_the_depth_are_added_before_the_epilogue(target, use):
    use(Tiling(128, 64, False, Shared.NEITHER, pieces=3))
    function = lambda x, w, b: F.linear(x, w, b).relu()  # noqa: E731
    report = check_products(target, function, small(100, 456), small(72, 456), small(72))
    assert "cut into 3 pieces" in schedules(report)[0]


def rows_columns_and_tiles(x, w, b, row, tile):
    y = F.linear(x, w, b)
    return y, (y * row + tile).relu() * b, y.float() > tile


def two_weights(x, w, b, row, tile):
    return F.linear(x, w, b).relu() * F.linear(x, w.flip(0).contiguous()) + tile


def two_halves(x, w, b, row, tile):
    both = F.linear(x, w, b)
    gate, up = both.chunk(2, -1)
    return both, gate.relu() * up


def heads_first(x, w, b, row, tile):
    return F.linear(x, w).view(4, 35, 13, 16).permute(0, 2, 1, 3).contiguous()


def transposed(x, w, b, row, tile):
    return (F.linear(x, w) + tile).T.contiguous()


def in_place(x, w, b, row, tile):
    tile.add_(F.linear(x, w))


def column_sums(x, w, b, row, tile):
    y = F.linear(x, w) * tile
    return y, y.float().sum(0) * b


def row_statistics(x, w, b, row, tile):
    y = F.linear(x, w, b)
    return y.amax(1), y.float().square().sum(1), y.argmin(1)


EPILOGUES = {rows_columns_and_tiles: 1, two_weights: 2, two_halves: 1, heads_first: 1, transposed: 1, in_place: 1}
EPILOGUES |= {column_sums: 1, row_statistics: 1}


@on_hopper
@pytest.mark.parametrize("function", EPILOGUES)
@pytest.mark.parametrize("tiling", [Tiling(128, 64, True, Shared.RIGHT), Tiling(128, 64, False, Shared.LEFT)], ids=str)
def test_epilogues(target, use, function, tiling):
    use(tiling)
    operands = small(140, 72), small(208, 72), small(208), small(140, 1), small(140, 208)
    check_products(target, function, *operands, kernels=EPILOGUES[function])


@on_hopper
@pytest.mark.parametrize("function", [column_sums, row_statistics])
def test_reductions_of_an_odd_number_of_columns(target, always, function):
    check_products(target, function, small(140, 72), small(141, 72), small(141), small(140, 1), small(140, 141))


@on_hopper
def test_the_product_is_rounded_before_its_epilogue(target, always):
    x = torch.zeros(72, 72, dtype=BRAIN)
    x[:, 0], x[:, 1] = 256, 1
    check_products(target, lambda x, w: F.linear(x, w) - 256, x, torch.ones(72, 72, dtype=BRAIN))


@on_hopper
def test_a_product_does_not_overwrite_its_own_operand(target, always):
    check_products(target, lambda x, w: x.copy_(x @ w).sum(), small(200, 136), small(136, 136), kernels=2)


def trained(*tensors):
    return [tensor.requires_grad_() for tensor in tensors]


@on_hopper
def test_an_activations_derivative_and_a_bias_gradient_fuse_in_backward(target, always):
    def function(x, up, bias, down):
        return x + F.linear(F.gelu(F.linear(x, up, bias)), down)

    operands = trained(small(136, 72) / 4, small(144, 72) / 4, small(144), small(72, 144) / 8)
    check_products(target, function, *operands, kernels=6, atol=0.04, rtol=0.02)


@on_hopper
def test_both_halves_of_a_gates_gradient_fuse_in_backward(target, always):
    def function(x, both, down):
        gate, up = F.linear(x, both).chunk(2, -1)
        return F.linear(F.silu(gate) * up, down)

    operands = trained(small(136, 72) / 4, small(160, 72) / 4, small(72, 80) / 8)
    check_products(target, function, *operands, kernels=6, atol=0.02, rtol=0.02)


@on_hopper
def test_an_odd_vocabulary_needs_no_copies(target, always, monkeypatch):
    monkeypatch.setattr(padding, "_FEWEST_PRODUCTS", 0)
    monkeypatch.setattr(padding, "_PRODUCTS_PER_COPY", 0)

    def function(x, weight, labels):
        return F.cross_entropy(F.linear(x, weight).float(), labels, reduction="sum")

    operands = *trained(small(136, 72) / 4, small(203, 72) / 4), torch.arange(136)
    report = check(target, function, *operands, eager_on="cpu", atol=0.01, rtol=0.02)
    products = [schedule for schedule in schedules(report) if "large product" in schedule]
    assert len(products) == 3 and not any("then" in schedule for schedule in products)
    assert not any("copy" in kernel.name for kernel in report.kernels + report.backward.kernels)


@on_hopper
def test_rows_with_a_ragged_end_in_a_padded_result(target, monkeypatch):
    monkeypatch.setattr(padding, "_FEWEST_PRODUCTS", 0)
    monkeypatch.setattr(padding, "_PRODUCTS_PER_COPY", 0)
    check_products(target, lambda x, w: F.linear(x, w).float().cumsum(1), small(136, 72), small(203, 72), kernels=2)


def experts(x, order, weights, ends, scale):
    gate, up = torch._grouped_mm(x[order], weights.mT, offs=ends).chunk(2, -1)
    return torch.where(torch.arange(len(order), device=x.device)[:, None] < ends[-1], gate.relu() * up * scale, 0)


@on_hopper
@pytest.mark.parametrize("shared", [Shared.NEITHER, Shared.RIGHT])
@pytest.mark.parametrize("ends", [[0, 131, 131, 140, 400], [7, 8, 300, 333, 333]], ids=["all rows", "rows left over"])
def test_groups_gather_their_rows_and_take_an_epilogue(target, use, shared, ends):
    use(Tiling(128, 64, True, shared))
    order = torch.randperm(400, generator=torch.Generator().manual_seed(0))
    ends = torch.tensor(ends, dtype=torch.int32)
    check_products(target, experts, small(200, 136), order // 2, small(5, 176, 136), ends, small(400, 1))


@on_hopper
def test_symbolic_sizes_share_one_trace(target, always, monkeypatch):
    monkeypatch.setattr(candidates, "_SHORT_SIDE", 64)

    def function(x, weight, bias):
        y = F.linear(x, weight, bias).relu()
        return y, y.float().sum(0)

    jitted = torch.compile(function, backend=meshfuse.backend, dynamic=True)
    with generating_for(target), compilations() as made:
        for rows, columns, depth in [(130, 136, 72), (300, 77, 131), (129, 200, 80)]:
            operands = small(rows, depth), small(columns, depth), small(columns)
            results = jitted(*(x.to(device_of(target)) for x in operands))
            torch.testing.assert_close(results, function(*operands), rtol=0, atol=0, check_device=False)
        (compilation,) = made
        assert compilation.forward.report().library_calls == []


@on_hopper
def test_products_fill_a_loops_results(target, always):
    def function(x, up, down):
        return meshfuse.stream(F.linear(x, up), 0, 2), meshfuse.stream(F.linear(x.flip(0), down), 1, 2)

    check_products(target, function, small(200, 72), small(80, 72), small(160, 72), kernels=3)
