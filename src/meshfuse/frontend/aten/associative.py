"""`associative_scan` with a pointwise body, which becomes the combiner of a scan."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from meshfuse.frontend.aten.choose import may_alias
from meshfuse.frontend.aten.convert import to_graph
from meshfuse.frontend.aten.rules import Site, known_equal, lowers
from meshfuse.frontend.torch_internals import associative_scan_op
from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import compute_dtype
from meshfuse.graph.builder import Tensor
from meshfuse.graph.combiners import Formulas, Instruction
from meshfuse.graph.ir import Full, Input, Node, Pointwise, Store, View

_MOST_PARTS = 20  # of a state; the gradient of a scan of four tensors has as many
_MOST_INSTRUCTIONS = 400


def _combiner(body: fx.GraphModule, scanned: int) -> Formulas | None:
    """Each tensor that it closes over travels in the state, unchanged. 16-bit values are kept in float32."""
    if any(may_alias(node) for node in body.graph.nodes if node.op == "call_function"):
        return None  # so the only views are broadcasts
    graph = to_graph(body, on_mesh=True)
    inputs = [node for node in graph.inputs if node.type]
    lefts, rights, others = inputs[:scanned], inputs[scanned : 2 * scanned], inputs[2 * scanned :]
    numbers: dict[Node, int] = {node: number for number, node in enumerate([*lefts, *others, *rights])}
    first, instructions = 2 * (scanned + len(others)), []
    for node in (node for node in graph.nodes if not isinstance(node.op, Input)):
        match node.op:
            case View() | Store() if node.inputs:
                numbers[node] = numbers[node.inputs[0]]
                continue
            case Pointwise(P.cast) if compute_dtype(node.dtype) == compute_dtype(node.inputs[0].dtype):
                numbers[node] = numbers[node.inputs[0]]
                continue
            case Pointwise(primitive) if primitive not in (P.bitcast, P.copy):
                operands = tuple(numbers[operand] for operand in node.inputs)
                instructions.append(Instruction(compute_dtype(node.dtype), primitive, operands))
            case Full(value):
                instructions.append(Instruction(compute_dtype(node.dtype), constant=repr(value * 1)))
            case _:
                return None
        numbers[node] = first + len(instructions) - 1
    results = tuple(numbers[node] for node in (*graph.results, *others))
    return Formulas(tuple(instructions), results) if len(instructions) <= _MOST_INSTRUCTIONS else None


def _is_pointwise(body: fx.GraphModule, xs: Sequence[torch.Tensor], fixed: Sequence[Any]) -> bool:
    tensors = [x for x in fixed if isinstance(x, torch.Tensor)]
    if len(xs) + len(tensors) > _MOST_PARTS or any(x.dim() != xs[0].dim() for x in xs):
        return False
    if not all(known_equal(x.shape[:1], xs[0].shape[:1]) for x in xs) or any(x.dim() >= xs[0].dim() for x in tensors):
        return False
    is_broadcast = all(
        known_equal([size], [1]) or known_equal([size], [whole])
        for x in (*xs, *tensors)
        for size, whole in zip(reversed(x.shape), reversed(_common_shape(xs)))
    )
    return is_broadcast and _combiner(body, len(xs)) is not None


def _common_shape(xs: Sequence[Any]) -> tuple[Any, ...]:
    extents = zip(*(x.shape for x in xs))
    return tuple(next((n for n in sizes if not isinstance(n, int) or n != 1), 1) for sizes in extents)


@lowers(associative_scan_op, when=_is_pointwise)
def associative_scan(site: Site, body: fx.GraphModule, xs: Sequence[Tensor], fixed: Sequence[Any]) -> list[Tensor]:
    combiner, shape = _combiner(body, len(xs)), _common_shape(xs)
    assert combiner is not None
    first, *others = (x.widened().expand(shape) for x in (*xs, *fixed) if isinstance(x, Tensor))
    parts = first.scan(combiner, 0, *others, first.to(torch.bool).filled(True))
    for number, x in enumerate(xs):
        for dim, extent in enumerate(x.shape):
            parts[number] = parts[number].slice(dim, 0, extent)
    return parts[: len(xs)]
