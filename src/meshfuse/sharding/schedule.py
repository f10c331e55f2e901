"""Orders the steps of a phase, with the gathers of weights and the reductions of gradients among them.

It works on the plan, which all ranks share, so all start their collectives in one order. It goes once down the list:

- What only restates an argument waits until it is used, so that a weight is not gathered long before that.
- Small collectives of one kind are collected in a *bucket*, which travels as one.
- At the first use of a bucket of weights, the next ones start, as far as a budget of memory allows.
- Whatever needs a gradient that is still in a bucket is put off, and so lets the bucket fill.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from meshfuse.graph.combiners import SUM
from meshfuse.graph.factors import Cut
from meshfuse.graph.ir import Compound, Input, Node, Role, Stream
from meshfuse.sharding.costs import size_in_bytes
from meshfuse.sharding.joint import Annotation, argument_behind
from meshfuse.sharding.placement import Sharding
from meshfuse.sharding.plan import Bucket, Move, Plan, Step
from meshfuse.sharding.wide_terms import has_wide_terms

#: Bytes from which a collective's latency costs less than packing it with others would.
BUCKET_BYTES = {"cpu": 4 << 20, "cuda": 25 << 20}
_SMALLEST_BUCKET = 256 << 10
_FEWEST_BUCKETS = 8  # of a small model, so that it too overlaps them, and never holds all its weights
_MOST_AHEAD = 2  # buckets of weights that are gathered before their turn
_BYTES_AHEAD = 512 << 20  # that those may hold. The first is gathered whatever its size.


def schedule(
    steps: Sequence[Step], plan: Plan, uses: Mapping[Node, Sequence[Sharding]], trains: bool
) -> list[Step | Bucket]:
    """`trains` says that the sums at the end of these steps are gradients."""
    steps = _with_late_restatements(_with_offsets_first(steps, plan))
    gathers = _in_buckets(
        [move for step in steps for move in _moves_of(step) if _gathers_a_weight(move, step, plan)], plan
    )
    reductions = _in_buckets(_final_reductions(steps, plan, uses) if trains else [], plan)
    return _Scheduler(steps, gathers, [bucket for bucket in reductions if len(bucket.moves) > 1]).run()


def _moves_of(step: Step) -> list[Move]:
    return [(node, step.operand(number)) for number, node in enumerate(step.operation.operands) if node.type]


def _restates(step: Step) -> bool:
    node = step.operation.node
    return bool(node.inputs) and argument_behind(node) is not None


def _with_offsets_first(steps: Sequence[Step], plan: Plan) -> Sequence[Step]:
    """The offsets of a mixture of experts say how many rows each rank has, so they come before any of those."""
    makers = {result: step for step in steps for result in step.operation.results}
    ordered: dict[Node, Step] = {}
    for step in steps if plan.experts.routings else ():
        routing, _ = plan.experts.splits.get(step.operation.node, (None, None))
        if routing and routing.ends in makers and makers[routing.ends].operation.node not in ordered:
            needed = {routing.ends}
            for earlier in reversed(steps):
                needed.update(earlier.operation.operands if not needed.isdisjoint(earlier.operation.results) else ())
            ordered |= {each.operation.node: each for each in steps if not needed.isdisjoint(each.operation.results)}
        ordered[step.operation.node] = step
    return list(ordered.values()) or steps


def _with_late_restatements(steps: Sequence[Step]) -> list[Step]:
    waiting = {step.operation.node: step for step in steps if _restates(step)}
    ordered: list[Step] = []

    def add(step: Step) -> None:
        for operand in step.operation.operands:
            if operand in waiting:
                add(waiting.pop(operand))
        ordered.append(step)

    for step in steps:
        if not _restates(step):
            add(step)
    return ordered + list(waiting.values())


def _changed_axis(move: Move, plan: Plan) -> int | None:
    """The one axis along which a move needs a collective."""
    node, want = move
    have = plan.made_in[node]
    axes = [axis for axis in want.mesh.axes if have.mesh == want.mesh and have.shares[axis] != want.shares[axis]]
    return axes[0] if len(axes) == 1 else None


def _gathers_a_weight(move: Move, user: Step, plan: Plan) -> bool:
    node, want = move
    have = plan.made_in[node]
    if node in plan.gathered:
        return want != have
    is_gathered = have.mesh == want.mesh and any(
        isinstance(a, Cut) and b is None for a, b in zip(have.shares, want.shares)
    )
    return is_gathered and isinstance(user.operation.op, Annotation) and argument_behind(node) is not None


def _final_reductions(steps: Sequence[Step], plan: Plan, uses: Mapping[Node, Sequence[Sharding]]) -> list[Move]:
    """The sums that no matmul or the like waits for. The gradient of an annotation is sent on its own."""
    if any(isinstance(step.operation.op, Stream) for step in steps):
        return []  # a bucket cannot be cut into chunks
    urgent: set[Node] = set()
    for step in reversed(steps):
        op = step.operation.op
        is_heavy = isinstance(op, Compound) and op.role is Role.LIBRARY
        if is_heavy or (isinstance(op, Annotation) and op.is_gradient) or not urgent.isdisjoint(step.operation.results):
            urgent.update(step.operation.operands)
    return [
        (node, uses[node][0])
        for step in steps
        for node in step.operation.results
        if node not in urgent and len(set(uses.get(node, ()))) == 1 and not isinstance(node.op, Input)
        if SUM in plan.made_in[node].shares and not uses[node][0].is_partial
        if not has_wide_terms(node, plan.made_in[node])
    ]


def _in_buckets(moves: Iterable[Move], plan: Plan) -> list[Bucket]:
    """In the order of their first members."""
    moves = list(dict.fromkeys(moves))
    share = max(sum(size_in_bytes(node) for node, _ in moves) // _FEWEST_BUCKETS, _SMALLEST_BUCKET)
    buckets: list[Bucket] = []
    filling: dict[object, Bucket] = {}
    for node, want in moves:
        have, axis = plan.made_in[node], _changed_axis((node, want), plan)
        full = min(share, BUCKET_BYTES.get(node.device.type, 0))
        may_join = axis is not None and size_in_bytes(node) < full and (have.is_partial or node in plan.gathered)
        kind = (want.mesh, axis, node.dtype, want.shares[axis or 0] is None) if may_join else object()
        if kind not in filling or filling[kind].nbytes >= full:
            filling[kind] = Bucket()
            buckets.append(filling[kind])
        filling[kind].moves.append((node, want))
    return buckets


class _Scheduler:
    def __init__(self, steps: Sequence[Step], gathers: list[Bucket], reductions: list[Bucket]) -> None:
        self.steps, self.gathers = steps, gathers
        self.ordered: list[Step | Bucket] = []
        self.restatements = {step.operation.node: step for step in steps if _restates(step)}
        self.done: set[Node] = set()
        self.place_of = {move: place for place, bucket in enumerate(gathers) for move in bucket.moves}
        self.started = 0  # of the gathers
        self.bucket_of = {node: bucket for bucket in reductions for node, _ in bucket.moves}
        self.filling: dict[Bucket, Bucket] = defaultdict(Bucket)  # what each has so far
        self.pending: set[Node] = set()  # values in those, and what is made from them
        self.put_off: list[Step] = []

    def run(self) -> list[Step | Bucket]:
        for step in self.steps:
            if isinstance(step.operation.op, Input):
                self._add(step)
        for step in self.steps:
            # A call may have an effect, and so keeps its place.
            if isinstance(step.operation.op, Compound) and not self.pending.isdisjoint(step.operation.operands):
                self._catch_up()
            self._add_or_put_off(step)
        self._catch_up()
        return self.ordered

    def _add_or_put_off(self, step: Step) -> None:
        if self.pending.isdisjoint(step.operation.operands):
            self._add(step)
        else:
            self.put_off.append(step)
            self.pending.update(step.operation.results)

    def _add(self, step: Step) -> None:
        if step.operation.node in self.done:
            return
        self.done.add(step.operation.node)
        for operand in filter(self.restatements.__contains__, step.operation.operands):
            self._add(self.restatements[operand])
        for place in (self.place_of[move] for move in _moves_of(step) if move in self.place_of):
            self._gather_up_to(place)
        self.ordered.append(step)
        for node in filter(self.bucket_of.__contains__, step.operation.results):
            self._add_to_bucket(node)

    def _gather_up_to(self, place: int) -> None:
        """And the next few."""
        ahead = self.gathers[place + 1 : place + 1 + _MOST_AHEAD]
        while len(ahead) > 1 and sum(bucket.nbytes for bucket in ahead) > _BYTES_AHEAD:
            ahead.pop()
        while self.started <= place + len(ahead):
            bucket, self.started = self.gathers[self.started], self.started + 1
            for node, _ in bucket.moves:
                if node in self.restatements:
                    self._add(self.restatements[node])
            self.ordered.append(bucket)

    def _add_to_bucket(self, node: Node) -> None:
        planned = self.bucket_of[node]
        self.filling[planned].moves += [move for move in planned.moves if move[0] is node]
        self.pending.add(node)
        if node is planned.moves[-1][0]:
            self.ordered.append(self.filling.pop(planned))

    def _catch_up(self) -> None:
        """Sends the buckets as they are, and then runs what was put off, which may fill others."""
        while self.pending:
            self.ordered += self.filling.values()
            self.filling.clear()
            self.pending.clear()
            put_off, self.put_off = self.put_off, []
            for step in put_off:
                self._add_or_put_off(step)
