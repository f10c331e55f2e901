"""Propagation backwards: an op makes its result in the form that its users want, wherever that costs no more.

- Replicated work of which only a piece is wanted is done for that piece, and only on the mesh that wants it.
  So an all-reduce whose result would be sliced becomes a reduce-scatter.
- A view passes a resharding on to its source, where all the views of that tensor share it.
- The reduction of a partial value moves back to where it is smallest.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from meshfuse.graph.combiners import Combiner
from meshfuse.graph.factors import Cut, Operation, Share, Split
from meshfuse.graph.ir import Compound, Input, Node, Stream
from meshfuse.graph.symbolic import hint
from meshfuse.sharding.costs import size_in_bytes
from meshfuse.sharding.joint import Annotation, Saved, argument_behind
from meshfuse.sharding.linearity import only_moves
from meshfuse.sharding.placement import Ragged, Sharding
from meshfuse.sharding.plan import Plan, Step, common_share

Wants = dict[Node, list[Sharding]]

# One collective costs as much as this many bytes more in another, which breaks ties in favour of fewer.
_LATENCY_IN_BYTES = 1


def pull(steps: list[Step], plan: Plan, outputs: Iterable[tuple[Node, Sharding]]) -> Wants:
    """Improves the steps in place, and returns the forms in which each value is used."""
    wants: Wants = defaultdict(list)
    for node, sharding in outputs:
        wants[node].append(sharding)
    reduces_sooner = _cheaper_before(steps, plan, wants)
    for index, step in reversed(list(enumerate(steps))):
        operation = step.operation
        if not any(wants[result] for result in operation.results):
            continue  # it is only saved, and the backward has not been placed yet
        if not _is_fixed(operation) and operation.node not in plan.experts.splits:
            step = _on_the_wanted_mesh(step, plan, wants)
            for axis in step.mesh.axes:
                step = _in_the_wanted_form(step, axis, wants, (operation.node, axis) in reduces_sooner)
            steps[index] = plan.record(step)
        for number, operand in enumerate(operation.operands):
            wants[operand].append(step.operand(number))
    return wants


def _is_fixed(operation: Operation) -> bool:
    match operation.op:
        case Input() | Annotation():
            return True
        case Saved():
            return argument_behind(operation.operands[0]) is not None
        case Compound() as op:
            # Every rank draws, so that the generators stay in step, and any rank may need a number.
            gives_a_number = not operation.factors and not all(result.type for result in operation.results)
            return op.mutates or op.is_random or gives_a_number
    return False


def _on_the_wanted_mesh(step: Step, plan: Plan, wants: Wants) -> Step:
    operation = step.operation
    meshes = {want.mesh for result in operation.results for want in wants[result]}
    if len(meshes) > 1 or step.mesh in meshes or any(step.splits):
        return step
    (mesh,) = meshes
    shardings = [plan.made_in[operand] for operand in operation.operands]
    is_at_hand = all(sharding.is_replicated and sharding.mesh.includes(mesh) for sharding in shardings)
    computes_nothing = _shows_all_of_its_source(operation.node) or isinstance(operation.op, Saved)
    return Step.replicated(operation, mesh) if is_at_hand or computes_nothing else step


def _in_the_wanted_form(step: Step, axis: int, wants: Wants, reduces_sooner: bool) -> Step:
    operation, split = step.operation, step.splits[axis]
    used = {number: wants[result] for number, result in enumerate(operation.results) if result.type and wants[result]}
    if not used or any(want.mesh != step.mesh for shardings in used.values() for want in shardings):
        return step
    wanted = {number: common_share(shardings, axis) for number, shardings in used.items()}
    wanted = {number: None if isinstance(share, Ragged) else share for number, share in wanted.items()}
    first = next(iter(used))
    if isinstance(wanted[first], Combiner):
        return step

    is_wanted_whole = any(want.shares[axis] is None for want in used[first])
    is_view = _shows_all_of_its_source(operation.node) and (wanted[first] is not None or is_wanted_whole)
    is_view |= is_wanted_whole and _copies_a_broadcast(operation.node)
    if not (split is None or reduces_sooner or is_view):
        return step
    better = _split_giving(operation, wanted)
    if better and step.allows(axis, better, used[first][0]):
        return step.but(axis, better)
    # A view that cannot take the wanted cut keeps its own, and the resharding comes after it.
    return step.but(axis, None) if wanted[first] is None or (reduces_sooner and not is_view) else step


def _split_giving(operation: Operation, wanted: dict[int, Share]) -> Split | None:
    number, cut = next(iter(wanted.items()))
    if not isinstance(cut, Cut):
        return None
    split = Split((cut,), (cut,)) if isinstance(operation.op, Saved) else operation.split_from_result(number, cut)
    return split if split and all(split.results[number] == share for number, share in wanted.items()) else None


def _shows_all_of_its_source(node: Node) -> bool:
    return node.is_view and hint(node.numel) >= hint(node.inputs[0].numel)


def _copies_a_broadcast(node: Node) -> bool:
    """As grouped keys do, which are repeated for each head of queries."""
    source = node
    while len(source.inputs) == 1 and only_moves(source) and not isinstance(source.op, Stream):
        source = source.inputs[0]
    return source is not node and hint(source.numel) < hint(node.numel)


def _cheaper_before(steps: list[Step], plan: Plan, outputs: Iterable[Node]) -> set[tuple[Node, int]]:
    """The ops that run on terms along an axis, although reducing those before them would move no more bytes."""
    uses = Counter([*outputs, *(operand for step in steps for operand in set(step.operation.operands))])
    cheapest: dict[tuple[Node, int], int] = {}  # the least that reducing a value, or what it is made of, can cost
    found = set()

    def reduction_cost(node: Node, step: Step, axis: int) -> int:
        sharding = plan.made_in[node]
        if sharding.mesh != step.mesh or not isinstance(sharding.shares[axis], Combiner) or uses[node] > 1:
            return 0  # it is no term, or it is reduced anyway for another use
        return cheapest.get((node, axis), size_in_bytes(node) + _LATENCY_IN_BYTES)

    for step in steps:
        node = step.operation.node
        for axis in step.mesh.axes:
            if _runs_on_terms(step, axis):
                before = sum(reduction_cost(operand, step, axis) for operand in set(step.operation.operands))
                after = size_in_bytes(node) + _LATENCY_IN_BYTES
                cheapest[node, axis] = min(before, after)
                if before <= after:
                    found.add((node, axis))
    return found


def _runs_on_terms(step: Step, axis: int) -> bool:
    split = step.splits[axis]
    if split is None or _is_fixed(step.operation) or any(isinstance(share, Cut) for share in split.operands):
        return False
    return any(isinstance(share, Combiner) for share in split.operands)
