"""About how many bytes a rank moves in a resharding. Only comparisons between these numbers mean anything."""

from meshfuse.graph.combiners import Combiner
from meshfuse.graph.factors import Cut, Share
from meshfuse.graph.ir import Node
from meshfuse.graph.symbolic import hint
from meshfuse.sharding.placement import Sharding


def size_in_bytes(node: Node) -> int:
    """A broadcast is resharded before it is made, so it counts as no more than its source."""
    return min(hint(node.numel), hint(node.base.numel)) * node.dtype.itemsize if node.type else 0


def axis_cost(node: Node, have: Share, want: Share, ranks: int) -> float:
    """Along one mesh axis."""
    match have, want:
        case _ if have == want:
            passes = 0.0
        case (None, _) | (Cut(), Combiner()):
            passes = 0.0
        case Cut(), Cut():
            passes = 1 / ranks
        case (Cut(), None) | (Combiner(), Cut()):
            passes = 1.0
        case _:
            passes = 2.0  # an all-reduce is a reduce-scatter and an all-gather
    return passes * size_in_bytes(node)


def cost(node: Node, have: Sharding, want: Sharding) -> float:
    if have.mesh == want.mesh:
        return sum(axis_cost(node, *along) for along in zip(have.shares, want.shares, have.mesh.shape))
    is_at_hand = have.is_replicated and have.mesh.includes(want.mesh)
    return 0.0 if is_at_hand else size_in_bytes(node) * (2.0 if have.is_partial else 1.0)
