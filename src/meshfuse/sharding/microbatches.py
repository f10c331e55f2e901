"""Carries a `stream` across the stages of a pipeline, where its chunks are the microbatches.

Each rank makes its own loop, and sees only its own stage. So whether a transfer is made in chunks is settled here, on
the whole graph. That takes one loop that spans the stages. All else passes between them before or after it.
"""

from dataclasses import dataclass, replace

from meshfuse.graph import primitives as P
from meshfuse.graph.factors import Cut, Operation
from meshfuse.graph.ir import Graph, Node, Pointwise, Stream
from meshfuse.graph.ops.collective import Microbatched
from meshfuse.graph.symbolic import exact_quotient
from meshfuse.sharding.joint import Annotation
from meshfuse.sharding.placement import Mesh, Sharding
from meshfuse.sharding.plan import Bucket, Move, Plan, Step
from meshfuse.streams.schedule import Members, schedule
from meshfuse.streams.spread import Operations, Streamed, is_free, is_inner, spread


@dataclass(frozen=True)
class Pipeline:
    order: list[Step | Bucket]  # all that the loop needs, the loop, and then the rest
    transfers: dict[Move, Microbatched]  # as one rank makes them


def plan_pipeline(graph: Graph, plan: Plan, rank: int) -> Pipeline | None:
    """None unless the forward graph has such a loop."""
    streams = [node for node in graph.nodes if isinstance(node.op, Stream)]
    if not plan.stages or not streams or any(map(is_inner, streams)):
        return None
    if not all(sharding.is_even for sharding in set(plan.made_in.values())):
        return None
    operations = Operations(graph, _seeing_through_annotations)
    streamed = spread(operations)
    units = schedule(operations, streamed)
    loops = [unit for unit in units if isinstance(unit, Members)]
    if len(loops) != 1 or not isinstance(chunks := loops[0].chunking.chunks, int):
        return None
    (loop,), place = loops, units.index(loops[0])
    steps = {step.operation.node: step for step in plan.forward.steps}
    earlier = {unit.node for unit in units[:place] if isinstance(unit, Operation)}
    before, inside, after = _three_parts(list(steps.values()), earlier, {each.node for each in loop.splits})

    made_inside = {result for step in inside for result in step.operation.results}
    crossing = [move for step in inside for move in _moves_between_meshes(step, plan)]
    chunked = list(dict.fromkeys(move for move in crossing if move[0] in made_inside))
    cuts = [_local_cut(move, plan, operations, streamed) for move in chunked]
    if not chunked or None in cuts:
        return None
    routes = [(plan.made_in[node].mesh, wanted.mesh) for node, wanted in chunked]
    stages = list(dict.fromkeys(mesh for route in routes for mesh in route))
    lag = next((lag for mesh, lag in _lags(routes, stages).items() if rank in mesh.ranks), 0)
    transfers = {
        move: Microbatched(cut, chunks, stages.index(source) < stages.index(target), lag)
        for move, cut, (source, target) in zip(chunked, filter(None, cuts), routes)
    }
    ahead = [Bucket([move]) for move in crossing if move[0] not in made_inside]
    return Pipeline([*before, *ahead, *inside, *after], transfers)


def _seeing_through_annotations(operation: Operation) -> Operation:
    return replace(operation, op=Pointwise(P.copy)) if isinstance(operation.op, Annotation) else operation


def _three_parts(
    steps: list[Step], earlier: set[Node], members: set[Node]
) -> tuple[list[Step], list[Step], list[Step]]:
    """A view or the like runs as soon as its operands are there, unless only what follows the loop needs it."""
    needed_inside: set[Node] = set()
    for step in reversed(steps):
        node = step.operation.node
        if node in members or (is_free(node) and node in needed_inside):
            needed_inside.update(step.operation.operands)
    parts: tuple[list[Step], list[Step], list[Step]] = ([], [], [])
    part_of: dict[Node, int] = {}
    for step in steps:
        node = step.operation.node
        part = 0 if node in earlier else 1 if node in members else 2
        if is_free(node):
            part = max((part_of[operand] for operand in node.inputs), default=0)
            part = 2 if part == 1 and node not in needed_inside else part
        parts[part].append(step)
        part_of.update(dict.fromkeys(step.operation.results, part))
    return parts


def _moves_between_meshes(step: Step, plan: Plan) -> list[Move]:
    """Leaves out a value that every rank has."""
    moves = [(node, step.operand(number)) for number, node in enumerate(step.operation.operands) if node.type]
    return [
        (node, wanted)
        for node, wanted in moves
        if (have := plan.made_in[node]).mesh != wanted.mesh
        and not (have.is_replicated and have.mesh.includes(wanted.mesh))
    ]


def _local_cut(move: Move, plan: Plan, operations: Operations, streamed: dict[Operation, Streamed]) -> Cut | None:
    """Of each rank's piece. None unless that piece goes as it is to one rank of a like stage."""
    (node, wanted), maker = move, operations.producer[move[0]]
    have = plan.made_in[node]
    cut = streamed[maker].split.results[maker.results.index(node)] if maker in streamed else None
    are_stages = {have.mesh, wanted.mesh} <= set(plan.stages.values())
    if not isinstance(cut, Cut) or not are_stages or have.mesh.shape != wanted.mesh.shape:
        return None
    if have.reduced().shares != wanted.shares or wanted != wanted.expressible(node.shape):
        return None
    return _within_a_piece(cut, node, wanted)


def _within_a_piece(cut: Cut, node: Node, sharding: Sharding) -> Cut | None:
    whole, local = node.shape[cut.dim], sharding.local_shape(node.shape, sharding.mesh.ranks[0])[cut.dim]
    extent = exact_quotient(cut.extent * local, whole)
    return replace(cut, extent=extent) if extent not in (None, 1) and (cut.outer == 1 or local == whole) else None


def _lags(routes: list[tuple[Mesh, Mesh]], stages: list[Mesh]) -> dict[Mesh, int]:
    """A stage runs one chunk ahead of the next. None does, unless chunks pass straight down the stages and back up."""
    hops = [(stages.index(source), stages.index(target)) for source, target in routes]
    down, up = [hop for hop in hops if hop[1] == hop[0] + 1], [hop for hop in hops if hop[1] == hop[0] - 1]
    lags = dict.fromkeys(stages, 0)
    if hops == sorted(down) + sorted(up, reverse=True):
        for later, earlier in sorted(set(up).intersection(hop[::-1] for hop in down), reverse=True):
            lags[stages[earlier]] = lags[stages[later]] + 1
    return lags
