"""A forward graph and its backward at global shapes, joined so that placements are decided for both at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from meshfuse.graph import primitives as P
from meshfuse.graph.builder import Builder
from meshfuse.graph.factors import Operation, operations
from meshfuse.graph.ir import Graph, InMemory, Input, Node, Op, Output, Pointwise, Shape, Store, Stream
from meshfuse.graph.symbolic import Expr, Size
from meshfuse.sharding.placement import Mesh, Sharding
from meshfuse.support.concurrency import cached_property


@dataclass(frozen=True)
class Annotation(Op):
    """Its input, placed as annotation `number` of the program asks. The gradient goes back to where the input was."""

    number: int
    is_gradient: bool = False


@dataclass(frozen=True)
class Saved(Op):
    """Its input, as it was kept since the forward. Only in a whole step are the two in one graph."""


@dataclass(frozen=True)
class JointGraph:
    forward: Graph  # its outputs are the user's results alone
    sizes: tuple[Size, ...]  # the symbolic ones that the caller or the backward needs
    backward: Graph | None = None  # its outputs are the gradient of each input of the forward, or None
    tangents: Mapping[Node, int] = field(default_factory=dict)  # the backward's inputs, with their results' numbers

    @cached_property
    def forward_operations(self) -> list[Operation]:
        """Made once, with their factors, since a search propagates through them many times."""
        return operations(self.forward)

    @cached_property
    def backward_operations(self) -> list[Operation]:
        return operations(self.backward) if self.backward else []


@dataclass(frozen=True)
class Constraints:
    """What the user has said about where values live."""

    everyone: Mesh  # of all the ranks that make the call
    default_mesh: Mesh  # for a result that no placement reaches
    arguments: Mapping[int, Sharding]  # by position; the others are replicated on everyone
    annotations: Mapping[int, Sharding]  # by number
    # By position: the form in which a fully sharded argument is used.
    gathered: Mapping[int, Sharding] = field(default_factory=dict)


def join(
    forward: Graph, backward: Graph | None, results: int, saved_sizes: int, differentiable: Sequence[int]
) -> JointGraph:
    """The forward returns its results, saved tensors and saved sizes. The backward takes sizes, tensors, tangents."""
    outputs, saved = forward.outputs[:results], [output.value for output in forward.outputs[results:]]
    # A piece may not show the sizes that the whole tensor did, so all of them are handed on.
    whole = [node for node in (*forward.inputs, *returned(outputs).values()) if node.type]
    sizes = [node.op.value for node in forward.inputs if isinstance(node.op, Input)] + saved
    sizes += [extent for node in whole for extent in node.shape]
    symbolic = tuple(dict.fromkeys(size for size in sizes if isinstance(size, Expr)))
    if backward is None:
        return JointGraph(forward, symbolic)

    boundary = len(saved) - saved_sizes
    sources = dict(zip(backward.inputs, saved[boundary:] + saved[:boundary]))
    builder, overwritten = Builder(), {update.target for update in forward.updates}
    renamed: dict[Node, Node] = {}
    for node in backward.nodes:
        if node not in sources:
            builder.origin = node.origin
            renamed[node] = builder.add(node.op, [renamed[operand] for operand in node.inputs], node.type)
        elif isinstance(source := sources[node], Node):
            renamed[node] = _recalled(builder, source, overwritten)
    gradients = [replace(o, value=renamed[o.value]) if isinstance(o.value, Node) else o for o in backward.outputs]
    tangents = {renamed[node]: n for node, n in zip(backward.inputs[len(saved) :], differentiable, strict=True)}
    return JointGraph(replace(forward, outputs=outputs), symbolic, builder.finish(gradients), tangents)


def _recalled(builder: Builder, node: Node, overwritten: set[Node]) -> Node:
    """A value of the forward, in the backward.

    Views are made again. So is an argument that `shard` has moved, which lets the moved copy be freed.
    """
    argument = argument_behind(node)
    is_moved_argument = argument is not None and argument not in overwritten and _passes_an_annotation(node)
    is_made_again = node.is_view or isinstance(node.op, Stream) or is_moved_argument
    operand = _recalled(builder, node.inputs[0], overwritten) if is_made_again else node
    builder.origin = node.origin
    return builder.add(node.op if is_made_again else Saved(), [operand], node.type)


def argument_behind(node: Node) -> Node | None:
    """The argument that a value is only a view, a copy or a cast of, as a weight is by the time that it is used."""
    while _only_restates(node):
        node = node.inputs[0]
    return node if isinstance(node.op, Input) else None


def _only_restates(node: Node) -> bool:
    return bool(node.inputs) and (node.is_view or isinstance(node.op, Annotation | Stream) or is_copy(node))


def is_copy(node: Node) -> bool:
    """Whether it has its operand's elements in their places, perhaps in another dtype."""
    return bool(node.inputs) and (
        isinstance(node.op, Store | Saved) or node.op in (Pointwise(P.cast), Pointwise(P.copy))
    )


def _passes_an_annotation(node: Node) -> bool:
    while _only_restates(node) and not isinstance(node.op, Annotation):
        node = node.inputs[0]
    return isinstance(node.op, Annotation)


def returned(outputs: Sequence[Output]) -> dict[int, Node]:
    """The tensors among some outputs, by position."""
    return {n: o.value for n, o in enumerate(outputs) if isinstance(o.value, Node) and o.value.type}


def strides_of(node: Node) -> Shape:
    assert isinstance(node.op, InMemory)
    return node.op.strides
