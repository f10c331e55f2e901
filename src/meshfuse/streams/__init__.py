"""Turns `Stream` annotations into loops over chunks.

spread.py    which ops are cut, and along which factor
schedule.py  which of them share a loop, and in what order everything runs
body.py      one loop: its body, and the views through which it reads and fills whole tensors
"""

from dataclasses import replace

from meshfuse.graph.builder import Builder
from meshfuse.graph.ir import Graph, Node, Stream, Update
from meshfuse.streams.body import Wholes, add_loop
from meshfuse.streams.schedule import Members, schedule
from meshfuse.streams.spread import Operations, spread


def form_stream_loops(graph: Graph, depth: int = 0) -> Graph:
    """The result has `Loop`s, and no `Stream`. `depth` is the number of loops around the graph."""
    if not any(isinstance(node.op, Stream) for node in graph.nodes):
        return graph
    operations = Operations(graph)
    wholes = Wholes(Builder())
    for unit in schedule(operations, spread(operations)):
        if isinstance(unit, Members):
            add_loop(unit, operations, wholes, depth, form_stream_loops)
        else:
            wholes.keep(unit)
    outputs = [replace(o, value=wholes[o.value]) if isinstance(o.value, Node) else o for o in graph.outputs]
    updates = [Update(wholes[update.target], wholes[update.value]) for update in graph.updates]
    return wholes.builder.finish(outputs, updates)
