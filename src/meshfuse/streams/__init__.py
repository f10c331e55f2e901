"""Makes loops over chunks: where a `Stream` annotation asks for one, and around a loss's logits.

spread.py    which ops are cut, and along which factor
losses.py    the same for a large product that only a loss reads, which needs no annotation
heights.py   from what size that pays, and how many rows a chunk then takes
schedule.py  which ops share a loop, and in what order everything runs
body.py      one loop: its body, and the views through which it reads and fills whole tensors
products.py  a matmul that is summed over the chunks
"""

from dataclasses import replace

from meshfuse.errors import ShardingError
from meshfuse.graph.builder import Builder
from meshfuse.graph.ir import Graph, Node, Stream, Update
from meshfuse.graph.ops.collective import collective_of
from meshfuse.streams.body import Wholes, add_loop
from meshfuse.streams.losses import may_have_logits, schedule_a_loss
from meshfuse.streams.schedule import Members, Unit, schedule
from meshfuse.streams.spread import Operations, microbatched, spread


def form_stream_loops(graph: Graph, depth: int = 0) -> Graph:
    """The result has `Loop`s, and no `Stream`. `depth` is the number of loops around the graph."""
    has_microbatches = depth == 0 and any(each and each.microbatched for each in map(collective_of, graph.nodes))
    if not has_microbatches and not any(isinstance(node.op, Stream) for node in graph.nodes):
        return graph
    operations = Operations(graph)
    units = schedule(operations, spread(operations, takes_transfers=has_microbatches))
    if sum(isinstance(unit, Members) and any(map(microbatched, unit.splits)) for unit in units) > 1:
        raise ShardingError(
            "a stage of this pipeline needs its whole batch, because its ranks exchange parts of the dim that "
            "meshfuse.stream cuts. Shard another dim within the stage, or remove the stream"
        )
    return _with_loops(operations, units, depth)


def chunk_losses(graph: Graph) -> Graph:
    """Puts each large product that only a loss reads into a loop over its rows, so that it is never held whole."""
    while may_have_logits(graph) and (units := schedule_a_loss(operations := Operations(graph))):
        graph = _with_loops(operations, units, depth=0)
    return graph


def _with_loops(operations: Operations, units: list[Unit], depth: int) -> Graph:
    graph, wholes = operations.graph, Wholes(Builder())
    for unit in units:
        if isinstance(unit, Members):
            add_loop(unit, operations, wholes, depth, form_stream_loops)
        else:
            wholes.keep(unit)
    outputs = [replace(o, value=wholes[o.value]) if isinstance(o.value, Node) else o for o in graph.outputs]
    updates = [Update(wholes[update.target], wholes[update.value]) for update in graph.updates]
    return wholes.builder.finish(outputs, updates)
