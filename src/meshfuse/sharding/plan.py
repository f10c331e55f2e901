"""The decisions of propagation, as plain data that is the same on every rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from meshfuse.errors import ShardingError
from meshfuse.graph.combiners import Combiner
from meshfuse.graph.factors import Cut, Operation, Share, Split
from meshfuse.graph.ir import Node
from meshfuse.graph.pieces import Span
from meshfuse.sharding.costs import size_in_bytes
from meshfuse.sharding.experts import Experts
from meshfuse.sharding.placement import Mesh, Sharding, are_disjoint


@dataclass(frozen=True)
class Step:
    """How one op runs: on which mesh, and split how along each axis. None repeats it along that axis."""

    operation: Operation
    mesh: Mesh
    splits: tuple[Split | None, ...]

    @staticmethod
    def replicated(operation: Operation, mesh: Mesh) -> Step:
        return Step(operation, mesh, (None,) * len(mesh.shape))

    @staticmethod
    def placed(operation: Operation, sharding: Sharding) -> Step:
        """For an input or an identity, all of whose tensors live alike."""
        splits = (Split((share,) * len(operation.operands), (share,)) if share else None for share in sharding.shares)
        return Step(operation, sharding.mesh, tuple(splits))

    @staticmethod
    def following(operation: Operation, first: Sharding) -> Step:
        """The step that takes its first operand exactly as it is."""
        splits = [operation.split_from_operand(0, share) if isinstance(share, Cut) else None for share in first.shares]
        step = Step(operation, first.mesh, tuple(splits))
        if step.operand(0) != first:
            origin = operation.node.origin
            raise ShardingError(
                f"{origin.op} has no sharding rule, so it cannot write to a sharded tensor\n  at {origin}"
            )
        return step

    def operand(self, number: int) -> Sharding:
        return Sharding(self.mesh, tuple(split.operands[number] if split else None for split in self.splits))

    def result(self, number: int) -> Sharding:
        return Sharding(self.mesh, tuple(split.results[number] if split else None for split in self.splits))

    def but(self, axis: int, split: Split | None) -> Step:
        return replace(self, splits=(*self.splits[:axis], split, *self.splits[axis + 1 :]))

    def allows(self, axis: int, split: Split, source: Sharding) -> bool:
        """Whether a split that `source` suggests along an axis goes with those along the others."""
        for other, taken in enumerate(self.splits):
            is_nested = taken == split and source.shares[other] == source.shares[axis]
            if other != axis and taken and not is_nested and not all(map(_coexist, _shares(taken), _shares(split))):
                return False
        return True

    def pieces(self, rank: int) -> list[tuple[Split, Span]]:
        """Which part of the work is a rank's."""
        operation, pieces = self.operation, []
        tensors = [*map(self.operand, range(len(operation.operands))), *map(self.result, range(len(operation.results)))]
        for axis, split in enumerate(self.splits):
            cut = next((tensor for tensor in tensors if isinstance(tensor.shares[axis], Cut)), None)
            if split and cut:
                pieces.append((split, cut.span(axis, rank)))
        return pieces


def _shares(split: Split) -> tuple[Share, ...]:
    return split.operands + split.results


def _coexist(left: Share, right: Share) -> bool:
    if isinstance(left, Cut) and isinstance(right, Cut):
        return are_disjoint(left, right)
    # A sum of maxima is not the maximum of the sums.
    return left is right or not (isinstance(left, Combiner) and isinstance(right, Combiner))


Move = tuple[Node, Sharding]  # a value, and a form in which it is needed


@dataclass(eq=False)
class Bucket:
    """Reshardings that are made together, by one collective if they can be."""

    moves: list[Move] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(size_in_bytes(node) for node, _ in self.moves)


@dataclass
class Phase:
    """The forward or the backward."""

    steps: list[Step] = field(default_factory=list)
    outputs: dict[int, Sharding] = field(default_factory=dict)  # of the tensors, by position


@dataclass
class Plan:
    forward: Phase = field(default_factory=Phase)
    backward: Phase = field(default_factory=Phase)
    made_in: dict[Node, Sharding] = field(default_factory=dict)  # the sharding that each value has when it is made
    experts: Experts = field(default_factory=Experts)
    stages: dict[Node, Mesh] = field(default_factory=dict)  # of the ops of a pipeline
    gathered: dict[Node, Sharding] = field(default_factory=dict)  # how each fully sharded value is used
    striped: dict[Node, Sharding] = field(default_factory=dict)  # how each sharded sequence is used
    reasons: dict[Node, str] = field(default_factory=dict)  # why a value is gathered, where no rule gave a choice

    def record(self, step: Step) -> Step:
        self.made_in.update({result: step.result(number) for number, result in enumerate(step.operation.results)})
        return step

    def __str__(self) -> str:
        """Each op, with the ranks that run it and what each has of its results."""
        return "\n".join(
            f"{step.operation.node.origin.op or step.operation.op} on {list(step.mesh.ranks)}: "
            + ", ".join(str(list(step.result(number).shares)) for number in range(len(step.operation.results)))
            for step in self.forward.steps + self.backward.steps
        )


def common_share(shardings: Sequence[Sharding], axis: int) -> Share:
    """The share that they all have, or else the whole tensor, from which any other is a local slice."""
    shares = {sharding.shares[axis] for sharding in shardings}
    return shares.pop() if len(shares) == 1 else None
