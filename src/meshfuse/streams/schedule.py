"""Gathers the streamed ops into loops, and orders those among the other ops.

An op can join the loop of its operand only if it reads the very chunk that the loop has just made. If it needs the
whole operand, or one that depends on the whole, it must wait for a later loop.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

from meshfuse.graph.factors import Cut, Operation, Share, Split
from meshfuse.graph.ir import Compound, Node
from meshfuse.streams.spread import Chunking, Operations, Streamed, is_free


@dataclass(eq=False)
class Members:
    """The ops that share one loop."""

    chunking: Chunking
    splits: dict[Operation, Split] = field(default_factory=dict)  # its ops, in order
    shares: dict[Node, Share] = field(default_factory=dict)  # what one chunk makes of each of their results
    escaping: set[Node] = field(default_factory=set)  # the results that are needed whole

    def makes(self, node: Node, share: Share) -> bool:
        return isinstance(share, Cut) and self.shares.get(node) == share


Unit = Members | Operation


def split_of_free(operation: Operation, share: Share) -> Split | None:
    """How to rebuild that share of a free op's result. None if the op is not free, or cannot be cut that way."""
    if not is_free(operation.node):
        return None
    if isinstance(share, Cut):
        return operation.split_from_result(0, share)
    return Split((None,) * len(operation.operands), (None,))


def schedule(operations: Operations, streamed: dict[Operation, Streamed]) -> list[Unit]:
    """Free ops are left out."""
    scheduler = _Scheduler(operations)
    for operation in operations.all:
        if is_free(operation.node):
            continue
        if operation in streamed:
            scheduler.add_to_a_loop(operation, streamed[operation])
        else:
            scheduler.add_whole(operation)
    for node in operations.kept:
        for source, _ in scheduler.sources(node, None):
            scheduler.make_whole(source)
    return _in_order(scheduler.needs)


class _Scheduler:
    def __init__(self, operations: Operations) -> None:
        self.operations = operations
        self.loops: list[Members] = []
        self.first_open = 0  # earlier loops take no more ops
        self.unit_of: dict[Node, Unit] = {}
        self.needs: dict[Unit, set[Unit]] = {}  # in the graph's order
        self.last_loop: dict[Unit, int] = {}  # the latest loop that a unit is or waits for, or -1
        self.last_call: Operation | None = None

    def sources(self, node: Node, share: Share) -> Iterator[tuple[Node, Share]]:
        """What it takes to have that share of a node, looking through free ops."""
        if not is_free(node):
            yield node, share
            return
        operation = self.operations.producer[node]
        split = split_of_free(operation, share)
        for number, operand in enumerate(operation.operands):
            yield from self.sources(operand, split.operands[number] if split else None)

    def make_whole(self, node: Node) -> Unit:
        unit = self.unit_of[node]
        if isinstance(unit, Members):
            unit.escaping.add(node)
        return unit

    def add_whole(self, operation: Operation) -> None:
        needs = {self.make_whole(source) for operand in operation.operands for source, _ in self.sources(operand, None)}
        if isinstance(operation.op, Compound):
            needs |= {self.last_call} if self.last_call else set()
            self.last_call = operation
            if operation.op.mutates:  # no loop may have ops on both sides of it
                self.first_open = len(self.loops)
        self.needs[operation] = needs
        self.last_loop[operation] = max((self.last_loop[need] for need in needs), default=-1)
        self.unit_of.update(dict.fromkeys(operation.results, operation))

    def add_to_a_loop(self, operation: Operation, streamed: Streamed) -> None:
        split = streamed.split
        sources = [found for pair in zip(operation.operands, split.operands) for found in self.sources(*pair)]
        loop = self._loop_for(streamed.chunking, sources)
        self.needs[loop] |= {self.make_whole(node) for node, share in sources if not loop.makes(node, share)}
        loop.splits[operation] = split
        loop.shares.update(zip(operation.results, split.results))
        self.unit_of.update(dict.fromkeys(operation.results, loop))

    def _loop_for(self, chunking: Chunking, sources: list[tuple[Node, Share]]) -> Members:
        """A loop that makes one of the sources if possible, else the latest that fits, else a new one."""
        earliest, makers = self.first_open, []
        for node, share in sources:
            unit = self.unit_of[node]
            if isinstance(unit, Members) and unit.chunking == chunking and unit.makes(node, share):
                makers.append(unit)
                earliest = max(earliest, self.last_loop[unit])
            else:
                earliest = max(earliest, self.last_loop[unit] + 1)
        fitting = [loop for loop in self.loops[earliest:] if loop.chunking == chunking]
        if fitting:
            return fitting[0] if fitting[0] in makers else fitting[-1]
        loop = Members(chunking)
        self.needs[loop], self.last_loop[loop] = set(), len(self.loops)
        self.loops.append(loop)
        return loop


def _in_order(needs: dict[Unit, set[Unit]]) -> list[Unit]:
    """As close to the graph's order as the needs allow."""
    units = list(needs)
    place = {unit: number for number, unit in enumerate(units)}
    sorter = TopologicalSorter(needs)
    sorter.prepare()
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for unit in sorter.get_ready():
            heapq.heappush(ready, place[unit])
        ordered.append(units[heapq.heappop(ready)])
        sorter.done(ordered[-1])
    return ordered
