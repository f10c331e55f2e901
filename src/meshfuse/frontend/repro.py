"""Scripts that compile and run one ATen graph on made-up inputs, for bug reports.

The scripts import this module by name, so it stays where it is.
"""

import operator
import textwrap
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from meshfuse.frontend.aten import to_graph
from meshfuse.frontend.torch_internals import (
    FakeTensorMode,
    PythonPrinter,
    ShapeEnv,
    example_value,
    new_size_symbol,
    outside_tracing,
)
from meshfuse.pipeline import compile_graph
from meshfuse.targets import installed_target

_LARGEST_CONSTANT = 64  # elements; a larger one may be the user's data
_SIZE_WITHOUT_EXAMPLE = 8
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_SCRIPT = '''\
"""Compiles and runs one graph that meshfuse failed on."""

import math
import operator
from functools import partial
from math import inf, nan
from types import SimpleNamespace

import torch
from torch import device

from meshfuse.frontend.repro import replay, tensor


{graph}


def inputs({symbols}):
    return [
{inputs}
    ]


replay(graph, inputs, {sizes})
'''


def write_script(module: fx.GraphModule) -> str:
    sizes: dict[str, int] = {}
    inputs = [_describe(node.meta.get("val"), sizes) for node in module.graph.find_nodes(op="placeholder")]
    return _SCRIPT.format(
        graph=_define(module, "graph"),
        symbols=", ".join(sizes),
        inputs=textwrap.indent("\n".join(f"{value}," for value in inputs), " " * 8),
        sizes=sizes,
    )


def _define(module: fx.GraphModule, name: str) -> str:
    """Code that binds `name` to a function that does what `module` does."""
    definitions, attributes = [], {}
    for node in module.graph.find_nodes(op="get_attr"):
        value = operator.attrgetter(node.target)(module)
        if isinstance(value, fx.GraphModule):
            attributes[node.target] = f"{name}_{node.name}"
            definitions.append(_define(value, attributes[node.target]))
        else:
            attributes[node.target] = _constant(value)
    fields = ", ".join(f"{attribute!r}: {code}" for attribute, code in attributes.items())
    definitions.append(module.graph.python_code("self").src.strip())
    definitions.append(f"{name} = partial(forward, SimpleNamespace(**{{{fields}}}))")
    return "\n\n\n".join(definitions)


def _constant(value: Any) -> str:
    if type(value) is torch.Tensor and 0 < value.numel() <= _LARGEST_CONSTANT:
        with outside_tracing():
            return f"torch.tensor({value.tolist()}, dtype={value.dtype}, device={str(value.device)!r})"
    return _describe(value, {})


def _describe(value: Any, sizes: dict[str, int]) -> str:
    """Code that makes something like `value`. The symbols in it are added to `sizes`."""
    if isinstance(value, torch.Tensor):
        shape = ", ".join(_describe(size, sizes) for size in value.shape)
        strides = ", ".join(_describe(stride, sizes) for stride in value.stride())
        return f"tensor([{shape}], [{strides}], {value.dtype}, {str(value.device)!r})"
    if isinstance(value, _SYMBOLIC):
        for symbol in sorted(value.node.expr.free_symbols, key=str):
            example = example_value(value.node.shape_env, symbol)
            sizes[str(symbol)] = _SIZE_WITHOUT_EXAMPLE if example is None else example
        return PythonPrinter().doprint(value.node.expr)
    return repr(value) if isinstance(value, (int, float)) else "None"


# What the scripts call


def tensor(shape: list[int], strides: list[int], dtype: torch.dtype, device: str) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def replay(graph: Callable[..., Any], inputs: Callable[..., list[Any]], sizes: dict[str, int]) -> list[Any]:
    shape_env = ShapeEnv()
    with FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True):
        traced_inputs = inputs(*[new_size_symbol(shape_env, size) for size in sizes.values()])
        module = make_fx(lambda *args: graph(*args), tracing_mode="real")(*traced_inputs)
    program = compile_graph(to_graph(module), installed_target)
    program.wait()

    args = inputs(*sizes.values())
    for arg in args:
        if isinstance(arg, torch.Tensor):
            # Zero is a valid index, and a valid value of every dtype.
            arg.untyped_storage().fill_(0)  # type: ignore[attr-defined]
    return program.run(args)
