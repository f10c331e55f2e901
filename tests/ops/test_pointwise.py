import math

import pytest
import torch
from harness import GPU, check, device_of, generating_for, on_devices, on_every_processor, on_targets
from ops.tables import (
    FLOAT8,
    FLOATS,
    INTEGERS,
    ORDINARY,
    as_accurate,
    check_gradients,
    check_table,
    edge_values,
    over_dtypes,
    pairs,
    same_values,
    sample,
)

import meshfuse

ARITHMETIC = ("x + y", "x - y", "x * y", "x / y", "-x", "x.abs()", "x.reciprocal()", "x.square()")
NOT_REARRANGED = ("x * y + x", "(x + y) - y", "x * 0", "x + 0", "x - x", "x / x", "x * y / y", "0 - x")
COMPARISONS = ("x == y", "x != y", "x < y", "x <= y", "x > y", "x >= y")
PREDICATES = ("x.isnan()", "x.isinf()", "x.isfinite()", "x.signbit()", "x.logical_not()", "x.logical_xor(y)")
ROUNDING = ("x.floor()", "x.ceil()", "x.trunc()", "x.round()", "x.sign()")
SELECTIONS = ("torch.where(x > y, x, y)", "x.masked_fill(y > 0, 1)")
BITWISE = ("x & y", "x | y", "x ^ y", "~x")
SHIFTS = ("x << y", "x >> y", "x << 3", "x >> 3")
EXTREMES = ("x.maximum(y)", "x.minimum(y)", "x.fmax(y)", "x.fmin(y)", "x.clamp(0, 2)", "x.clamp_min(y)", "x.relu()")
QUOTIENTS = ("x // {0}", "x % {0}", "x.fmod({0})", "x.div({0}, rounding_mode='trunc')")
WITH_A_SCALAR = ("x + {0}", "x - {0}", "{0} - x", "x * {0}", "{0} * x", "x / {0}", "{0} / x", "x < {0}", "x == {0}")


def _each(forms, *operands):
    return [form.format(operand) for form in forms for operand in operands]


@on_targets
@over_dtypes(*ORDINARY)
def test_exact_ops_match_bit_for_bit(target, dtype):
    table = ARITHMETIC + NOT_REARRANGED + COMPARISONS + PREDICATES + ROUNDING + SELECTIONS + BITWISE
    check_table(target, table + SHIFTS if dtype in INTEGERS else table, **pairs(dtype))


@on_targets
@over_dtypes(torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.uint8, torch.bool)
def test_extremes_pass_on_nans_as_eager_does(target, dtype):
    check_table(target, EXTREMES, same_values, **pairs(dtype))


@on_devices
@over_dtypes(*FLOATS, torch.int64, torch.uint8)
def test_python_numbers_round_as_on_that_device(target, dtype):
    # The reciprocals of 0.007 and 1.7 depend on whether they are taken in single or in double precision.
    check_table(target, _each(WITH_A_SCALAR, 0.3, 0.007, 1.7, 3, 70_001.0), **pairs(dtype))


@on_devices
@over_dtypes(*FLOATS)
@pytest.mark.parametrize("on_host", [(), ("s", "n")], ids=["on_the_device", "on_the_host"])
def test_zero_dim_tensors_round_as_on_that_device(target, dtype, on_host):
    scalars = {"s": torch.tensor(0.007, dtype=torch.float64), "n": torch.tensor(259)}
    check_table(target, _each(WITH_A_SCALAR, "s", "n"), on_host=on_host, x=pairs(dtype)["x"], **scalars)


@on_devices
@pytest.mark.parametrize(
    ("left", "right"),
    [
        (torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.float16),
        (torch.int64, torch.float16),
        (torch.int32, torch.float32),
        (torch.uint8, torch.int8),
        (torch.bool, torch.int16),
    ],
    ids=str,
)
def test_mixed_dtypes_promote_first(target, left, right):
    check_table(target, ARITHMETIC[:4] + COMPARISONS + SELECTIONS, **pairs(left, right))


@on_targets
@over_dtypes(*INTEGERS)
def test_integer_quotients(target, dtype):
    x, y = pairs(dtype).values()
    overflows = (x == torch.iinfo(dtype).min) & (y == -1)  # eager dies of it
    operands = {"x": x, "y": y.masked_fill((y == 0) | overflows, 5)}
    check_table(target, [*_each(QUOTIENTS, "y", 7, -4, 16), "x ** 3"], **operands)


@on_devices
@over_dtypes(torch.float32, torch.float64)
def test_float_quotients(target, dtype):
    x, y = sample(2048, dtype=dtype), sample(2048, dtype=dtype, seed=1)
    check_table(target, _each(QUOTIENTS, "y", 0.007, -1.7), x=x, y=y)


def test_integer_division_by_zero_raises_on_the_cpu():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        meshfuse.jit(lambda x, y: x // y)(torch.arange(40), torch.arange(40) - 33)


@on_targets
@over_dtypes(*ORDINARY, *FLOAT8)
def test_casts(target, dtype):
    x = pairs(dtype)["x"]
    # A float that an integer type cannot hold has no defined value in it.
    in_range = x.double().nan_to_num().abs().clamp(max=100).to(dtype) if dtype.is_floating_point else x
    table = [f"x.to({to}, copy=True)" for to in (*FLOATS, *FLOAT8, torch.bool)]
    check_table(target, table + [f"in_range.to({to}, copy=True)" for to in INTEGERS], x=x, in_range=in_range)


@on_every_processor
def test_narrowing_rounds_every_tie_to_even(target):
    every_half = torch.arange(2**16).to(torch.int16)
    upper = every_half.int() << 16
    around_ties = torch.cat([upper | low for low in (0, 0x7FFF, 0x8000, 0x8001, 0x0FFF, 0x1000, 0x1001, 0x3000)])
    table = [f"x.to({to})" for to in (torch.bfloat16, torch.float16, *FLOAT8)]
    table += ["half.float()", "byte.view(torch.float8_e4m3fn).float()", "byte.view(torch.float8_e5m2).float()"]
    operands = {"half": every_half.view(torch.float16), "byte": torch.arange(256).to(torch.uint8)}
    check_table(target, table, x=around_ties.view(torch.float32), **operands)


@on_every_processor
def test_a_nan_of_any_payload_survives_rounding_to_bfloat16(target):
    every = torch.arange(2**16).to(torch.int16).view(torch.bfloat16)
    full_payloads = torch.tensor([0x7FFFFFFF, -1, 0x7F800001, 0x7FFF8000]).int().view(torch.float32).repeat(2**14)
    table = ("x * y", "x - y", "x / y", "-x + 1", "(x * wide).bfloat16()", "(wide + 1).bfloat16() * x")
    check_table(target, table, x=every, y=every.roll(777), wide=full_payloads)


@on_every_processor
def test_a_constant_nan_of_any_payload_survives_rounding_to_bfloat16(target):
    nan = torch.tensor(-1).view(torch.float64).item()
    with generating_for(target):
        assert meshfuse.jit(lambda x: x * nan)(torch.ones(64).to(device_of(target), torch.bfloat16)).isnan().all()


@on_targets
def test_no_cast_is_dropped(target):
    table = ("x.bfloat16().float()", "x.half().float() * 3", "x.double().float()", "x.to(torch.float8_e5m2).float()")
    check_table(target, table, x=pairs(torch.float32)["x"])


@on_devices
@over_dtypes(*FLOATS)
def test_constants_convert_as_tensors_do(target, dtype):
    numbers = [*edge_values(dtype).tolist(), 0.3, 1e-7, 2**24 + 1]
    check_table(target, [f"torch.full_like(x, {number}).float() * x" for number in numbers], x=sample(4, dtype=dtype))


COMPOSITE = (
    *("x.lerp(y, 0.3)", "x.lerp(y, x.sigmoid())", "x.addcmul(y, y, value=0.3)", "x.addcdiv(x, y, value=0.3)"),
    *("x.add(y, alpha=0.3)", "x.abs() ** 1.7", "x ** 3", "x ** -2", "2 ** x", "x.frac()", "x.hypot(y)", "x.atan2(y)"),
    *("x.logaddexp(y)", "x.xlogy(y.abs())", "x.copysign(y)", "x.nan_to_num()"),
)
ACTIVATIONS = (
    *("F.gelu(x)", "F.gelu(x, approximate='tanh')", "F.silu(x)", "x.sigmoid()", "x.tanh()", "F.relu(x)", "F.elu(x)"),
    *("F.leaky_relu(x, 0.2)", "F.hardtanh(x)", "F.softplus(x)", "F.mish(x)", "F.hardswish(x)", "F.logsigmoid(x)"),
)


@on_targets
@over_dtypes(*FLOATS)
def test_composite_ops_are_as_accurate_as_eager(target, dtype):
    x, y = sample(1000, dtype=dtype), sample(1000, dtype=dtype, seed=1)
    check_table(target, COMPOSITE + ACTIVATIONS, as_accurate, x=x, y=y)


@on_devices
@over_dtypes(torch.float32, torch.bfloat16)
def test_gradients_of_activations(target, dtype):
    def activations(*xs):
        return torch.stack([eval(each, {"F": torch.nn.functional, "x": x}) for each, x in zip(ACTIVATIONS, xs)])

    check_gradients(target, activations, *(sample(100, dtype=dtype) / 3 for _ in ACTIVATIONS))


@pytest.mark.parametrize(
    "expression",
    [
        *("real & real", "~real", "real << 1", "truth - truth", "-truth", "truth.floor()", "whole ** -1"),
        *("torch.nn.functional.gelu(whole)", "whole.softmax(0)", "whole.mean()", "whole.lerp(whole, 0.5)"),
        *("whole.add(whole, alpha=0.5)", "byte.masked_fill(truth, 300)", "truth.argmax()", "real.clamp()"),
        *("torch.where(real, real, real)", "real.index_select(0, real)", "real.gather(0, byte)"),
        *("real.uniform_(2, 1)", "real.normal_(0, -1)", "real.bernoulli_(1.5)"),
        *("real.select(0, 7) * 2", "real.select_scatter(real[0], 0, -5)"),
    ],
)
def test_what_eager_rejects_is_rejected(expression):
    def function(operands):
        return eval(expression, {"torch": torch, **operands})

    dtypes = {"real": torch.float32, "whole": torch.int64, "byte": torch.int8, "truth": torch.bool}
    operands = {name: torch.ones(4, dtype=dtype) for name, dtype in dtypes.items()}
    with pytest.raises((RuntimeError, TypeError, IndexError)) as eagers:
        function(operands)
    with pytest.raises(eagers.type):
        meshfuse.jit(function)(operands)


@pytest.mark.parametrize("target", ["shim", GPU])
def test_a_row_over_one_divisor_is_exact_at_every_size(target):
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(-(2**31), 2**31, (2, 4096 if target == "cuda" else 256, 512), generator=generator).int()
    any_size, divisors = bits[0].view(torch.float32), bits[1, :, :1].view(torch.float32).clone()
    divisors[:8, 0] = torch.tensor([0, -0.0, math.inf, math.nan, 1, -3, 2 - 2**-23, 2**-126])
    near_one = (bits[0] & ~0x40000000 | 0x3E000000).view(torch.float32)
    near_one[:, 3], near_one[:, 4], near_one[:, 12] = 0, -0.0, math.inf

    def function(*tensors):
        quotients = [dividends / tensors[-1] for dividends in tensors[:-1]]
        return quotients, [1 / each < 0 for each in quotients]  # which tells -0 from 0

    report = check(target, function, any_size, near_one, near_one * divisors, divisors, exact=True)
    assert "divide_all" in report.kernels[0].text


@pytest.mark.parametrize("target", ["shim", GPU])
def test_bfloat16_rows_over_one_divisor_are_exact_without_dividing(target):
    """Every dividend, over divisors at both ends of the range, where quotients can be subnormal and tie."""
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    exponents = torch.tensor([0, 1, 26, 27, 128, 227, 228, 254, 255])
    significands = torch.tensor([0, 1, 32, 64, 127]) if target == "shim" else torch.arange(128)
    divisors = (exponents[:, None] * 128 + significands).short().view(torch.bfloat16)
    report = check(target, lambda a, b: a / b, every, divisors.reshape(-1, 1), exact=True)
    assert "= divide_all" not in report.kernels[0].text
