"""Calls `flex_attention` through PyTorch's fused kernel, which only TorchInductor makes.

Called directly, the op stores every score.
"""

import importlib.util
import shutil
from typing import Any

import torch
from torch import fx

from meshfuse.frontend.aten.choose import example_of
from meshfuse.frontend.torch_internals import HigherOrderOperator, TracingContext, compile_with_inductor, tracing

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_SMALLEST_HEAD = 16  # on CUDA


def is_fused_by_pytorch(node: fx.Node) -> bool:
    """Whether it is a call of the op or of its gradient, of a kind that PyTorch has a fused kernel for."""
    name = node.target.name() if isinstance(node.target, HigherOrderOperator) else ""
    if name not in ("flex_attention", "flex_attention_backward"):
        return False
    query, key, value = example_of(node.args[:3])
    if query.dtype not in _DTYPES or any(isinstance(size, int) and size == 0 for size in (*query.shape, *key.shape)):
        return False
    if query.device.type == "cuda":
        return min(query.shape[-1], value.shape[-1]) >= _SMALLEST_HEAD and bool(importlib.util.find_spec("triton"))
    options: Any = node.args[6]
    return (
        (name, query.device.type) == ("flex_attention", "cpu")
        and not (options.get("OUTPUT_LOGSUMEXP") or options.get("OUTPUT_MAX"))
        and len({*node.args[:3]}) == 3
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and shutil.which("g++") is not None
    )


def operands_of(node: fx.Node) -> list[fx.Node]:
    return [operand for operand in node.all_input_nodes if not isinstance(example_of(operand), fx.GraphModule)]


class FlexAttention:
    """One call site, as a function of `operands_of` it."""

    tags = ()  # as an ATen op has them: it never waits for the device

    def __init__(self, node: fx.Node) -> None:
        self.__name__, graph, operands = node.name, fx.Graph(), operands_of(node)
        values = {operand: graph.placeholder(operand.name) for operand in operands}
        values |= {body: graph.node_copy(body) for body in node.all_input_nodes if body not in operands}
        call = graph.node_copy(node, values.__getitem__)
        call.meta = {}
        used = {user.args[1] for user in node.users}  # the CPU's kernel gives nothing but the first result
        self._results = [result if number in used else None for number, result in enumerate(example_of(node))]
        graph.output(_leaves(fx.Proxy(call), self._results))
        module, examples = fx.GraphModule(node.graph.owning_module or {}, graph), example_of(operands)
        with tracing(TracingContext(example_of(node.args[0]).fake_mode)), torch.no_grad():
            self._compiled = compile_with_inductor(module, examples)

    def __call__(self, *operands: Any) -> Any:
        results = iter(self._compiled(*operands))
        return fx.node.map_aggregate(self._results, lambda example: None if example is None else next(results))


def _leaves(value: fx.Proxy, example: Any) -> list[fx.Node]:
    """The tensors in a nested result, as TorchInductor compiles only graphs that return a flat list."""
    if isinstance(example, (tuple, list)):
        return [leaf for number, item in enumerate(example) for leaf in _leaves(value[number], item)]  # type: ignore[index]
    return [] if example is None else [value.node]
