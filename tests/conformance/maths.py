"""The error of each maths function: `PYTHONPATH=tests python -m conformance.maths [TARGET]` prints a table.

The reference is eager in float64. The 16-bit types are measured on all their values, and float32 on a sample.
"""

import math
import sys

import torch
import torch.nn.functional as F
from harness import device_of, generating_for

import meshfuse
from meshfuse.graph.primitives import PRIMITIVES

_OF_TWO = ("atan2", "copysign", "hypot", "pow")
PRIMITIVE_FUNCTIONS = {
    name: each.reference for name, each in PRIMITIVES.items() if each.aten or name in ("erfc", "lgamma", "pow")
}
ACTIVATIONS = {
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
# Eager's formulas for these cancel on the left, even in float64.
_REFERENCES = {
    "gelu": lambda x: x * torch.special.erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
}
FUNCTIONS = PRIMITIVE_FUNCTIONS | ACTIVATIONS
_LEAST_ARGUMENT = -3  # of an activation in float32: further left, eager's own error grows without bound
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def arguments(dtype, count):
    """For float32, `count` spread evenly over all bit patterns, and as many again of an everyday size."""
    if dtype.itemsize == 2:
        return torch.arange(2**16).to(torch.int16).view(dtype)
    patterns = (torch.arange(count) * (2**32 // count + 1)).to(torch.int32).view(dtype)
    edges = torch.tensor([0.0, -0.0, 1.0, -1.0, math.inf, -math.inf])
    return torch.cat([patterns, torch.linspace(-12, 12, count), edges])


def largest_error(result, precise):
    """In units in the last place. A NaN or an infinity where there should be none is infinitely wrong."""
    info = torch.finfo(result.dtype)
    unit = precise.abs().clamp(info.tiny, info.max).log2().floor().exp2() * info.eps
    is_right = (result == precise.to(result.dtype)) & result.isinf() | (result.isnan() & precise.isnan())
    errors = (result.double() - precise).abs() / unit
    return errors.nan_to_num(nan=math.inf, posinf=math.inf).masked_fill(is_right, 0).max().item()


def measure(target, dtype, count=2**16):
    """Our largest error and eager's, for each function."""
    x = arguments(dtype, count).to(device_of(target))
    y = x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))]

    def apply_all(x, y, functions=FUNCTIONS):
        operands = dict.fromkeys(_OF_TWO, (x, y))
        if dtype == torch.float32:
            operands |= dict.fromkeys(ACTIVATIONS, (x.clamp(min=_LEAST_ARGUMENT),))
        return {name: function(*operands.get(name, (x,))) for name, function in functions.items()}

    with generating_for(target):
        assert meshfuse.explain(apply_all, x, y).fallbacks == []
        ours = meshfuse.jit(apply_all)(x, y)
    eagers, precise = apply_all(x, y), apply_all(x.double(), y.double(), FUNCTIONS | _REFERENCES)
    return {
        name: (largest_error(ours[name], precise[name]), largest_error(eagers[name], precise[name])) for name in ours
    }


if __name__ == "__main__":
    columns = [measure(sys.argv[1] if sys.argv[1:] else "cpu", dtype, count=2**21) for dtype in DTYPES]
    print("| Function | float32 | bfloat16 | float16 |\n|---|---|---|---|")
    for name in FUNCTIONS:
        print(f"| `{name}` | " + " | ".join("{:.3g} ({:.3g})".format(*column[name]) for column in columns) + " |")
