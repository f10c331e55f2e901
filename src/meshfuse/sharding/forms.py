"""The forms of each global value that one rank's graph holds. Each is made once, from the cheapest that is at hand."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from meshfuse.graph.builder import Builder, Tensor, rewrite
from meshfuse.graph.ir import Graph, InMemory, Node, Shape
from meshfuse.graph.layout import dense_strides, has_strides, is_dense, memory_order
from meshfuse.graph.ops.collective import Collective, Microbatched, collective_of
from meshfuse.sharding.buckets import merge_buckets
from meshfuse.sharding.costs import cost
from meshfuse.sharding.placement import Sharding
from meshfuse.sharding.plan import Bucket, Move, Plan, common_share
from meshfuse.sharding.transfer import move


def dim_order(strides: Shape) -> list[int]:
    """From the outermost in memory to the innermost. A broadcast has no such order, and counts as row-major."""
    return list(range(len(strides))) if 0 in strides else memory_order(strides)


def strides_like(strides: Shape, shape: Shape) -> Shape:
    """A piece has no gaps, and its dims lie in memory in the same order as those of the whole."""
    return dense_strides(shape, dim_order(strides))


class Forms:
    """A form is this rank's piece of a value in some sharding, or None if the rank is outside that mesh."""

    def __init__(self, builder: Builder, plan: Plan, uses: Mapping[Node, Sequence[Sharding]], rank: int) -> None:
        self._builder, self._plan, self._uses, self._rank = builder, plan, uses, rank
        self._made: dict[Node, dict[Sharding, Node | None]] = {}
        self._reasons: dict[Node, str] = {}  # by collective
        self.microbatched: Mapping[Move, Microbatched] = {}
        self._bucketed: set[Node] = set()  # values whose terms wait for a bucket
        self._buckets: list[list[Node]] = []  # of collectives
        self._packed: set[tuple[Node, Sharding]] = set()  # forms that still lie among others

    def expect(self, buckets: Iterable[Bucket]) -> None:
        self._bucketed.update(node for bucket in buckets for node, _ in bucket.moves)

    def make_together(self, bucket: Bucket) -> None:
        """Their collectives are merged when the graph is finished."""
        first_new = len(self._builder.nodes)
        for node, wanted in bucket.moves:
            self._builder.origin = node.origin
            self.get(node, wanted)
        alike: dict[tuple[Collective, torch.dtype], list[Node]] = defaultdict(list)
        for call in self._builder.nodes[first_new:] if len(bucket.moves) > 1 else ():
            if isinstance(call.op, Collective) and call.op.team.group:
                alike[call.op, call.inputs[0].dtype].append(call)
        if len(alike) == 1:  # else some took several collectives, one after another
            self._buckets += alike.values()
            self._packed.update(bucket.moves)

    def define(self, node: Node, local: Node | None) -> None:
        sharding = self._plan.made_in[node]
        self._made[node] = {sharding: local}
        # Terms are reduced at once, which frees them and starts the collective early. All else waits for a use.
        for use in self._uses.get(node, ()) if sharding.is_partial and node not in self._bucketed else ():
            if (node, use) not in self.microbatched:  # which keeps its place among the transfers
                self.get(node, use)

    def define_from_wide_terms(self, node: Node, local: Node | None) -> None:
        """Sums the float32 terms of a 16-bit value at once, into a form that each use can be sliced from."""
        assert isinstance(node.op, InMemory)
        if not self._uses.get(node):
            return
        sharding = self._plan.made_in[node]
        uses = [(use if use.mesh == sharding.mesh else sharding).reduced() for use in self._uses[node]]
        complete = Sharding(sharding.mesh, tuple(common_share(uses, axis) for axis in sharding.mesh.axes))
        terms = Tensor(self._builder, local) if local else None
        wide_type = replace(node.tensor_type, dtype=torch.float32)
        total = move(self._builder, terms, wide_type, sharding, complete, self._rank)
        rounded = total and total.to(node.dtype).stored(strides_like(node.op.strides, total.shape))
        self._made[node] = {complete: rounded.node if rounded else None}

    def get(self, node: Node, wanted: Sharding) -> Node | None:
        made = self._made[node]
        if node.type is None:
            return made[self._plan.made_in[node]]
        if wanted not in made:
            if all(cost(node, form, wanted) for form in made):
                self._make_fuller_form(node, wanted)
            made[wanted] = self._make(node, min(made, key=lambda form: cost(node, form, wanted)), wanted)
        if (node, wanted) in self._packed and (piece := made[wanted]):
            # It is copied out only now, since that has to wait for the collective.
            self._packed.remove((node, wanted))
            strides = strides_like(node.op.strides, piece.shape) if isinstance(node.op, InMemory) else None
            made[wanted] = Tensor(self._builder, piece).stored(strides).node
        return made[wanted]

    def finished(self, graph: Graph) -> Graph:
        """With its buckets merged, and a reason on each collective that only the lack of a rule made necessary."""

        def explained(builder: Builder, node: Node, inputs: list[Node]) -> Node | None:
            if node not in self._reasons or not isinstance(node.op, Collective):
                return None
            return builder.add(replace(node.op, reason=self._reasons[node]), inputs, None)

        if self._reasons:
            before = [node for node in graph.nodes if collective_of(node)]
            graph = rewrite(graph, explained)
            renamed = dict(zip(before, filter(collective_of, graph.nodes), strict=True))
            self._buckets = [[renamed[call] for call in bucket] for bucket in self._buckets]
        return merge_buckets(graph, self._buckets)

    def _make_fuller_form(self, node: Node, wanted: Sharding) -> None:
        """If another use needs a form that `wanted` is only a slice of, one collective serves both."""
        for use in self._uses.get(node, ()):
            if not use.is_partial and cost(node, use, wanted) == 0 < cost(node, wanted, use):
                self.get(node, use)
                return

    def _make(self, node: Node, source: Sharding, wanted: Sharding) -> Node | None:
        builder, piece, first_new = self._builder, self._made[node][source], len(self._builder.nodes)
        x = Tensor(builder, piece) if piece else None
        moved = move(builder, x, node.tensor_type, source, wanted, self._rank, self.microbatched.get((node, wanted)))
        collectives = [new for new in builder.nodes[first_new:] if collective_of(new)]
        if node.base in self._plan.reasons:
            self._reasons.update(dict.fromkeys(collectives, self._plan.reasons[node.base]))
        if moved and collectives and isinstance(node.op, InMemory) and not is_dense(node):
            # What arrives is row-major, and a library call may rely on which dim is innermost.
            strides = strides_like(node.op.strides, moved.shape)
            moved = moved if has_strides(moved.node, strides) else moved.stored(strides)
        return moved.node if moved else None
