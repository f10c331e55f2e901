"""Every op against PyTorch. The ops of a family share one fusion for each dtype, which keeps this quick."""

import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import make_tensor

from meshfuse.nvfuser import DataType, FusionDefinition
from meshfuse.nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype
from meshfuse.nvfuser.registry import OPS

HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32, torch.float64]
INTEGERS = [torch.int32, torch.int64]
COMPLEX = [torch.complex64, torch.complex128]
REAL = [*INTEGERS, *FLOATS]
NUMBERS = [*REAL, *COMPLEX]
ALL = [torch.bool, *NUMBERS]


ON_GPU = [torch.int64, torch.bfloat16, torch.float32, torch.complex64]  # one of each kind


def across(dtypes):
    def case(device, dtype, *marks):
        return pytest.param(device, dtype, marks=marks, id=f"{device}-{str(dtype).removeprefix('torch.')}")

    cases = [case("cpu", dtype) for dtype in dtypes]
    cases += [case("cuda", dtype, pytest.mark.gpu) for dtype in dtypes if dtype in ON_GPU]
    return pytest.mark.parametrize(("device", "dtype"), cases, indirect=["device"])


def wide(x):
    return x.float() if x.dtype in HALVES else x


def inexact(x):
    return wide(x) if x.is_floating_point() or x.is_complex() else x.float()


def kept(x):
    return x


def allowing(dtype, *ops):
    """Complex numbers go through PyTorch altogether."""
    return None if dtype.is_complex else ops


def named(names, promote, dtypes, reference=None):
    return {name: (promote, dtypes, reference or getattr(torch, name)) for name in names.split()}


def elementwise_cases(table, dtype):
    def case(name, promote, reference):
        return lambda ops, *xs: getattr(ops, name)(*xs), lambda *xs: reference(*map(promote, xs))

    return {
        name: case(name, promote, reference) for name, (promote, dtypes, reference) in table.items() if dtype in dtypes
    }


UNARY = {
    **named("acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh", inexact, ALL),
    **named("exp exp2 expm1 log log10 log1p log2 reciprocal rsqrt sigmoid sqrt", inexact, ALL),
    **named("erf erfc erfinv lgamma", inexact, REAL),
    **named("erfcinv", inexact, REAL, lambda x: torch.erfinv(1 - x.double()).to(x.dtype)),
    **named("ceil floor round trunc relu sign isneginf isposinf signbit", kept, REAL),
    **named("frac", kept, FLOATS),
    **named("silu", kept, FLOATS, F.silu),
    **named("isfinite isinf isnan isreal logical_not real", kept, ALL),
    **named("set segment_set", kept, ALL, kept),
    **named("abs", kept, NUMBERS),
    **named("neg", wide, NUMBERS),
    **named("imag", kept, COMPLEX),
    **named("bitwise_not", kept, [torch.bool, *INTEGERS]),
}


@across(ALL)
def test_unary(check, device, dtype):
    x = make_tensor(3, 11, dtype=dtype, device=device, low=-3, high=3)
    if dtype.is_floating_point:
        x[0, :7] = torch.tensor([0.0, -0.0, 1, -1, math.inf, -math.inf, math.nan])
    check(elementwise_cases(UNARY, dtype), x, through_pytorch=allowing(dtype, "erfinv", "special_ndtri"))


def shift_in_zeros(x, amount):
    bits = x.dtype.itemsize * 8
    shifted = [(a % 2**bits) >> b for a, b in zip(x.flatten().tolist(), amount.expand_as(x).flatten().tolist())]
    return torch.tensor([a - 2**bits if a >= 2 ** (bits - 1) else a for a in shifted]).to(x).view_as(x)


BINARY = {
    **named("add mul", wide, ALL),
    **named("sub pow", wide, NUMBERS),
    **named("fmod remainder maximum minimum", wide, REAL),
    **named("mod", wide, REAL, torch.fmod),
    **named("div", wide, NUMBERS, lambda a, b: a.div(b, rounding_mode="trunc" if a.dtype in INTEGERS else None)),
    **named("truediv", inexact, NUMBERS, torch.div),
    **named("ceildiv", kept, INTEGERS, lambda a, b: (a + b - 1).div(b, rounding_mode="trunc")),
    **named("atan2 nextafter complex", inexact, REAL),
    **named("eq ne logical_and logical_or", kept, ALL),
    **named("ge gt le lt", kept, [torch.bool, *REAL]),
    **named("bitwise_and bitwise_or bitwise_xor", kept, [torch.bool, *INTEGERS]),
    **named("bitwise_left_shift bitwise_right_shift gcd", kept, INTEGERS),
    **named("logical_right_shift", kept, INTEGERS, shift_in_zeros),
}


@across(ALL)
def test_binary(check, device, dtype):
    a = make_tensor(3, 11, dtype=dtype, device=device, low=-9, high=9, noncontiguous=True)
    b = make_tensor(11, dtype=dtype, device=device, low=0 if dtype == torch.bool else 1, high=4)
    check(elementwise_cases(BINARY, dtype), a, b, through_pytorch=allowing(dtype, "complex", "gcd", "pow"))


@across(INTEGERS)
def test_integers_divide_as_in_c_and_shift_by_any_amount(check, device, dtype):
    a = torch.tensor([7, -7, 7, -7, -1], dtype=dtype, device=device)
    b = torch.tensor([2, 2, -2, -2, 1], dtype=dtype, device=device)
    cases = {
        "div": (lambda ops, a, b: ops.div(a, b), lambda a, b: a.new_tensor([3, -3, -3, 3, -1])),
        "mod": (lambda ops, a, b: ops.mod(a, b), lambda a, b: a.new_tensor([1, -1, 1, -1, 0])),
        "remainder": (lambda ops, a, b: ops.remainder(a, b), lambda a, b: a.new_tensor([1, 1, -1, -1, 0])),
        "by none": (lambda ops, a, b: ops.logical_right_shift(a, 0), lambda a, b: a),
        "by all": (lambda ops, a, b: ops.logical_right_shift(a, 8 * dtype.itemsize), lambda a, b: a * 0),
    }
    check(cases, a, b)


@across(NUMBERS)
def test_three_and_four_operands(check, device, dtype):
    a, b, c = (make_tensor(5, 7, dtype=dtype, device=device, low=-3, high=3) for _ in range(3))
    cases = {
        "where": (
            lambda ops, a, b, c: ops.where(ops.eq(ops.real(c), 0), a, b),
            lambda a, b, c: a.where(c.real == 0, b),
        ),
        "addcmul": (lambda ops, *x: ops.addcmul(*x, 2), lambda *x: torch.addcmul(*map(wide, x), value=2)),
        "add_alpha": (lambda ops, a, b, c: ops.add_alpha(a, b, 3), lambda a, b, c: wide(a).add(wide(b), alpha=3)),
        "sub_alpha": (lambda ops, a, b, c: ops.sub_alpha(a, b, 3), lambda a, b, c: wide(a).sub(wide(b), alpha=3)),
        "lerp": (lambda ops, *x: ops.lerp(*x), lambda *x: torch.lerp(*map(inexact, x))),
    }
    if not dtype.is_complex:
        cases |= {
            "clamp": (lambda ops, a, b, c: ops.clamp(a, -1, 2), lambda a, b, c: a.clamp(-1, 2)),
            "clamp above": (lambda ops, a, b, c: ops.clamp(a, max_val=1), lambda a, b, c: a.clamp(max=1)),
            "threshold": (lambda ops, a, b, c: ops.threshold(a, 1, 9), lambda a, b, c: F.threshold(a, 1, 9)),
        }
    check(cases, a, b, c, through_pytorch=allowing(dtype))


@pytest.mark.filterwarnings("ignore:Casting complex values to real")
@across([*ALL, torch.float8_e4m3fn, torch.float8_e5m2])
def test_cast(check, device, dtype):
    def case(target):
        return lambda ops, x: ops.cast(x, torch_dtype_to_nvfuser_dtype(target)), lambda x: x.to(target)

    x = (torch.randn(33, device=device) * 4).to(dtype)
    real = [torch.bool, *REAL, torch.float8_e4m3fn, torch.float8_e5m2]
    check({target: case(target) for target in real}, x, through_pytorch=allowing(dtype))
    if dtype in (torch.int32, torch.float32, *COMPLEX):
        check({target: case(target) for target in COMPLEX}, x, through_pytorch=None)


@pytest.mark.parametrize(
    ("operands", "expected"),
    [
        ([(DataType.Half, 1), (DataType.Half, 1)], DataType.Float),
        ([(DataType.Half, 1), (DataType.BFloat16, 1)], DataType.Float),
        ([(DataType.Float8_e4m3fn, 1), (DataType.Half, 1)], DataType.Float),
        ([(DataType.Float, 1), (DataType.Double, 0)], DataType.Float),
        ([(DataType.Int32, 1), (DataType.Double, 0)], DataType.Double),
        ([(DataType.Int32, 1), (DataType.Int, 0)], DataType.Int32),
        ([(DataType.Int, 1), 1.5], DataType.Double),
        ([(DataType.Float, 0), 1.5], DataType.Float),
        ([(DataType.Bool, 1), 2], DataType.Int),
        ([(DataType.Float, 1), 1j], DataType.ComplexFloat),
        ([(DataType.Int, 1), 1j], DataType.ComplexDouble),
        ([2, 1.5], DataType.Double),
    ],
)
def test_promotion(operands, expected):
    with FusionDefinition() as fd:
        values = [fd.define_tensor([-1] * x[1], dtype=x[0]) if isinstance(x, tuple) else x for x in operands]
        assert fd.ops.add(*values).dtype() == fd.ops.add(*reversed(values)).dtype() == expected


def test_where_takes_the_dtype_of_its_scalars(device):
    with FusionDefinition() as fd:
        condition = fd.define_tensor([-1], dtype=DataType.Bool)
        fd.add_output(fd.ops.where(condition, 0.1, 2.0))
        fd.add_output(fd.ops.where(condition, fd.define_scalar(0.1, DataType.Float), 2))
    double, single = fd.execute([torch.tensor([True, False], device=device)])
    torch.testing.assert_close(double, torch.tensor([0.1, 2], dtype=torch.float64, device=device), rtol=0, atol=0)
    torch.testing.assert_close(single, torch.tensor([0.1, 2], device=device), rtol=0, atol=0)


@across(ALL)
def test_shapes(check, device, dtype):
    x = make_tensor(4, 1, 6, dtype=dtype, device=device)
    one = x.new_ones(()).item()
    cases = {
        "broadcast": (
            lambda ops, x: ops.broadcast(x, is_broadcast_dim=[True, False, False, True, False]),
            lambda x: x[None, :, :, None],
        ),
        "broadcast_in_dim": (
            lambda ops, x: ops.broadcast_in_dim(x, shape=[-1, 2, 3, x.size(2)], broadcast_dims=[0, 2, -1]),
            lambda x: x[:, None].expand(4, 2, 3, 6),
        ),
        "expand": (lambda ops, x: ops.expand(x, shape=[4, ops.size(x, dim=-1), -1]), lambda x: x.expand(4, 6, 6)),
        "reshape": (lambda ops, x: ops.reshape(x, new_shape=[3, -1]), lambda x: x.reshape(3, 8)),
        "shape": (lambda ops, x: ops.reshape(x, ops.shape(x)[::-1]), lambda x: x.reshape(6, 1, 4)),
        "at": (lambda ops, x: ops.reshape(x, [ops.at(ops.tensor_sizes(x), -1), 4]), lambda x: x.reshape(6, 4)),
        "permute": (lambda ops, x: ops.permute(x, dims=[-1, 0, 1]), lambda x: x.permute(2, 0, 1)),
        "squeeze": (lambda ops, x: ops.squeeze(x, dims=[-2]), lambda x: x[:, 0]),
        "squeeze expanded": (
            lambda ops, x: ops.squeeze(ops.expand(x, [4, 5, 6]), [1], squeeze_expanded=True),
            lambda x: x[:, 0],
        ),
        "slice": (
            lambda ops, x: ops.slice(x, start_indices=[1, 0, 2], end_indices=[3, 1, 99], manual_normalization=0),
            lambda x: x[1:3, :, 2:],
        ),
        "pad": (lambda ops, x: ops.pad(x, pad_widths=[2, -1, 0, 1]), lambda x: F.pad(x, [2, -1, 0, 1])),
        "pad with": (lambda ops, x: ops.pad(x, [1, 0], value=one), lambda x: torch.cat([x.new_ones(4, 1, 1), x], 2)),
        "cat": (lambda ops, x: ops.cat([x, x, x], dim=-2), lambda x: x.repeat(1, 3, 1)),
        "cat padded": (
            lambda ops, x: ops.cat([ops.pad(x, [0, 6]), ops.pad(x, [6, 0])], 2, manual_padding=True),
            lambda x: x.repeat(1, 1, 2),
        ),
        "stride_order": (lambda ops, x: ops.stride_order(x, stride_order=[0, 1, 2]), kept),
        "triu": (lambda ops, x: ops.triu(ops.reshape(x, [4, 6]), diagonal=-1), lambda x: x.view(4, 6).triu(-1)),
        "full": (lambda ops, x: ops.full(shape=x.shape(), fill_value=one, dtype=x.dtype()), torch.ones_like),
    }
    check(cases, x, through_pytorch=allowing(dtype))


@across(REAL)
def test_iota(check, device, dtype):
    data_type = torch_dtype_to_nvfuser_dtype(dtype)
    cases = {
        "plain": (lambda ops, x: ops.iota(x.size(0), dtype=data_type), lambda x: torch.arange(5).to(x)),
        "stepped": (lambda ops, x: ops.iota(3, start=7, step=-2, dtype=data_type), lambda x: x.new_tensor([7, 5, 3])),
    }
    check(cases, torch.zeros(5, dtype=dtype, device=device))


@across(ALL)
def test_reductions(check, device, dtype):
    x = make_tensor(3, 4, 5, dtype=dtype, device=device, low=-2, high=2)
    total = torch.int64 if dtype in (torch.bool, *INTEGERS) else dtype
    cases = {
        "sum": (lambda ops, x: ops.sum(x, dims=[0, -1]), lambda x: wide(x).sum((0, 2)).to(total)),
        "sum of all": (lambda ops, x: ops.sum(x), lambda x: wide(x).sum().to(total)),
        "sum kept": (lambda ops, x: ops.sum(x, dim=1, keepdim=True), lambda x: wide(x).sum(1, True).to(total)),
        "sum of one": (lambda ops, x: ops.sum(ops.sum(x)), lambda x: wide(x).sum().to(total)),
        "sum expanded": (
            lambda ops, x: ops.sum(ops.broadcast_in_dim(x, [2, 3, 4, 5], [1, 2, 3]), axes=[0]),
            lambda x: x.to(total) * 2,
        ),
        "prod": (lambda ops, x: ops.prod(x, [0, 1]), lambda x: wide(x).flatten(0, 1).prod(0).to(total)),
        "cumsum": (lambda ops, x: ops.cumsum(x, dim=-1), lambda x: x.cumsum(-1)),
        "cumsum from": (lambda ops, x: ops.cumsum(x, 0, init=2), lambda x: x.cumsum(0) + 2),
        "cumprod": (lambda ops, x: ops.cumprod(x, 1), lambda x: x.cumprod(1)),
    }
    if not dtype.is_complex:
        cases |= {
            "sum as": (lambda ops, x: ops.sum(x, DataType.Double), lambda x: x.double().sum()),
            "max": (lambda ops, x: ops.max(x, [1]), lambda x: x.amax(1)),
            "min": (lambda ops, x: ops.min(x), lambda x: x.amin()),
            "cummax": (lambda ops, x: ops.cummax(x, 2), lambda x: x.cummax(2).values),
            "cummin": (lambda ops, x: ops.cummin(x, 2), lambda x: x.cummin(2).values),
        }
    check(cases, x, through_pytorch=allowing(dtype, *["scan_in_pytorch"] * (dtype in HALVES)))


@across(HALVES)
def test_a_scan_in_16_bits_has_the_bits_of_pytorchs(define, device, dtype):
    x = make_tensor(300, 70, dtype=dtype, device=device)
    results = define(lambda ops, x: [ops.cumsum(x, 0), ops.cumsum(x, 1)], x).execute([x])
    torch.testing.assert_close(results, [x.cumsum(0), x.cumsum(1)], rtol=0, atol=0)


def test_cross_entropy_with_labels_that_were_promoted_to_floats(check, device):
    def picked(ops, scores, labels):  # as Thunder writes it
        safe = ops.where(ops.ne(labels, -100), labels, ops.cast(0, DataType.Float))
        return ops.take_along_axis(scores, ops.broadcast(safe, [False, True]), dim=1)

    cases = {"picked": (picked, lambda scores, labels: scores.gather(1, labels.clamp(min=0)[:, None]))}
    check(cases, torch.randn(3, 5000, device=device), torch.tensor([4999, -100, 257], device=device))


@across([torch.float32, torch.float64, *COMPLEX])
def test_statistics(check, device, dtype):
    cases = {
        "var": (lambda ops, x: ops.var(x, dims=[1]), lambda x: x.var(1)),
        "var_mean": (
            lambda ops, x: ops.var_mean(x, dims=[0, 2], correction=0, keepdim=True),
            lambda x: torch.var_mean(x, (0, 2), correction=0, keepdim=True),
        ),
    }
    if not dtype.is_complex:
        cases["welford"] = (
            lambda ops, x: ops.welford(x, [-1]),
            lambda x: (x.mean(2), x.var(2) * 4, torch.full((3, 4), 5, device=device)),
        )
    check(cases, make_tensor(3, 4, 5, dtype=dtype, device=device), through_pytorch=allowing(dtype))


@pytest.mark.filterwarnings("ignore:var")
def test_the_divisor_of_a_variance_is_never_negative(check, device):
    cases = {"var": (lambda ops, x: ops.var(x, [0], correction=5), lambda x: x.new_full((), math.inf))}
    check(cases, torch.randn(3, device=device))


@across(REAL)
def test_sorts(check, device, dtype):
    x = torch.randperm(24, device=device).view(4, 6).to(dtype)
    cases = {
        "argsort": (
            lambda ops, x, k: ops.argsort(x, dim=0, descending=True, stable=True),
            lambda x, k: x.argsort(0, descending=True),
        ),
        "topk": (lambda ops, x, k: ops.topk(x, k, sorted=True), lambda x, k: x.topk(k)),
        "least": (lambda ops, x, k: ops.topk(x, 1, dim=0, largest=False), lambda x, k: x.topk(1, 0, largest=False)),
    }
    check(cases, x, 3)


@across(ALL)
def test_indexing(check, device, dtype):
    x, rows = make_tensor(5, 4, dtype=dtype, device=device), make_tensor(3, 4, dtype=dtype, device=device)
    index = torch.rand(5, 4, device=device).argsort(0)[:3]
    line = torch.tensor([4, 0, 2], dtype=torch.int32, device=device)
    cases = {
        "select": (lambda ops, x, *_: ops.select(x, index=2, dim=-1), lambda x, *_: x[:, 2]),
        "index_select": (lambda ops, x, r, i, line: ops.index_select(x, index=line, dim=0), lambda *_: x[line]),
        "gather": (lambda ops, x, r, i, line: ops.gather(x, index=i, dim=0), lambda *_: x.gather(0, index)),
        "take_along_axis": (
            lambda ops, x, r, i, line: ops.take_along_axis(x, ops.broadcast(line, [False, True]), dim=0),
            lambda *_: x[line],
        ),
        "scatter": (lambda ops, x, r, i, line: ops.scatter(x, i, src=r, dim=0), lambda *_: x.scatter(0, index, rows)),
        "scatter one": (lambda ops, x, r, i, line: ops.scatter(x, i, 1, 0), lambda *_: x.scatter(0, index, 1)),
        "index_put_accumulate": (
            lambda ops, x, r, i, line: ops.index_put_accumulate(x, line, r),
            lambda *_: x.index_put((line,), rows, accumulate=True),
        ),
        "embedding_fwd": (lambda ops, x, r, i, line: ops.embedding_fwd(i, x, padding_idx=1), lambda *_: x[index]),
    }
    check(cases, x, rows, index, line, through_pytorch=allowing(dtype))


@across(FLOATS)
def test_embedding_limits_norms_and_leaves_the_weight(check, device, dtype):
    tokens, weight = torch.tensor([1, 3, 1], device=device), make_tensor(5, 8, dtype=dtype, device=device)
    before = weight.clone()
    cases = {
        "max_norm": (
            lambda ops, tokens, weight, limit, p: ops.embedding_fwd(tokens, weight, None, limit, p),
            lambda tokens, weight, limit, p: F.embedding(tokens, weight.double().clone(), None, limit, p).to(dtype),
        )
    }
    check(cases, tokens, weight, 0.5, 1.0)
    assert torch.equal(weight, before)


@across([*FLOATS, *COMPLEX])
def test_products(check, device, dtype):
    def small(*shape):  # whole numbers, so that no order of summing rounds
        return torch.randint(-3, 4, shape, device=device).to(dtype)

    cases = {
        "matmul": (lambda ops, x, w, b, v: ops.matmul(x, ops.permute(w, [1, 0])), lambda x, w, b, v: x @ w.T),
        "by vector": (lambda ops, x, w, b, v: ops.matmul(x, v), lambda x, w, b, v: x @ v),
        "of vectors": (lambda ops, x, w, b, v: ops.matmul(v, v), lambda x, w, b, v: v @ v),
        "linear": (lambda ops, x, w, b, v: ops.linear(x, w), lambda x, w, b, v: F.linear(x, w)),
        "bias": (lambda ops, x, w, b, v: ops.linear(x, w, bias=b), lambda x, w, b, v: F.linear(x, w, b)),
        "for each device": (
            lambda ops, x, w, b, v: ops.linear(x, ops.reshape(w, [2, 3, 8]), ops.reshape(b, [2, 3])),
            lambda x, w, b, v: F.linear(x, w, b).unflatten(2, (2, 3)).permute(2, 0, 1, 3),
        ),
    }
    check(cases, small(2, 5, 8), small(6, 8), small(6), small(8), through_pytorch=allowing(dtype))


def test_grouped_mm(check, device):
    a, b = (torch.randint(-3, 4, shape, device=device).bfloat16() for shape in ((32, 32), (2, 32, 32)))
    ends = torch.tensor([8, 32], dtype=torch.int32, device=device)
    cases = {
        "rows": (
            lambda ops, a, b, ends: ops.grouped_mm(mat1=a, mat2=b, offsets=ends),
            lambda a, b, ends: torch.cat([a[:8] @ b[0], a[8:] @ b[1]]),
        ),
        "columns": (
            lambda ops, a, b, ends: ops.grouped_mm(b, a, ends),
            lambda a, b, ends: torch.cat([b[0] @ a[:, :8], b[1] @ a[:, 8:]], 1),
        ),
        "summed axis": (
            lambda ops, a, b, ends: ops.grouped_mm(a, a, ends),
            lambda a, b, ends: torch.stack([a[:, :8] @ a[:8], a[:, 8:] @ a[8:]]),
        ),
    }
    check(cases, a, b, ends)


def eight_bits(*shape, device):
    return torch.randint(-2, 3, shape, device=device).to(torch.float8_e4m3fn)


def test_scaled_mm(check, device):
    a, b = eight_bits(16, 32, device=device), eight_bits(32, 16, device=device)
    scales, bias = torch.tensor([0.5, 4.0], device=device), torch.ones(16, device=device)
    cases = {
        "scaled_mm": (
            lambda ops, a, b, s, t, bias: ops.scaled_mm(a, b, s, t, 3.0, bias, 2.0, DataType.Float)[0],
            lambda a, b, s, t, bias: (a.float() @ b.float()) * 6 + 2,
        )
    }
    check(cases, a, b, scales[0].clone(), scales[1].clone(), bias)


@pytest.mark.gpu
def test_scaled_grouped_mm(check):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("PyTorch has this kernel for Hopper")
    a, b = eight_bits(64, 32, device="cuda"), eight_bits(2, 32, 32, device="cuda")
    ends = torch.tensor([16, 64], dtype=torch.int32, device="cuda")
    rows, columns = torch.full((64, 1), 0.5, device="cuda"), torch.full((2, 1, 32), 4.0, device="cuda")
    cases = {
        "scaled": (
            lambda ops, *given: ops.grouped_mm(*given, None, None, None, DataType.BFloat16)[0],
            lambda *_: 2 * torch.cat([a[:16].float() @ b[0].float(), a[16:].float() @ b[1].float()]).bfloat16(),
        )
    }
    check(cases, a, b, ends, rows, columns)


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm(define, device, training):
    x, weight, bias = torch.randn(4, 3, 5, device=device), *torch.randn(2, 3, device=device)
    running = [torch.zeros(3, device=device), torch.ones(3, device=device)]
    expected_running = [statistic.clone() for statistic in running]
    expected = F.batch_norm(x, *expected_running, weight, bias, training, 0.1, 1e-5)
    fd = define(lambda ops, *given: ops.batch_norm(*given, 0.1, 1e-5, training)[0], x, weight, bias, *running)
    torch.testing.assert_close(fd.execute([x, weight, bias, *running]), [expected])
    torch.testing.assert_close(running, expected_running)


@pytest.mark.parametrize(
    "name",
    [
        "cutlass_nvfp4_grouped_mm",
        "nv_block_quantize",
        "nv_grouped_block_quantize",
        "preprocess_grouped_matmul_input_sf",
    ],
)
def test_blackwell_ops_say_that_they_are_left_out(name):
    with FusionDefinition() as fd, pytest.raises(NotImplementedError, match=f"{name}.*leaves out.*Blackwell"):
        getattr(fd.ops, name)(fd.define_tensor([-1, -1]))


def test_every_op_has_a_test():
    text = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    tested = {*UNARY, *BINARY, *re.findall(r"\bops\.(\w+)\(", text), *re.findall(r'"(\w+(?:quantize|_mm|_sf))"', text)}
    assert set(OPS) <= tested
