"""What fusion leaves: a sequence of steps, and where their values lie."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from meshfuse.graph.ir import Graph, Node, Origin
from meshfuse.kernel.ir import Launchable
from meshfuse.kernel.lower import Placed
from meshfuse.kernel.scalars import Buffer


@dataclass(frozen=True, eq=False)
class Step:
    """A kernel and its roots, or else the single node of a compound op or of an allocation."""

    nodes: tuple[Node, ...]
    kernel: Launchable | None
    needs: frozenset[Step]  # that must run before it
    boundaries: Mapping[Step, str]  # why it is apart from each kernel that it reads from


@dataclass(frozen=True)
class Fusion:
    graph: Graph
    steps: tuple[Step, ...]
    placed: Mapping[Node, Placed]
    owners: Mapping[Buffer, Node]  # the node that allocates each buffer's memory, or receives it
    origins: Mapping[Node, Sequence[Origin]]  # for each root, what was inlined into it
    bodies: Mapping[Graph, Fusion] = field(default_factory=dict)  # of its loops and its control flow

    def __str__(self) -> str:
        return "\n".join(str(step.kernel or step.nodes[0].origin.op) for step in self.steps)
