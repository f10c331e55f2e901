"""Finds the dims of variables that the factor rules cut together, such as the heads of four projections."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from meshfuse.graph.factors import Cut, Operation
from meshfuse.graph.ir import Input, Node
from meshfuse.search.problem import Problem
from meshfuse.sharding.experts import is_grouped
from meshfuse.sharding.joint import argument_behind


@dataclass(frozen=True)
class Linked:
    """Dims that can all be sharded with no resharding between them."""

    dims: tuple[tuple[int, int], ...]  # the number of each variable, with its dim
    reach: int  # how many values of the forward are cut with them


def linked_dims(problem: Problem, axis: int) -> list[Linked]:
    """It depends on the axis, since a cut into more pieces passes through fewer reshapes."""
    trace, mesh = problem.traces[0], problem.mesh
    joint = trace.sharded.joint
    inputs = joint.forward.inputs
    touching: dict[Node, list[Operation]] = defaultdict(list)
    for operation in joint.forward_operations:
        for node in dict.fromkeys(operation.operands + operation.results):
            touching[node].append(operation)

    starts: dict[tuple[Node, Cut], tuple[int, int]] = {}
    for position, number in trace.variables.items():
        variable = problem.variables[number]
        for dim in range(len(variable.shape)):
            choices = tuple(dim if other == axis else None for other in mesh.axes)
            if variable.allows(choices, mesh) and isinstance(cut := variable.stored(choices, mesh).shares[axis], Cut):
                starts[inputs[position], cut] = number, dim

    found: list[Linked] = []
    covered: set[tuple[int, int]] = set()
    for start in sorted(starts, key=starts.__getitem__):
        if starts[start] not in covered:
            reached = _spread(start, touching)
            dims: dict[int, int] = {}
            for number, dim in (starts[each] for each in reached if each in starts):
                dims.setdefault(number, dim)
            covered.update(dims.items())
            found.append(Linked(tuple(sorted(dims.items())), len(reached)))
    return found


def expert_dims(problem: Problem) -> Linked:
    """The first dim of the weights of grouped matmuls. No factor links them, since the routing comes between."""
    trace, numbers = problem.traces[0], set()
    for operation in filter(is_grouped, trace.sharded.joint.forward_operations):
        weights = argument_behind(operation.operands[1])
        if weights and isinstance(weights.op, Input) and weights.op.position in trace.variables:
            numbers.add(trace.variables[weights.op.position])
    return Linked(tuple((number, 0) for number in sorted(numbers)), reach=0)


def _spread(start: tuple[Node, Cut], touching: dict[Node, list[Operation]]) -> list[tuple[Node, Cut]]:
    """Each value keeps the first cut that reaches it."""
    reached, seen = [start], {start[0]}
    for node, cut in reached:
        for operation in touching[node]:
            for other, other_cut in _cut_with(operation, node, cut):
                if other not in seen:
                    seen.add(other)
                    reached.append((other, other_cut))
    return reached


def _cut_with(operation: Operation, node: Node, cut: Cut) -> Iterator[tuple[Node, Cut]]:
    if isinstance(operation.op, Input):
        return
    if node in operation.results:
        split = operation.split_from_result(operation.results.index(node), cut)
    else:
        split = operation.split_from_operand(operation.operands.index(node), cut)
    shares = split.operands + split.results if split else ()
    for other, share in zip(operation.operands + operation.results, shares):
        if isinstance(share, Cut):
            yield other, share
