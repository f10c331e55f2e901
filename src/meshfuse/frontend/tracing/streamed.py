"""Has a backward compute the large tensors inside a streamed region again, since saving one would hold it whole."""

from torch import fx

from meshfuse.frontend.aten import annotations
from meshfuse.frontend.aten.choose import has_rule, may_alias
from meshfuse.frontend.tracing.joint import (
    MATMULS,
    bytes_of,
    elements_of,
    forward_results,
    prefer_to_recompute,
    reached,
    with_ancestors,
)
from meshfuse.streams import heights


def recompute_streamed_interiors(joint: fx.Graph, results: int) -> None:
    """An interior is the result of a matmul that widens its rows, with all as large that is computed from it."""
    streams = joint.find_nodes(op="call_function", target=annotations.stream)
    if not streams:
        return
    returned = forward_results(joint, results)
    forward = with_ancestors(returned)
    streams = [node for node in streams if node in forward and node.args[2] != 1]

    def can_be_cut(node: fx.Node) -> bool:
        return node in forward and node.op == "call_function" and (node.target in MATMULS or has_rule(node))

    region = reached(streams, lambda node: filter(can_be_cut, node.users))
    region |= reached(streams, lambda node: filter(can_be_cut, node.all_input_nodes))
    recomputed: set[fx.Node] = set()
    for product in filter(_widens_much, region):
        interior = _interior(product, region)
        if interior.isdisjoint(returned):
            recomputed |= interior
    if recomputed:
        # The annotations too, so that the backward has its loop even if what they mark needs no gradient.
        marked = reached(streams, lambda node: (user for user in node.users if user in forward and may_alias(user)))
        for node in recomputed | marked:
            prefer_to_recompute(node)


def _widens_much(node: fx.Node) -> bool:
    if node.target not in MATMULS or not heights.is_large(bytes_of(node)):
        return False
    return not heights.is_as_large(elements_of(node.args[-2]), elements_of(node))  # type: ignore[arg-type]


def _interior(product: fx.Node, region: set[fx.Node]) -> set[fx.Node]:
    def is_inside(node: fx.Node) -> bool:
        is_wide = heights.is_as_large(elements_of(node), elements_of(product))
        return node in region and node.target not in MATMULS and is_wide

    return reached([product], lambda node: filter(is_inside, node.users))
