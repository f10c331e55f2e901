"""Products with few rows: that they are generated, what fuses into them, and their numbers."""

import re

import pytest
import torch
import torch.nn.functional as F
from harness import check, compilations, device_of, generating_for, on_every_processor, on_targets

import meshfuse

HALF, BRAIN = torch.float16, torch.bfloat16


def small(*shape, dtype=BRAIN):
    """Sums of their products are exact in float32 in any order, so a term that is dropped or repeated shows."""
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def codes(*shape, dtype=torch.uint8):
    info = torch.iinfo(dtype)
    return torch.randint(info.min, info.max + 1, shape, generator=torch.Generator().manual_seed(1)).to(dtype)


def scales(*shape, dtype=BRAIN):
    return (2.0 ** torch.randint(-3, 1, shape, generator=torch.Generator().manual_seed(2))).to(dtype)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def linear(x, weight, bias=None):
    """Eager on a GPU may add up the pieces of a 16-bit product in 16 bits, so its side computes in float32."""
    if torch.compiler.is_compiling():
        return F.linear(x, weight, bias)
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def check_products(target, function, *arguments, launches=1, exact=True, **tolerances):
    report = check(target, function, *arguments, exact=exact and not tolerances, **tolerances)
    assert report.library_calls == []
    assert len(report.kernels) == launches, [kernel.name for kernel in report.kernels]
    assert any("skinny" in kernel.schedule for kernel in report.kernels), report.kernels[-1].schedule
    return report


SIZES = [(1, 64, 256), (3, 37, 197), (8, 130, 1000), (16, 50, 72), (2, 24, 4100)]


@on_every_processor
@pytest.mark.parametrize("rows, columns, depth", SIZES)
@pytest.mark.parametrize("layout", ["along_depth", "along_columns"])
def test_any_sizes_in_either_layout(target, rows, columns, depth, layout):
    weight = small(columns, depth) if layout == "along_depth" else small(depth, columns).T
    check_products(target, linear, small(rows, depth), weight, small(columns))


@on_targets
@pytest.mark.parametrize("dtype", [HALF, torch.float32])
@pytest.mark.parametrize("rows", [1, 7])
def test_each_dtype(target, dtype, rows):
    def function(x, weight, other):
        return linear(x, weight), linear(x.flip(0), other.T)

    operands = small(rows, 200, dtype=dtype), small(48, 200, dtype=dtype), small(200, 64, dtype=dtype)
    check_products(target, function, *operands, launches=1)


FORMS = {
    "mv": (torch.mv, (40, 96), (96,)),
    "vector on the left": (torch.matmul, (96,), (96, 40)),
    "weight on the left": (torch.mm, (70, 96), (96, 3)),
    "bmm": (torch.bmm, (3, 2, 96), (3, 96, 40)),
    "broadcast batch": (torch.matmul, (2, 3, 1, 96), (3, 96, 40)),
    "scaled addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=2), (2, 40), (2, 96), (96, 40)),
    "baddbmm": (torch.baddbmm, (3, 1, 40), (3, 2, 96), (3, 96, 40)),
    "every other weight": (lambda x, weight: x @ weight[::2, ::2], (2, 96), (192, 80)),
    "misaligned": (lambda x, weight: x[:, 1:] @ weight[:, 1:].T, (2, 97), (40, 97)),
}


@on_targets
@pytest.mark.parametrize("form", FORMS)
def test_each_form(target, form):
    function, *shapes = FORMS[form]
    check_products(target, function, *(small(*shape, dtype=torch.float32) for shape in shapes))


@on_targets
def test_an_addend_that_is_scaled_by_zero_may_hold_nans(target):
    operands = torch.full((2, 40), torch.nan), small(2, 96).float(), small(96, 40).float()
    check_products(target, lambda c, a, b: torch.addmm(c, a, b, beta=0), *operands)


@on_targets
@pytest.mark.parametrize("shapes", [((70, 1), (1, 50)), ((300,), (300,))])
def test_outer_and_inner_products_are_a_map_and_a_sum(target, shapes):
    report = check(target, torch.matmul, *(small(*shape).float() for shape in shapes), exact=True)
    assert (len(report.kernels), report.library_calls) == (1, [])


@on_targets
def test_an_infinite_weight_stays_in_its_own_column(target):
    x, weight = small(2, 100).abs() + 1, small(37, 100)
    weight[-1, -1], weight[3, 0] = torch.inf, torch.nan
    check_products(target, linear, x, weight)


def nibbles(packed):
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2)


def fields(words, bits):
    shifts = torch.arange(0, 32 - bits + 1, bits, device=words.device, dtype=torch.int32)
    return (words[..., None] >> shifts) & (2**bits - 1)


# Each makes a weight of 40 x 256 from its stored tensors.
FORMATS = {
    "int8 by row": (lambda q, s: q.to(s.dtype) * s, codes(40, 256, dtype=torch.int8), scales(40, 1)),
    "uint8 less a zero point": (lambda q, s: (q.to(s.dtype) - 100) * s, codes(40, 256), scales(40, 1)),
    "int4 in bytes": (lambda q, s: (nibbles(q).to(s.dtype) - 8) * s, codes(40, 4, 32), scales(40, 4, 1)),
    "int4 in halves of a group": (
        lambda q, s: (torch.cat((q & 15, q >> 4), -1).to(torch.int8) - 8).to(s.dtype) * s,
        codes(40, 2, 64),
        scales(40, 2, 1),
    ),
    "signed nibbles": (
        lambda q, s: torch.stack(((q << 4) >> 4, q >> 4), -1).flatten(1).to(s.dtype) * s,
        codes(40, 128, dtype=torch.int8),
        scales(40, 1),
    ),
    "nibbles with the sign flipped": (
        lambda q, s: ((nibbles(q).to(torch.int32) ^ 8) - 8).to(s.dtype) * s,
        codes(40, 128),
        scales(40, 1),
    ),
    "int4 in words, with offsets": (
        lambda q, s, z: (fields(q, 4).view(40, 4, 64).to(s.dtype) - z) * s,
        codes(40, 32, dtype=torch.int32),
        scales(40, 4, 1),
        small(40, 4, 1),
    ),
    "int2 in words, through float32": (
        lambda q, s: (fields(q, 2).flatten(1).float() * s.float()).to(s.dtype),
        codes(40, 16, dtype=torch.int32),
        scales(40, 1),
    ),
    "shifts that are data": (
        lambda q, s, shifts: ((q[..., None] >> shifts) & 15).flatten(1).to(s.dtype) * s,
        codes(40, 32, dtype=torch.int32),
        scales(40, 1),
        torch.tensor([0, 16, 4, 20, 8, 24, 12, 28], dtype=torch.int32),
    ),
    "words along the depth, stored by column": (
        lambda q, s: (fields(q, 4).transpose(1, 2).reshape(2, 128, 40).to(s.dtype) * s).view(256, 40).T,
        codes(32, 40, dtype=torch.int32),
        scales(2, 1, 40),
    ),
    "words along the columns": (
        lambda q, s: (fields(q, 4).view(2, 128, 40).to(s.dtype) * s).view(256, 40).T,
        codes(256, 5, dtype=torch.int32),
        scales(2, 1, 40),
    ),
    "a codebook": (lambda q, s, book: book[nibbles(q).int()] * s, codes(40, 128), scales(40, 1), small(16)),
    "e4m3": (lambda q, s: q.to(s.dtype) * s, (small(40, 256) * 1.5).to(torch.float8_e4m3fn), scales(40, 1)),
    "e5m2": (lambda q, s: q.to(s.dtype) * s, (small(40, 256) * 1.5).to(torch.float8_e5m2), scales(40, 1)),
}


@on_targets
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype", [BRAIN, HALF])
def test_weights_are_unpacked_as_they_are_loaded(target, name, dtype):
    weight_of, *stored = FORMATS[name]
    stored = [x.to(dtype) if x.dtype == BRAIN else x for x in stored]
    x = small(3, 256, dtype=dtype)
    report = check_products(target, lambda x, *stored: linear(x, weight_of(*stored).reshape(40, 256)), x, *stored)
    assert report.kernels[0].nbytes <= sum(tensor.nbytes for tensor in (x, *stored)) + 3 * 40 * 2


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("a codebook", "e4m3", "e5m2")])
def test_small_integers_become_floats_without_a_conversion(name, monkeypatch):
    monkeypatch.setattr("meshfuse.targets.cuda.planning.products.NEARLY_ALL", 0)  # as if the matrix filled the GPU
    weight_of, *stored = FORMATS[name]
    with generating_for("shim"):
        report = meshfuse.explain(lambda x, *q: F.linear(x, weight_of(*q).reshape(40, 256)), small(3, 256), *stored)
    assert ("masked<" in report.kernels[0].source) == (name != "words along the columns")


def rms_norm(x, gain):
    return gain * (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


@on_targets
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(
    "norm", [rms_norm, lambda x, gain: F.layer_norm(x, gain.shape, gain, gain)], ids=["rms", "layer"]
)
def test_a_norm_a_gate_and_a_residual_make_two_launches(target, rows, norm):
    def block(x, gain, gate, up, down):
        normed = norm(x, gain)
        return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)

    weights = randn(72, 192) / 14, randn(73, 192)[1:] / 14, randn(192, 72) / 8
    check_products(target, block, randn(rows, 192), randn(192), *weights, launches=2, rtol=1e-5, atol=1e-5)


@on_targets
def test_two_halves_of_one_weight_gate_each_other(target):
    def function(x, weight):
        gate, up = linear(x, weight).chunk(2, -1)
        return gate.relu() * up

    check_products(target, function, small(4, 128), small(96, 128))


@on_targets
@pytest.mark.parametrize("is_one_weight", [False, True])
def test_projections_rope_and_cache_writes_are_one_launch(target, is_one_weight):
    def function(x, weight, cos, sin, keys, values, position):
        if is_one_weight:
            parts = linear(x, weight).split([128, 32, 32], -1)
        else:
            parts = [linear(x, part) for part in weight.split([128, 32, 32])]
        query, key, value = (part.view(3, 1, -1, 16).transpose(1, 2) for part in parts)
        keys.index_copy_(2, position, rotated(key, cos, sin))
        values.index_copy_(2, position, value)
        return rotated(query, cos, sin).flatten()

    caches = small(3, 2, 9, 16), small(3, 2, 9, 16) + 1
    arguments = small(3, 64), small(192, 64), small(16), small(17)[1:], *caches, torch.tensor([4])
    assert "beside" in check_products(target, function, *arguments).kernels[0].schedule


@on_targets
def test_pairs_of_neighbours_are_rotated_in_the_epilogue(target):
    def function(x, weight, cos, sin):
        even, odd = linear(x, weight).unflatten(-1, (-1, 8, 2)).unbind(-1)
        return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1)

    check_products(target, function, small(2, 64), small(48, 64), small(8), small(9)[1:])


@on_targets
def test_experts_are_read_where_they_lie(target):
    def function(x, up, down, chosen):
        hidden = torch.einsum("tk,tenk->ten", x, up[chosen]).relu()
        return torch.einsum("ten,tekn->tek", hidden, down[chosen])

    arguments = small(2, 96).float(), small(5, 40, 96).float(), small(5, 96, 40).float(), torch.tensor([[4, 0], [2, 4]])
    report = check_products(target, function, *arguments, launches=2)
    assert "40, 96" not in report.host_program and "96, 40" not in report.host_program


def test_an_expert_that_does_not_exist_raises():
    function = meshfuse.jit(lambda x, weights, chosen: torch.bmm(x, weights[chosen]))
    with pytest.raises(IndexError):
        function(small(1, 1, 64), small(3, 64, 64), torch.tensor([3]))


@on_targets
@pytest.mark.parametrize("through_a_norm", [False, True])
def test_an_input_that_is_updated_in_place_is_read_first(target, through_a_norm):
    def function(x, weight):
        x += linear(x - x.amax(-1, keepdim=True) if through_a_norm else x, weight)

    report = check(target, function, small(2, 128), small(128, 128), exact=True)
    assert report.library_calls == []


@on_targets
def test_gradients_of_few_rows_are_skinny_too(target):
    x, weight = small(1, 128).float().requires_grad_(), small(96, 128).float().requires_grad_()
    report = check(target, F.linear, x, weight)
    assert report.library_calls == report.backward.library_calls == []


@pytest.mark.parametrize("target", ["shim", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "rows, columns, depth, words",
    [(30, 40, 160, "tiles of 30"), (20, 16, 4096, "along the depth$"), (2, 16, 20000, "pieces"), (1, 2100, 64, "")],
)
def test_each_cuda_schedule(target, rows, columns, depth, words):
    rows, columns = min(rows, columns), max(rows, columns)
    (kernel,) = check_products(target, linear, small(rows, depth), small(columns, depth)).kernels
    assert target == "cuda" or re.search(words, kernel.schedule), kernel.schedule


@on_targets
def test_a_symbolic_count_of_rows_goes_to_the_library_when_it_is_large(target):
    def function(x, gain, weight):
        return F.linear(x - (x * gain).amax(-1, keepdim=True), weight).relu()

    device, compiled = device_of(target), torch.compile(function, backend=meshfuse.backend, dynamic=True)
    gain, weight = (torch.nn.Parameter(x.float().to(device), False) for x in (small(96), small(80, 96)))
    called = {}
    torch.compiler.reset()
    with generating_for(target), compilations() as made:
        for rows in (3, 200, 8, 2, 150):
            x = small(rows, 96).float().to(device)
            assert torch.equal(compiled(x, gain, weight), function(x, gain, weight))
            with torch.profiler.profile() as profile:
                compiled(x, gain, weight)
            called[rows] = any(event.name == "aten::mm" for event in profile.events())
    assert len(made) == 1
    assert called == {3: False, 200: True, 8: False, 2: False, 150: True}


@on_targets
def test_every_size_may_be_symbolic(target):
    torch.compiler.reset()
    compiled, device = torch.compile(F.linear, backend=meshfuse.backend, dynamic=True), device_of(target)
    with generating_for(target), compilations() as made:
        for rows, columns, depth in [(3, 50, 96), (5, 33, 77), (2, 200, 520)]:
            x, weight = small(rows, depth).float().to(device), small(columns, depth).float().to(device)
            assert torch.equal(compiled(x, weight), F.linear(x, weight))
    assert made[0].forward.report().library_calls == []


def test_many_rows_go_to_the_library():
    assert check("cpu", F.linear, randn(100, 96), randn(80, 96)).library_calls == ["aten.mm.default"]


def test_weights_are_loaded_early_unless_the_launch_ahead_may_write_them():
    def function(x, first, second, third):
        y = F.linear(x, first)
        second.mul_(y)
        return F.linear(F.linear(y, second), third)

    with generating_for("shim"):
        report = meshfuse.explain(function, small(1, 64), *(small(64, 64) for _ in range(3)))
    sources = [kernel.text for kernel in report.kernels if "skinny" in kernel.schedule]
    is_early = [source.index("read_once") < source.index("wait_for_previous") for source in sources]
    assert is_early == [False, False, True]
