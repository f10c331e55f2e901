"""Checks a table of expressions at once, in one compiled function, and names every one that is wrong."""

import math
import warnings

import pytest
import torch
from conformance.compare import in_float64, is_as_accurate, is_close, significant_strides
from harness import copy_to, device_of, generating_for, report_and_shared_result

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
ORDINARY = (*FLOATS, *INTEGERS, torch.bool)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def over_dtypes(*dtypes):
    return pytest.mark.parametrize("dtype", dtypes, ids=lambda dtype: str(dtype).removeprefix("torch."))


def sample(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point:
        return (torch.randn(shape, generator=generator, dtype=torch.float64) * 3).to(dtype)
    return torch.randint(*((0, 2) if dtype == torch.bool else (-99, 100)), shape, generator=generator).to(dtype)


def edge_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        sizes = (0.0, 0.5, 1, 1.5, 2.5, 3, 1 + info.eps, info.tiny, info.tiny * info.eps, info.max, math.inf)
        return torch.tensor([*sizes, *(-size for size in sizes), math.nan], dtype=torch.float64).to(dtype)
    info = torch.iinfo(dtype)
    return torch.tensor([0, 1, -1, 2, 3, -7, info.bits - 1, info.bits, info.max, info.min, info.min + 1]).to(dtype)


def pairs(dtype, other=None):
    """Every pair of edge values, and then ordinary ones. Eager's scalar tail may round otherwise, so there is none."""
    other = other or dtype
    left, right = edge_values(dtype), edge_values(other)
    x, y = left.repeat_interleave(len(right)), right.repeat(len(left))
    rest = 2048 - len(x)
    return {"x": torch.cat([x, sample(rest, dtype=dtype)]), "y": torch.cat([y, sample(rest, dtype=other, seed=1)])}


def same_bits(ours, eagers, precise):
    """Any NaN stands for any other."""
    bits = _BITS[ours.dtype.itemsize]
    return (ours.view(bits) == eagers.view(bits)) | (ours.double().isnan() & eagers.double().isnan())


def same_values(ours, eagers, precise):
    """Which of two zeros is the larger is left open."""
    return same_bits(ours, eagers, precise) | ((ours.double() == 0) & (eagers.double() == 0))


def as_accurate(ours, eagers, precise):
    return torch.tensor(is_close(ours, eagers) or is_as_accurate(ours, eagers, precise())).expand(ours.shape)


def _function(expression, operands):
    """It takes the operands by name. A trace cannot follow `eval`, so that comes first."""
    names = {"torch": torch, "F": torch.nn.functional, "inf": math.inf, "nan": math.nan}
    return eval(f"lambda {', '.join(operands)}: {expression}", names)


def _evaluate(expression, operands):
    return _function(expression, operands)(**operands)


def _is_accepted(expression, operands):
    try:
        _evaluate(expression, operands)
    except (RuntimeError, TypeError):
        return False
    return True


def _difference(expression, ours, operands, agree):
    eagers = _evaluate(expression, operands)
    layouts = [(x.dtype, x.shape, x.device, significant_strides(x)) for x in (ours, eagers)]
    if layouts[0] != layouts[1]:
        return f"{expression}: {layouts[0]}, not {layouts[1]}"
    wrong = ~agree(ours, eagers, lambda: _evaluate(expression, in_float64(operands))).to(ours.device)
    if not wrong.any():
        return None
    beside = {name: x for name, x in operands.items() if isinstance(x, torch.Tensor) and x.shape == ours.shape}
    first = tuple(wrong.nonzero()[0])
    values = {name: x[first].item() for name, x in {**beside, "ours": ours, "eager's": eagers}.items()}
    return f"{expression}: {int(wrong.sum())} of {wrong.numel()} differ, the first at {values}"


def check_table(target, expressions, agree=same_bits, on_host=(), **operands):
    """Those that eager rejects for these dtypes are left out. The operands named `on_host` stay on the CPU."""
    operands = {name: x if name in on_host else copy_to(device_of(target), x) for name, x in operands.items()}
    with warnings.catch_warnings(action="ignore"), generating_for(target):
        accepted = [expression for expression in expressions if _is_accepted(expression, operands)]
        assert accepted
        table = _function(f"[{', '.join(f'({expression})' for expression in accepted)}]", operands)
        args = list(operands.values())
        report, results = report_and_shared_result(lambda run: run(*args), table, args, device_of(target))
        differences = [_difference(each, ours, operands, agree) for each, ours in zip(accepted, results, strict=True)]
    assert not any(differences), "\n".join(filter(None, differences))
    assert report.fallbacks + report.library_calls == [], report.fallbacks
    return report


def _with_gradients(function, *args):
    result = function(*args)
    seed = sample(*result.shape, dtype=torch.bfloat16, seed=9).to(result)
    return [result, *torch.autograd.grad(result, args, seed)]


def check_gradients(target, function, *args):
    """The result and every gradient are generated, and are as near to those in float64 as eager's are."""
    args = [x.to(device_of(target)).requires_grad_() for x in args]
    with generating_for(target):
        report, actual = report_and_shared_result(
            lambda run: _with_gradients(run, *args), function, args, device_of(target)
        )
    expected, precise = _with_gradients(function, *args), _with_gradients(function, *in_float64(args))
    verdicts = list(map(is_as_accurate, actual, expected, precise))
    assert all(verdicts), verdicts
    assert report.fallbacks + report.backward.fallbacks == []
