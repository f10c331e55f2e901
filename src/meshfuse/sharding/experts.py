"""Finds the rows of a mixture of experts, and cuts them as the experts are cut, so that the weights stay put.

A grouped matmul's rows are sorted by expert, so each rank's experts have one range of them, whose length depends on
the routing. That ragged cut spreads to all that is computed row by row. It ends at the indexing that sorts the tokens
and at the indexing that puts them back, and those become all-to-alls: see routing.py.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from meshfuse.graph.factors import Cut, Operation, Share, Split
from meshfuse.graph.ir import Accumulate, Compound, Gather, Input, Node, Scatter, View, looked_up, position
from meshfuse.graph.ops.call import Call
from meshfuse.graph.symbolic import Symbol, hint, leaves_of
from meshfuse.sharding.joint import Annotation, Constraints, JointGraph, Saved, argument_behind, is_copy
from meshfuse.sharding.placement import Mesh, Ragged, Sharding

# By a call's target and the ranks of its operands, of which the third is the offsets: how its operands and its results
# are cut. That is by ragged rows (r), by ragged columns (c), by experts (e) or not at all (_).
_GROUPED: dict[object, tuple[str, str]] = {
    ("aten._grouped_mm.default", (2, 3, 1)): ("re_", "r"),
    ("aten._grouped_mm.default", (2, 2, 1)): ("cr_", "e"),
    # What Hugging Face's models call in any dtype but bfloat16.
    ("transformers.grouped_mm_fallback.default", (2, 3, 1)): ("re_", "r"),
    ("meshfuse.product_of_each_group.default", (2, 2, 1)): ("cr_", "e"),
}


@dataclass(frozen=True)
class Routing:
    """One set of offsets, and the mesh axis that its experts lie along."""

    ends: Node
    mesh: Mesh
    axis: int
    rows: int
    lengths: tuple[Symbol, ...]  # the rows of each rank


@dataclass
class Experts:
    routings: list[Routing] = field(default_factory=list)
    splits: dict[Node, tuple[Routing, Split]] = field(default_factory=dict)  # by each op's node


def is_grouped(operation: Operation) -> bool:
    """Whether it multiplies each group of rows by its expert's weight, or makes the gradients of that."""
    return _grouped_form(operation) in _GROUPED


def _grouped_form(operation: Operation) -> tuple[str, tuple[int, ...]] | None:
    if not isinstance(operation.op, Call) or not all(node.type for node in operation.operands):
        return None
    return str(operation.op.target), tuple(len(node.shape) for node in operation.operands)


def moves_rows(operation: Operation) -> bool:
    """Whether it reads or writes whole rows of a matrix, each where one element of an index says."""
    op, operands = operation.op, operation.operands
    if not isinstance(op, Gather | Scatter | Accumulate) or len(operands) != (2 if isinstance(op, Gather) else 3):
        return False
    table, index = operands[0], operands[-1]
    if len(table.shape) != 2 or len(index.shape) != 2 or not isinstance(index.op, View):
        return False
    column = position(1, index.shape)
    is_by_row = all(column not in leaves_of(entry) for entry in index.op.index) and table.shape[1] == index.shape[1]
    is_fixed = all(isinstance(node.shape[0], int) for node in (table, index))
    return is_by_row and is_fixed and op.index == (looked_up(0, table.shape[0]), column)


def find_experts(joint: JointGraph, constraints: Constraints) -> Experts:
    every = joint.forward_operations + joint.backward_operations
    return _Search(every, joint, constraints).run() if any(map(is_grouped, every)) else Experts()


class _Search:
    def __init__(self, every: list[Operation], joint: JointGraph, constraints: Constraints) -> None:
        self.every, self.joint, self.constraints = every, joint, constraints
        self.producer = {result: each for each in every for result in each.results}
        self.users: dict[Node, list[Operation]] = {result: [] for result in self.producer}
        for each in every:
            for operand in each.operands:
                self.users[operand].append(each)
        self.found = Experts()

    def run(self) -> Experts:
        grouped, in_forward = list(filter(is_grouped, self.every)), set(self.joint.forward.nodes)
        for ends in dict.fromkeys(_unsaved(each.operands[2]) for each in grouped):
            products = [each for each in grouped if _unsaved(each.operands[2]) is ends]
            routing = self._routing(ends, products[0]) if ends in in_forward else None
            splits = self._spread(routing, products) if routing else {}
            if routing and self._can_come_first(ends, splits):
                self.found.routings.append(routing)
                self.found.splits |= {each.node: (routing, split) for each, split in splits.items()}
        return self.found

    def _routing(self, ends: Node, product: Operation) -> Routing | None:
        rows, weights = product.operands[:2]
        argument = argument_behind(weights)
        if argument is None or len(weights.shape) != 3 or not isinstance(count := rows.shape[0], int):
            return None
        assert isinstance(argument.op, Input)
        number = argument.op.position
        sharding = self.constraints.gathered.get(number) or self.constraints.arguments.get(number)
        if sharding is None or sharding.mesh != self.constraints.everyone:
            return None
        for axis, ranks in enumerate(sharding.mesh.shape):
            if self._share_of(weights, sharding, axis) == Cut(0, 1, ranks):
                names = (f"routed{len(self.found.routings)}_{rank}" for rank in range(ranks))
                return Routing(
                    ends, sharding.mesh, axis, count, tuple(Symbol(name, 0, count // ranks) for name in names)
                )
        return None

    def _share_of(self, node: Node, of_argument: Sharding, axis: int) -> Share:
        """For a view or a copy of an argument."""
        if isinstance(node.op, Input):
            return of_argument.shares[axis]
        share = self._share_of(node.inputs[0], of_argument, axis)
        split = self.producer[node].split_from_operand(0, share) if isinstance(share, Cut) else None
        return split.results[0] if split else None

    def _spread(self, routing: Routing, products: list[Operation]) -> dict[Operation, Split]:
        by_expert = Cut(0, 1, len(routing.lengths))
        rows, columns = (Ragged(dim, 1, routing.rows, routing.lengths) for dim in (0, 1))
        shares: dict[str, Share] = {"r": rows, "c": columns, "e": by_expert, "_": None}
        splits = {
            each: Split(*(tuple(map(shares.get, letters)) for letters in _GROUPED[_grouped_form(each)]))
            for each in products
        }
        ragged: dict[Node, Ragged] = {}
        pending = [pair for each, split in splits.items() for pair in _ragged_in(each, split)]
        for node, cut in pending:
            if node in ragged or not _is_wide(node, cut):
                continue
            ragged[node] = cut
            for neighbour in (self.producer[node], *self.users[node]):
                is_free = neighbour not in splits and neighbour.node not in self.found.splits
                if is_free and not moves_rows(neighbour) and (split := _following(neighbour, node, cut)):
                    splits[neighbour] = split
                    pending += _ragged_in(neighbour, split)
        for each in filter(moves_rows, self.every):
            if (split := _routed(each, ragged, routing)) and each.node not in self.found.splits:
                splits[each] = split
        return splits

    def _can_come_first(self, ends: Node, splits: dict[Operation, Split]) -> bool:
        """Whether the offsets can be computed before any row is, without passing a call that has an effect."""
        place = self.every.index(self.producer[ends])
        first = min(map(self.every.index, splits))
        needed = {ends}
        for each in reversed(self.every[first : place + 1]):
            if not needed.isdisjoint(each.results):
                needed.update(each.operands)
            has_an_effect = isinstance(each.op, Compound) and (each.op.mutates or each.op.is_random)
            if has_an_effect or (each in splits and not needed.isdisjoint(each.results)):
                return False
        return True


def _unsaved(node: Node) -> Node:
    """What it is only a copy of."""
    while is_copy(node) and node.dtype == node.inputs[0].dtype:
        node = node.inputs[0]
    return node


def _is_wide(node: Node, cut: Ragged) -> bool:
    """A number for each row, or a broadcast of that, is cheap to keep whole, and to slice where it is used."""
    return bool(node.base.inputs) and hint(node.base.numel) > hint(cut.extent) and argument_behind(node) is None


def _ragged_in(operation: Operation, split: Split) -> Iterator[tuple[Node, Ragged]]:
    pairs = zip(operation.operands + operation.results, split.operands + split.results)
    return ((node, share) for node, share in pairs if isinstance(share, Ragged))


def _following(operation: Operation, node: Node, cut: Ragged) -> Split | None:
    """How an op runs on the same rows as one of its tensors."""
    if isinstance(operation.op, Saved):
        return Split((cut,), (cut,))
    if isinstance(operation.op, Annotation | Compound):  # the library does not take every piece that may be empty
        return None
    plain = Cut(cut.dim, cut.outer, cut.extent)
    if node in operation.results:
        split = operation.split_from_result(0, plain)
    else:
        split = operation.split_from_operand(operation.operands.index(node), plain)
    if split is None or any(
        factor.is_looked_up and factor.operands[0] for factor in operation.factors if split.operands[0]
    ):
        return None

    def ragged(share: Share) -> Share:
        return replace(cut, dim=share.dim, outer=share.outer) if isinstance(share, Cut) else share

    split = Split(tuple(map(ragged, split.operands)), tuple(map(ragged, split.results)))
    is_a_whole_dim = all(each.shape[share.dim] == share.extent for each, share in _ragged_in(operation, split))
    return split if is_a_whole_dim else None


def _routed(operation: Operation, ragged: dict[Node, Ragged], routing: Routing) -> Split | None:
    """Each side is cut as the experts' rows are if it has those, and evenly if not. The index stays whole."""
    result = operation.results[0]
    table, walked = (
        (operation.operands[0], result) if isinstance(operation.op, Gather) else (result, operation.operands[1])
    )
    if not any(node in ragged for node in (table, walked)) or any(
        ragged[x].dim for x in (table, walked) if x in ragged
    ):
        return None

    def cut_of(node: Node) -> Share:
        placements = [0 if axis == routing.axis else None for axis in routing.mesh.axes]
        return ragged.get(node) or Sharding.of(routing.mesh, placements, node.shape).shares[routing.axis]

    if isinstance(operation.op, Gather):
        return Split((cut_of(table), None), (cut_of(walked),))
    return Split((cut_of(table), cut_of(walked), None), (cut_of(table),))
