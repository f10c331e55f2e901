"""Turns a plan into one rank's graphs: each op rebuilt for its piece, with collectives where placements differ.

Every rank walks the same steps in the same order, also those on meshes that it is no part of, so collectives match.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from meshfuse.graph.builder import Builder, Tensor, rewrite
from meshfuse.graph.gradients import zeros_for_gradient
from meshfuse.graph.ir import Compound, Graph, InMemory, Input, Node, Output, Shape, Store, Stream, TensorType, Update
from meshfuse.graph.layout import has_strides, layout_of
from meshfuse.graph.ops.collective import collective_of
from meshfuse.graph.pieces import rebuild_for_piece
from meshfuse.graph.symbolic import Size
from meshfuse.sharding.experts import is_grouped, moves_rows
from meshfuse.sharding.forms import Forms, strides_like
from meshfuse.sharding.joint import Annotation, Constraints, JointGraph, Saved, returned, strides_of
from meshfuse.sharding.microbatches import plan_pipeline
from meshfuse.sharding.placement import Mesh, Sharding
from meshfuse.sharding.plan import Bucket, Plan, Step
from meshfuse.sharding.routing import count_rows, own_groups, routed
from meshfuse.sharding.schedule import schedule
from meshfuse.sharding.transfer import move
from meshfuse.sharding.wide_terms import has_wide_terms, rebuild_with_wide_terms


@dataclass(frozen=True)
class LocalGraphs:
    """The forward takes every argument, and returns the results, then the saved values, then the sizes.

    The backward takes the sizes, the saved values and the tangents, and returns a gradient for each argument.
    A tensor that this rank has no part of is None. Each piece that comes in or goes out is dense: see `strides_like`.
    """

    forward: Graph
    backward: Graph | None
    sizes: tuple[Size, ...]


def partition(
    joint: JointGraph, plan: Plan, constraints: Constraints, rank: int, zeroed: Collection[Node] = ()
) -> LocalGraphs:
    """`zeroed` are nodes of the backward that only absent gradients reach. Their collectives still run."""
    saving = [step for step in plan.backward.steps if isinstance(step.operation.op, Saved)]
    forward = _LocalGraph(joint.forward, plan.forward.steps + saving, plan.forward.outputs, plan, constraints, rank)
    plain = {node for number, node in enumerate(joint.forward.inputs) if number not in constraints.arguments}
    forward.run(plan.forward.steps, plain)
    outputs = forward.outputs([output.strides or () for output in joint.forward.outputs])
    all_sizes = (*joint.sizes, *(length for routing in plan.experts.routings for length in routing.lengths))
    updates, sizes = forward.updates(), [Output(size) for size in all_sizes]
    if joint.backward is None:
        return LocalGraphs(forward.finish(outputs + sizes, updates), None, all_sizes)

    computing = [step for step in plan.backward.steps if not isinstance(step.operation.op, Saved)]
    backward = _LocalGraph(joint.backward, computing, plan.backward.outputs, plan, constraints, rank)
    for size in all_sizes:
        backward.take_size(size)
    for step in saving:
        saved = forward.to_save(step)
        backward.take_saved(step.operation.node, saved)
        outputs += [Output(saved)] if saved else []
    backward.run(computing, zeroed=zeroed)
    gradients = backward.outputs([strides_of(argument) for argument in joint.forward.inputs])
    return LocalGraphs(forward.finish(outputs + sizes, updates), backward.finish(gradients), all_sizes)


def _among_alike_ranks(builder: Builder, node: Node, inputs: list[Node]) -> Node | None:
    collective = collective_of(node)
    return builder.add(replace(collective, ranks_are_alike=True), inputs, None) if collective else None


class _LocalGraph:
    """One rank's forward or backward, as it is built."""

    def __init__(
        self,
        graph: Graph,
        steps: Sequence[Step],
        outputs: dict[int, Sharding],
        plan: Plan,
        constraints: Constraints,
        rank: int,
    ) -> None:
        self._graph, self._outputs, self._made_in, self._rank = graph, outputs, plan.made_in, rank
        uses: dict[Node, list[Sharding]] = defaultdict(list)
        for step in steps:
            for number, operand in enumerate(step.operation.operands):
                uses[operand].append(step.operand(number))
        for number, node in returned(graph.outputs).items():
            uses[node].append(outputs[number])
        for update in graph.updates:
            uses[update.value].append(plan.made_in[update.target])
        shardings = {*plan.made_in.values(), *(use for each in uses.values() for use in each)}
        self._ranks_are_alike = all(each.mesh == constraints.everyone and each.is_even for each in shardings)
        self._plan, self._uses, self._builder = plan, uses, Builder()
        self._forms = Forms(self._builder, plan, uses, rank)
        self._input_count = 0

    def run(self, steps: Sequence[Step], plain_inputs: Collection[Node] = (), zeroed: Collection[Node] = ()) -> None:
        """Plain inputs are no pieces, and come with the strides that they were traced with."""
        is_a_step = bool(self._graph.updates) and any(isinstance(x.op, Annotation) for x in self._graph.nodes)
        is_forward = self._outputs is self._plan.forward.outputs
        if is_forward and (pipeline := plan_pipeline(self._graph, self._plan, self._rank)):
            ordered, self._forms.microbatched = pipeline.order, pipeline.transfers
            self._ranks_are_alike = True  # those of one stage, which are all that share a collective
        else:
            ordered = schedule(steps, self._plan, self._uses, trains=not is_forward or is_a_step)
        self._forms.expect(each for each in ordered if isinstance(each, Bucket))
        for step in ordered:
            if isinstance(step, Bucket):
                self._forms.make_together(step)
                continue
            node = step.operation.node
            self._builder.origin = node.origin
            pieces = (
                [self._piece_of_input(node, node in plain_inputs)] if isinstance(node.op, Input) else self._run(step)
            )
            for result, piece in zip(step.operation.results, pieces):
                if piece and result in zeroed:
                    piece = zeros_for_gradient(self._builder, piece) or piece
                if has_wide_terms(result, self._made_in[result]):
                    self._forms.define_from_wide_terms(result, piece)
                elif isinstance(step.operation.op, Compound) and step.operation.op.is_random and result.type:
                    self._forms.define(result, self._from_first_rank(result, piece))
                else:
                    self._forms.define(result, piece)
                for routing in (each for each in self._plan.experts.routings if each.ends is result):
                    ends = self._forms.get(result, Sharding.replicated(routing.mesh))
                    assert ends is not None
                    count_rows(self._builder, routing, ends)

    def take_size(self, size: Size) -> None:
        self._input(None, value=size)

    def take_saved(self, node: Node, saved: Node | None) -> None:
        """`saved` is a node of the forward, and None if this rank has no part of it."""
        layout = layout_of(saved) if saved and saved.type else None
        self._forms.define(node, saved and self._input(saved.type, layout.strides if layout else ()))

    def to_save(self, step: Step) -> Node | None:
        piece = self._forms.get(step.operation.operands[0], step.operand(0))
        if piece is None or piece.type is None or layout_of(piece):
            return piece
        return Tensor(self._builder, piece).stored().node

    def outputs(self, strides: Sequence[Shape]) -> list[Output]:
        """Each tensor gets memory of its own, since it is wrapped in a DTensor that knows of no aliases."""
        outputs, taken = list(self._graph.outputs), set()
        for number, node in returned(outputs).items():
            self._builder.origin = node.origin
            piece = self._forms.get(node, self._outputs[number])
            if piece is None:
                outputs[number] = Output(None)
                continue
            wanted = strides_like(strides[number], piece.shape)
            is_made_here = isinstance(piece.base.op, InMemory) and bool(piece.base.inputs)
            if not is_made_here or piece.base in taken or not has_strides(piece, wanted):
                piece = Tensor(self._builder, piece).stored(wanted, distinct=True).node
            taken.add(piece.base)
            outputs[number] = Output(piece, wanted)
        return outputs

    def updates(self) -> list[Update]:
        updates = []
        for update in self._graph.updates:
            sharding = self._made_in[update.target]
            target, value = self._forms.get(update.target, sharding), self._forms.get(update.value, sharding)
            if target and value and 0 not in target.shape:
                if not isinstance(value.op, Store):
                    value = Tensor(self._builder, value).stored(distinct=True).node
                updates.append(Update(target, value))
        return updates

    def finish(self, outputs: Sequence[Output], updates: Sequence[Update] = ()) -> Graph:
        graph = self._forms.finished(self._builder.finish(outputs, updates))
        return rewrite(graph, _among_alike_ranks) if self._ranks_are_alike else graph

    def _run(self, step: Step) -> Sequence[Node | None]:
        operation = step.operation
        operands = [self._forms.get(node, step.operand(number)) for number, node in enumerate(operation.operands)]
        if self._rank not in step.mesh.ranks:
            return [None] * len(operation.results)
        if isinstance(operation.op, Annotation | Saved):
            return operands
        if isinstance(operation.op, Stream):
            operation = replace(operation, op=replace(operation.op, ranks_are_alike=self._ranks_are_alike))
        pieces, splits = [x for x in operands if x], step.pieces(self._rank)
        routing, _ = self._plan.experts.splits.get(operation.node, (None, None))
        if routing and is_grouped(operation):
            return own_groups(self._builder, step, routing.axis, pieces, self._rank)
        if routing and moves_rows(operation):
            return [routed(self._builder, step, routing.axis, pieces, self._rank)]
        if wide := [result for result in operation.results if has_wide_terms(result, self._made_in[result])]:
            return rebuild_with_wide_terms(self._builder, operation, pieces, splits, wide)
        return rebuild_for_piece(self._builder, operation, pieces, splits)

    def _piece_of_input(self, node: Node, is_plain: bool) -> Node | None:
        assert isinstance(node.op, Input)
        sharding = self._made_in[node]
        if self._rank not in sharding.mesh.ranks:
            self._input(None)
            return None
        if is_plain:
            return self._input(node.type, node.op.strides, node.op.value)
        type = replace(node.tensor_type, shape=sharding.local_shape(node.shape, self._rank))
        return self._input(type, strides_like(node.op.strides, type.shape))

    def _input(self, type: TensorType | None, strides: Shape = (), value: Size | None = None) -> Node:
        self._input_count += 1
        return self._builder.add(Input(strides, self._input_count - 1, value), [], type)

    def _from_first_rank(self, node: Node, piece: Node | None) -> Node | None:
        """Each rank has drawn its own numbers, and the first rank's count."""
        sharding = self._made_in[node]
        first = Sharding.replicated(Mesh((1,), sharding.mesh.ranks[:1]))
        drawn = Tensor(self._builder, piece) if piece and self._rank in first.mesh.ranks else None
        shared = move(self._builder, drawn, node.tensor_type, first, sharding, self._rank)
        return shared.node if shared else None
