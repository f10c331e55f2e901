"""A forward graph and its backward at global shapes, joined so that placements are decided for both at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from meshfuse.graph import primitives as P
from meshfuse.graph.builder import Builder
from meshfuse.graph.collectives import Stream
from meshfuse.graph.ir import Graph, Input, Node, Op, Output, Pointwise, Store
from meshfuse.graph.symbolic import Size
from meshfuse.sharding.placement import Mesh, Sharding


@dataclass(frozen=True)
class Annotation(Op):
    """Its input, placed as annotation `number` of the program asks. The gradient goes back to where the input was."""

    number: int
    is_gradient: bool = False


@dataclass(frozen=True)
class Saved(Op):
    """In the backward: its input, which is a node of the forward."""


@dataclass(frozen=True)
class JointGraph:
    forward: Graph  # its outputs are the user's results alone
    backward: Graph | None = None  # its outputs are the gradient of each input of the forward, or None
    tangents: Mapping[Node, int] | None = None  # the backward's inputs, each with the number of its result
    sizes: tuple[Size, ...] = ()  # the symbolic ones that the caller or the backward needs


@dataclass(frozen=True)
class Constraints:
    """What the user has said about where values live."""

    everyone: Mesh  # of all the ranks that make the call
    home: Mesh  # for a result that no placement reaches
    arguments: Mapping[int, Sharding]  # by position; the others are replicated on everyone
    annotations: Mapping[int, Sharding]  # by number


def join(forward: Graph, backward: Graph | None, results: int, differentiable: Sequence[int]) -> JointGraph:
    """The forward returns its results, then saved tensors, then saved sizes. See `Convention`."""
    # A piece may not show the sizes that the whole tensor did, so all of them are handed on.
    symbols = [node.op.value for node in forward.inputs if isinstance(node.op, Input) and node.op.value is not None]
    whole = [node for node in (*forward.inputs, *returned(forward.outputs[:results]).values()) if node.type]
    symbols += [extent for node in whole for extent in node.shape if not isinstance(extent, int)]
    if backward is None:
        return JointGraph(forward, sizes=tuple(dict.fromkeys(symbols)))
    inputs = backward.inputs
    saved_inputs, tangents = inputs[: len(inputs) - len(differentiable)], inputs[len(inputs) - len(differentiable) :]
    values = [output.value for output in forward.outputs[results:]]
    sizes = [value for value in values if not isinstance(value, Node) or value.type is None]
    tensors = [value for value in values if isinstance(value, Node) and value.type]
    sources = dict(zip([node for node in saved_inputs if node.type], tensors, strict=True))
    sources.update(zip([node for node in saved_inputs if not node.type], sizes, strict=True))

    builder, overwritten = Builder(), {update.target for update in forward.updates}
    renamed: dict[Node, Node] = {}

    def recalled(node: Node) -> Node:
        """Views are made again. So is an argument that `shard` has moved, which lets the moved copy be freed."""
        origin = argument_behind(node)
        is_moved_argument = origin is not None and origin not in overwritten and _passes_an_annotation(node)
        if node.is_view or isinstance(node.op, Stream) or is_moved_argument:
            return builder.add(node.op, [recalled(node.inputs[0])], node.type)
        return builder.add(Saved(), [node], node.type)

    for node in backward.nodes:
        if node not in sources:
            builder.origin = node.origin
            renamed[node] = builder.add(node.op, [renamed[operand] for operand in node.inputs], node.type)
        elif isinstance(sources[node], Node):
            builder.origin = sources[node].origin
            renamed[node] = recalled(sources[node])
    gradients = [replace(o, value=renamed[o.value]) if isinstance(o.value, Node) else o for o in backward.outputs]
    return JointGraph(
        replace(forward, outputs=forward.outputs[:results]),
        builder.finish(gradients),
        {renamed[tangent]: number for tangent, number in zip(tangents, differentiable)},
        tuple(dict.fromkeys([*symbols, *(size for size in sizes if not isinstance(size, Node))])),
    )


def argument_behind(node: Node) -> Node | None:
    """The argument that a value is only a view, a copy or a cast of, as a weight is by the time that it is used."""
    while _only_restates(node):
        node = node.inputs[0]
    return node if isinstance(node.op, Input) else None


def _only_restates(node: Node) -> bool:
    is_copy = isinstance(node.op, Annotation | Stream | Store) or node.op in (Pointwise(P.cast), Pointwise(P.copy))
    return bool(node.inputs) and (node.is_view or is_copy)


def _passes_an_annotation(node: Node) -> bool:
    while _only_restates(node) and not isinstance(node.op, Annotation):
        node = node.inputs[0]
    return isinstance(node.op, Annotation)


def returned(outputs: Sequence[Output]) -> dict[int, Node]:
    """The tensors among some outputs, by position."""
    return {n: o.value for n, o in enumerate(outputs) if isinstance(o.value, Node) and o.value.type}
