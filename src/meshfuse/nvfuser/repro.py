"""Scripts that define a fusion again, and run it on inputs like the ones it was given."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from meshfuse.nvfuser import printing
from meshfuse.nvfuser.fusion import Fusion, as_number
from meshfuse.support.version import VERSION


@dataclass(frozen=True)
class TensorExample:
    """All of a tensor but its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_contiguous: bool


Example = Any  # a TensorExample, a number, or a list of those


def example_of(value: Any) -> Example:
    if isinstance(value, torch.Tensor):
        return TensorExample(tuple(value.shape), value.stride(), value.dtype, value.device, value.is_contiguous())
    if isinstance(value, list | tuple):
        return [*map(example_of, value)]
    if (number := as_number(value)) is None:
        raise TypeError(f"an input is a tensor, a number or a list of them, not a {type(value).__name__}")
    return number


def made_from(example: Example) -> Any:
    if isinstance(example, TensorExample):
        return torch.empty_strided(example.shape, example.strides, dtype=example.dtype, device=example.device)
    return [*map(made_from, example)] if isinstance(example, list) else example


def script(fusion: Fusion, examples: Iterable[Example] | None) -> str:
    lines = [
        "# CUDA devices:",
        *(f"#  {index}: {torch.cuda.get_device_name(index)}" for index in range(torch.cuda.device_count())),
        f"# torch version: {torch.__version__}",
        f"# cuda version: {torch.version.cuda}",
        f"# meshfuse version: {VERSION}; run this with `meshfuse nvfuser`",
        "import torch",
        "from nvfuser_direct import FusionDefinition, DataType",
        printing.source(fusion).rstrip(),
        "with FusionDefinition() as fd:",
        "    nvfuser_fusion(fd)",
    ]
    if examples is not None:
        lines += [
            "",
            "inputs = [",
            *(f"    {_expression(example)}," for example in examples),
            "]",
            "fd.execute(inputs)",
        ]
    return "\n".join(lines) + "\n"


def _expression(example: Example) -> str:
    if isinstance(example, list):
        return f"[{', '.join(map(_expression, example))}]"
    if not isinstance(example, TensorExample):
        return printing.literal(example)
    where = f"device='{example.device}'"
    if example.is_contiguous and example.dtype != torch.float8_e8m0fnu:
        return f"torch.testing.make_tensor({example.shape}, dtype={example.dtype}, {where})"
    last = sum((size - 1) * stride for size, stride in zip(example.shape, example.strides))
    count = 0 if 0 in example.shape else last + 1
    if not (example.dtype.is_floating_point or example.dtype.is_complex):
        data = (
            f"torch.randint(0, {2 if example.dtype == torch.bool else 10}, ({count},), dtype={example.dtype}, {where})"
        )
    elif example.dtype.itemsize == 1:
        data = f"torch.rand({count}, {where}).to({example.dtype})"
    else:
        data = f"torch.randn({count}, dtype={example.dtype}, {where})"
    return f"{data}.as_strided({example.shape}, {example.strides})"
