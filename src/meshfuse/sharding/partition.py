"""Turns a plan into one rank's graphs: each op rebuilt for its piece, with collectives where placements differ.

Every rank walks the same steps in the same order, also those on meshes that it is no part of, so collectives match.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from meshfuse.graph.builder import Builder, Tensor, rewrite
from meshfuse.graph.collectives import Stream, collective_of
from meshfuse.graph.factors import ATTENTION
from meshfuse.graph.ir import Call, Graph, InMemory, Input, Node, Output, Shape, Store, Update
from meshfuse.graph.layout import dense_strides, layout_of, memory_order
from meshfuse.graph.pieces import rebuild_for_piece
from meshfuse.graph.symbolic import Size
from meshfuse.sharding.costs import cost
from meshfuse.sharding.joint import Annotation, Constraints, JointGraph, Saved, returned
from meshfuse.sharding.placement import Mesh, Sharding
from meshfuse.sharding.plan import Phase, Plan, Step
from meshfuse.sharding.transfer import move


@dataclass(frozen=True)
class LocalGraphs:
    """The forward takes every argument, and returns the results, then the saved values, then the sizes.

    The backward takes the sizes, the saved values and the tangents, and returns a gradient for each argument.
    A tensor that this rank has no part of is None. Each piece that comes in or goes out is dense: see `strides_like`.
    """

    forward: Graph
    backward: Graph | None
    sizes: tuple[Size, ...]


def dim_order(strides: Shape) -> list[int]:
    """From the outermost in memory to the innermost. A broadcast has no such order, and counts as row-major."""
    return list(range(len(strides))) if 0 in strides else memory_order(strides)


def strides_like(strides: Shape, shape: Shape) -> Shape:
    """A piece has no gaps, and its dims lie in memory in the same order as those of the whole."""
    return dense_strides(shape, dim_order(strides))


def partition(joint: JointGraph, plan: Plan, constraints: Constraints, rank: int) -> LocalGraphs:
    saving = [step for step in plan.backward.steps if isinstance(step.operation.op, Saved)]
    forward = _LocalGraph(plan, constraints, rank, plan.forward.steps + saving, joint.forward, plan.forward)
    for step in plan.forward.steps:
        forward.run(step)
    results = [output.strides for output in joint.forward.outputs]
    outputs = forward.outputs(results)
    updates = forward.updates(joint.forward.updates)
    sizes = joint.sizes
    if joint.backward is None:
        return LocalGraphs(forward.finish(outputs + [Output(size) for size in sizes], updates), None, sizes)

    steps = [step for step in plan.backward.steps if not isinstance(step.operation.op, Saved)]
    backward = _LocalGraph(plan, constraints, rank, steps, joint.backward, plan.backward)
    for size in sizes:
        backward.add_input(None, value=size)
    for step in saving:
        saved = forward.to_save(step)
        backward.define(step.operation.node, saved and backward.add_input(saved))
        outputs += [Output(saved)] if saved else []
    for step in steps:
        backward.run(step)
    gradients = backward.outputs([argument.op.strides for argument in joint.forward.inputs])  # type: ignore[attr-defined]
    return LocalGraphs(
        forward.finish(outputs + [Output(size) for size in sizes], updates), backward.finish(gradients), sizes
    )


class _LocalGraph:
    """One rank's forward or backward, as it is built."""

    def __init__(
        self, plan: Plan, constraints: Constraints, rank: int, steps: Sequence[Step], graph: Graph, phase: Phase
    ) -> None:
        self._plan, self._constraints, self._rank = plan, constraints, rank
        self._graph, self._phase = graph, phase
        self._builder = Builder()
        self._inputs = 0
        self._forms: dict[Node, dict[Sharding, Node | None]] = {}  # of each global value, those made so far
        self._reasons: dict[Node, str] = {}
        self._uses: dict[Node, list[Sharding]] = defaultdict(list)
        for step in steps:
            for number, operand in enumerate(step.operation.operands):
                self._uses[operand].append(step.operand(number))
        for number, node in returned(graph.outputs).items():
            self._uses[node].append(phase.outputs[number])
        for update in graph.updates:
            self._uses[update.value].append(plan.homes[update.target])
        shardings = {*plan.homes.values(), *(use for uses in self._uses.values() for use in uses)}
        self._ranks_are_alike = all(each.mesh == constraints.everyone and each.is_even for each in shardings)

    def run(self, step: Step) -> None:
        operation, builder = step.operation, self._builder
        builder.origin = operation.node.origin
        operands = [self._form(node, step.operand(number)) for number, node in enumerate(operation.operands)]
        results: Sequence[Node | None]
        if isinstance(operation.op, Input):
            results = [self._argument(operation.node)]
        elif self._rank not in step.mesh.ranks:
            results = [None] * len(operation.results)
        elif isinstance(operation.op, Annotation):
            results = operands
        else:
            if isinstance(operation.op, Stream):
                operation = replace(operation, op=replace(operation.op, ranks_are_alike=self._ranks_are_alike))
            present = [operand for operand in operands if operand]
            results = rebuild_for_piece(builder, operation, present, step.pieces(self._rank))

        for node, local in zip(operation.results, results):
            self.define(node, self._from_first_rank(node, local, step.mesh) if _is_random(step) else local)
            # Terms are reduced at once, which frees them and starts the collective early. All else waits for a use.
            if self._plan.homes[node].is_partial:
                for use in self._uses[node]:
                    self._form(node, use)

    def define(self, node: Node, local: Node | None) -> None:
        self._forms[node] = {self._plan.homes[node]: local}

    def add_input(self, like: Node | None, value: Size | None = None) -> Node:
        layout = layout_of(like) if like and like.type else None
        self._inputs += 1
        return self._builder.add(
            Input(layout.strides if layout else (), self._inputs - 1, value), [], like and like.type
        )

    def to_save(self, step: Step) -> Node | None:
        local = self._form(step.operation.operands[0], step.operand(0))
        if local is None or local.type is None or layout_of(local):
            return local
        return Tensor(self._builder, local).stored().node

    def outputs(self, strides: Sequence[Shape | None]) -> list[Output]:
        """Each tensor gets memory of its own, since it is wrapped in a DTensor that knows of no aliases."""
        outputs, taken = list(self._graph.outputs), set()
        for number, node in returned(outputs).items():
            self._builder.origin = node.origin
            local = self._form(node, self._phase.outputs[number])
            if local is None:
                outputs[number] = Output(None)
                continue
            wanted = strides_like(strides[number] or (), local.shape)
            is_own = isinstance(local.base.op, InMemory) and local.base.inputs and local.base not in taken
            if not (is_own and _has_strides(local, wanted)):
                local = Tensor(self._builder, local).stored(wanted, distinct=True).node
            taken.add(local.base)
            outputs[number] = Output(local, wanted)
        return outputs

    def updates(self, updates: Sequence[Update]) -> list[Update]:
        local_updates = []
        for update in updates:
            home = self._plan.homes[update.target]
            target, value = self._form(update.target, home), self._form(update.value, home)
            if target and value and 0 not in target.shape:
                stored = (
                    value if isinstance(value.op, Store) else Tensor(self._builder, value).stored(distinct=True).node
                )
                local_updates.append(Update(target, stored))
        return local_updates

    def finish(self, outputs: Sequence[Output], updates: Sequence[Update] = ()) -> Graph:
        def with_reason(builder: Builder, node: Node, inputs: list[Node]) -> Node | None:
            if node not in self._reasons or not isinstance(node.op, Call):
                return None
            return builder.add(
                replace(node.op, target=replace(node.op.target, reason=self._reasons[node])), inputs, None
            )

        graph = self._builder.finish(outputs, updates)
        return rewrite(graph, with_reason) if self._reasons else graph

    def _argument(self, node: Node) -> Node | None:
        assert isinstance(node.op, Input)
        home, op, type = self._plan.homes[node], replace(node.op, position=self._inputs), node.type
        self._inputs += 1
        if self._rank not in home.mesh.ranks:
            self._builder.add(replace(op, strides=()), [], None)
            return None
        is_plain = self._phase is self._plan.forward and op.position not in self._constraints.arguments
        if type and not is_plain:
            type = replace(type, shape=home.local_shape(type.shape, self._rank))
            op = replace(op, strides=strides_like(op.strides, type.shape))
        return self._builder.add(op, [], type)

    def _form(self, node: Node, wanted: Sharding) -> Node | None:
        """This rank's piece of a value in a sharding, made from whichever other form of it is cheapest."""
        forms = self._forms[node]
        if node.type is None:
            return next(iter(forms.values()))
        if wanted in forms:
            return forms[wanted]
        if all(cost(node, form, wanted) for form in forms):
            self._make_fuller_form(node, wanted)
        source = min(forms, key=lambda form: cost(node, form, wanted))
        builder, piece, first_new = self._builder, forms[source], len(self._builder.nodes)
        moved = move(builder, piece and Tensor(builder, piece), node.tensor_type, source, wanted, self._rank)
        calls = [new for new in builder.nodes[first_new:] if collective_of(new)]
        if node.base in self._plan.reasons:
            self._reasons.update(dict.fromkeys(calls, self._plan.reasons[node.base]))
        if moved and calls and isinstance(node.op, InMemory):
            # A library call may rely on which dim is innermost.
            strides = strides_like(node.op.strides, moved.shape)
            moved = moved if _has_strides(moved.node, strides) or _is_row_major(node) else moved.stored(strides)
        forms[wanted] = moved and moved.node
        return forms[wanted]

    def _make_fuller_form(self, node: Node, wanted: Sharding) -> None:
        """If another use needs a form that `wanted` is only a slice of, one collective serves both."""
        for use in self._uses[node]:
            if not use.is_partial and cost(node, use, wanted) == 0 < cost(node, wanted, use):
                self._form(node, use)
                return

    def _from_first_rank(self, node: Node, local: Node | None, mesh: Mesh) -> Node | None:
        """Each rank has drawn its own numbers, and the first rank's count."""
        if node.type is None:
            return local
        first = Sharding.replicated(Mesh((1,), mesh.ranks[:1]))
        drawn = Tensor(self._builder, local) if local and self._rank == mesh.ranks[0] else None
        shared = move(self._builder, drawn, node.type, first, self._plan.homes[node], self._rank)
        return shared and shared.node


def _is_random(step: Step) -> bool:
    """Attention counts as random even with no dropout, and with dropout each piece keeps its own draw."""
    op = step.operation.op
    is_seeded = isinstance(op, Call) and torch.Tag.nondeterministic_seeded in getattr(op.target, "tags", ())
    if not is_seeded or len(step.mesh.ranks) == 1:
        return False
    return not step.operation.factors and op.target not in ATTENTION  # type: ignore[attr-defined]


def _has_strides(node: Node, strides: Shape) -> bool:
    layout = layout_of(node)
    return layout is not None and all(
        extent == 1 or ours == wanted for extent, ours, wanted in zip(node.shape, layout.strides, strides)
    )


def _is_row_major(node: Node) -> bool:
    return _has_strides(node, dense_strides(node.shape))
