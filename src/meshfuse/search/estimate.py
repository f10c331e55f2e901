"""Predicts a candidate's time, and roughly its memory, from the steps that propagation chose.

It builds no rank's graph, and so is quick enough to be asked about every candidate.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.factors import Cut, Share, operations
from meshfuse.graph.ir import ALONG_A_DIM, Compound, Input, Node, Role, Store, TensorType
from meshfuse.graph.layout import dense_strides
from meshfuse.graph.ops.collective import Collective
from meshfuse.graph.symbolic import hint
from meshfuse.pipeline import Sharded
from meshfuse.search.problem import Candidate, Problem
from meshfuse.sharding.costs import cost
from meshfuse.sharding.experts import moves_rows
from meshfuse.sharding.joint import Saved, returned
from meshfuse.sharding.placement import Sharding
from meshfuse.sharding.plan import Phase, Plan, Step
from meshfuse.sharding.schedule import BUCKET_BYTES
from meshfuse.sharding.transfer import move

Shares = tuple[Share, ...]

_OPTIMIZER_PASSES = 7  # it reads a parameter, its gradient and two moments, and writes all but the gradient


@dataclass(frozen=True)
class Estimate:
    seconds: float
    rough_memory: int


@dataclass
class _Times:
    """Of one phase, in seconds."""

    compute: float = 0.0
    awaited: float = 0.0  # collectives that the next op needs
    background: float = 0.0  # gathers of weights and reductions of gradients


class Estimator:
    """Remembers the cost of each piece and each resharding, which most candidates have in common."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._mesh, self._machine = problem, problem.mesh, problem.machine
        self._rank = problem.mesh.ranks[0]
        self._local_bytes: dict[tuple[TensorType, Shares], int] = {}
        self._reshardings: dict[tuple[TensorType, Shares, Shares], tuple[float, float]] = {}

    def estimate(self, candidate: Candidate) -> Estimate:
        problem, state = self._problem, self._problem.state(candidate)
        programs = [problem.propagated(trace, candidate) for trace in problem.traces]
        seconds = _OPTIMIZER_PASSES * state.gradients / self._machine.bandwidth
        for times in zip(*map(self._times_of_phases, programs)):
            compute = problem.total([each.compute for each in times])
            awaited = problem.total([each.awaited for each in times])
            background = problem.total([each.background for each in times])
            seconds += compute + awaited + background - self._machine.overlap * min(background, compute)

        saved = problem.total([self._saved_bytes(program.plan) for program in programs])
        steps = programs[0].plan.forward.steps + programs[0].plan.backward.steps
        working = max((self._bytes_touched(step) for step in steps if _uses_memory(step)), default=0)
        return Estimate(seconds, int(max(state.held + max(saved, state.gradients) + working, state.peak)))

    def _times_of_phases(self, program: Sharded) -> Iterator[_Times]:
        joint, plan = program.joint, program.plan
        saving = [step for step in plan.backward.steps if isinstance(step.operation.op, Saved)]
        forward = replace(plan.forward, steps=plan.forward.steps + saving)
        yield self._times(forward, returned(joint.forward.outputs), plan, gradients=set())
        if joint.backward:
            computing = [step for step in plan.backward.steps if not isinstance(step.operation.op, Saved)]
            backward = replace(plan.backward, steps=computing)
            yield self._times(backward, returned(joint.backward.outputs), plan, _unawaited(computing))

    def _times(self, phase: Phase, outputs: dict[int, Node], plan: Plan, gradients: set[Node]) -> _Times:
        times = _Times(compute=sum(map(self._compute_time, phase.steps)))
        times.awaited = sum(self._routing_time(step, plan) for step in phase.steps)
        first_bucket = 0.0
        for node, forms in _other_forms(phase, outputs, plan).items():
            latency, transfer = self._resharding_times(node, plan.made_in[node], forms)
            if node in plan.gathered or (node in gradients and plan.made_in[node].is_partial):
                bucket = BUCKET_BYTES.get(node.device.type, 1)
                times.background += transfer + latency * min(hint(node.numel) * node.dtype.itemsize / bucket, 1)
                first_bucket = max(first_bucket, latency)
            else:
                times.awaited += transfer + latency
        times.awaited += first_bucket
        return times

    def _compute_time(self, step: Step) -> float:
        """Generated ops fuse, so only those that must touch memory count."""
        if not _uses_memory(step):
            return 0.0
        operation, nbytes = step.operation, self._bytes_touched(step)
        multiplications = operation.op.cost(operation).multiplications if isinstance(operation.op, Compound) else 0
        if not multiplications:
            return nbytes / self._machine.bandwidth
        dtype = next(operand.dtype for operand in operation.operands if operand.type)
        return self._machine.compute_time(multiplications * self._part_of_work(step), dtype, nbytes)

    def _routing_time(self, step: Step, plan: Plan) -> float:
        """Of the all-to-all that takes rows to their experts or back, if each rank's experts get as many."""
        routing, _ = plan.experts.splits.get(step.operation.node, (None, None))
        if routing is None or not moves_rows(step.operation):
            return 0.0
        link = self._machine.link_among(self._mesh.line(routing.axis, self._rank))
        ranks, indexed = len(routing.lengths), step.operation.operands[-1]
        nbytes = hint(indexed.numel) * step.operation.node.dtype.itemsize / ranks
        return link.latency + nbytes * (ranks - 1) / ranks / link.bandwidth

    def _part_of_work(self, step: Step) -> float:
        """The first rank's. Where two axes have one split, the later cuts the pieces of the earlier."""
        lengths = {split: span.length for split, span in step.pieces(self._rank)}
        part = 1.0
        for split, length in lengths.items():
            cut = next(share for share in split.operands + split.results if isinstance(share, Cut))
            part *= hint(length) / hint(cut.extent)
        return part

    def _bytes_touched(self, step: Step) -> int:
        operation = step.operation
        operands = sum(self._bytes(node, _operand_shares(step, n)) for n, node in enumerate(operation.operands))
        return operands + sum(self._bytes(node, step.result(n).shares) for n, node in enumerate(operation.results))

    def _saved_bytes(self, plan: Plan) -> int:
        saving = (step for step in plan.backward.steps if isinstance(step.operation.op, Saved))
        forms = ((step.operation.operands[0], _operand_shares(step, 0)) for step in saving)
        return sum(self._bytes(node, shares) for node, shares in forms if not isinstance(node.op, Input))

    def _bytes(self, node: Node, shares: Shares) -> int:
        if node.type is None:
            return 0
        if (node.type, shares) not in self._local_bytes:
            shape = Sharding(self._mesh, shares).local_shape(node.shape, self._rank)
            self._local_bytes[node.type, shares] = math.prod(map(hint, shape)) * node.dtype.itemsize
        return self._local_bytes[node.type, shares]

    def _resharding_times(self, node: Node, made_in: Sharding, forms: Iterable[Shares]) -> tuple[float, float]:
        """The latency and the transfer of making each form from the cheapest at hand, with the fullest first."""
        at_hand, latency, transfer = [made_in], 0.0, 0.0
        for shares in sorted(forms, key=lambda shares: -shares.count(None)):
            wanted = Sharding(self._mesh, shares)
            source = min(at_hand, key=lambda form: cost(node, form, wanted))
            key = node.tensor_type, source.shares, shares
            if key not in self._reshardings:
                self._reshardings[key] = self._time_collectives(node.tensor_type, source, wanted)
            latency, transfer = latency + self._reshardings[key][0], transfer + self._reshardings[key][1]
            at_hand.append(wanted)
        return latency, transfer

    def _time_collectives(self, type: TensorType, have: Sharding, want: Sharding) -> tuple[float, float]:
        """Of those that the resharding really takes, each as a ring."""
        builder, shape = Builder(), have.local_shape(type.shape, self._rank)
        piece = Tensor(builder, builder.add(Input(dense_strides(shape), 0), [], replace(type, shape=shape)))
        move(builder, piece, type, have, want, self._rank)
        latency = transfer = 0.0
        for operation in operations(builder.finish([])):
            if isinstance(collective := operation.op, Collective):
                link, ranks = self._machine.link_among(collective.team.ranks), collective.team.size
                rounds = 2 if collective.kind == "all_reduce" else 1
                nbytes = collective.cost(operation).bytes
                latency += link.latency
                transfer += rounds * nbytes * (ranks - 1) / ranks / link.bandwidth
                transfer += 2 * nbytes / self._machine.bandwidth  # to pack or unpack it
        return latency, transfer


def _uses_memory(step: Step) -> bool:
    return isinstance(step.operation.op, Compound | Store | ALONG_A_DIM)


def _operand_shares(step: Step, number: int) -> Shares:
    return tuple([split.operands[number] if split else None for split in step.splits])


def _other_forms(phase: Phase, outputs: dict[int, Node], plan: Plan) -> dict[Node, dict[Shares, None]]:
    """The forms in which each value is needed, apart from the one that it is made in."""
    uses = [(node, phase.outputs[number].shares) for number, node in outputs.items()]
    for step in phase.steps:
        uses += [(node, _operand_shares(step, number)) for number, node in enumerate(step.operation.operands)]
    forms: dict[Node, dict[Shares, None]] = defaultdict(dict)
    for node, shares in uses:
        if node.type and shares != plan.made_in[node].shares:
            forms[node][shares] = None
    return forms


def _unawaited(steps: Sequence[Step]) -> set[Node]:
    """The values that no matmul or the like is computed from."""
    awaited: set[Node] = set()
    for step in reversed(steps):
        operation = step.operation
        is_heavy = isinstance(operation.op, Compound) and operation.op.role is Role.LIBRARY
        if is_heavy or not awaited.isdisjoint(operation.results):
            awaited.update(operation.operands)
    return {node for step in steps for node in step.operation.results} - awaited
