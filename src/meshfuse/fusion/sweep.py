"""One greedy sweep over the graph, which leaves a sequence of steps: kernels, and calls into PyTorch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from meshfuse.fusion.merge import Memory, Refusal, merge, overwrites_safely
from meshfuse.fusion.roots import choose_roots
from meshfuse.fusion.steps import Fusion, Step
from meshfuse.graph import ir
from meshfuse.graph.ir import Compound, Graph, Node, Origin, positions
from meshfuse.graph.layout import dense_strides
from meshfuse.graph.symbolic import hint
from meshfuse.kernel.ir import Kernel, extent_of, footprint
from meshfuse.kernel.lower import Placed, lower_root
from meshfuse.kernel.scalars import Buffer, Load

_NEIGHBOURHOOD = 8  # how many earlier readers of a buffer are considered for a merge
_MAX_CALLS_CROSSED = 4  # by kernels that only share an input, since merging them lengthens their results' lives


@dataclass(eq=False)
class Draft:
    """A step that may still merge with others."""

    nodes: list[Node]
    kernel: Kernel | None
    time: int
    calls_before: int
    needs: set[Draft] = field(default_factory=set)
    needed_by: set[Draft] = field(default_factory=set)
    merged_into: Draft | None = None
    boundaries: dict[Draft, str] = field(default_factory=dict)  # why it is apart from each step that it reads from

    @property
    def current(self) -> Draft:
        step = self
        while step.merged_into:
            step = step.merged_into
        return step


def fuse(graph: Graph) -> Fusion:
    return _Sweep(graph).run()


class _Sweep:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.steps: list[Draft] = []
        self.placed: dict[Node, Placed] = {}
        self.nodes: dict[Buffer, Node] = {}
        self.owners: dict[Buffer, Node] = {}
        self.aliased: dict[Node, list[Node]] = {}  # the owners that a call's results may be views of
        self.producers: dict[Node, Draft] = {}
        self.readers: dict[Node, list[Draft]] = defaultdict(list)  # by owner
        self.origins: dict[Node, list[Origin]] = {}
        self.calls = 0
        self.last_mutating_call = -1
        self.memory = Memory(self._storage_of, self._is_partial, lambda buffer: self.nodes[buffer] in self.aliased)

    def run(self) -> Fusion:
        roots = choose_roots(self.graph)
        for node in self.graph.nodes:
            if isinstance(node.op, Compound):
                self._add_call(node)
            elif isinstance(node.op, ir.Input | ir.Constant | ir.Result | ir.HostScalar):
                self._receive(node)
            elif node in roots:
                self._add_root(node)
        steps = sorted((step for step in self.steps if not step.merged_into), key=lambda step: step.time)
        self._drop_unread_stores(steps)
        return Fusion(self.graph, _finished(steps), self.placed, self.owners, self.origins)

    def _place(self, node: Node, place: Placed) -> None:
        self.placed[node], self.nodes[place.buffer] = place, node
        self.owners[place.buffer] = self._owner(node.inputs[0]) if isinstance(node.op, ir.Write) else node

    def _owner(self, node: Node) -> Node:
        return self.owners[self.placed[node].buffer] if node in self.placed else node

    def _possible_owners(self, node: Node) -> list[Node]:
        return [self._owner(node), *self.aliased.get(node, ())]

    def _storage_of(self, buffer: Buffer) -> Node:
        """Of the tensors that an alias may be part of, only an input can be overwritten."""
        owners = self._possible_owners(self.nodes[buffer])
        return next((owner for owner in owners if isinstance(owner.op, ir.Input)), owners[0])

    def _is_partial(self, buffer: Buffer) -> bool:
        node = self.nodes[buffer]
        return isinstance(node.op, ir.Write) and node.op.index != positions(node.shape)

    def _new_name(self) -> str:
        return f"t{len(self.nodes)}"

    def _receive(self, node: Node) -> None:
        assert isinstance(node.op, ir.InMemory)
        if node.type:
            self._place(node, Placed(Buffer(self._new_name(), node.dtype), node.op.strides))
        for source in node.inputs:
            if source in self.producers:
                self.producers[node] = self.producers[source]
            if source in self.aliased:
                self.aliased[node] = self.aliased[source]

    def _append(self, node: Node, kernel: Kernel | None, reads: list[Node]) -> Draft:
        step = Draft([node], kernel, len(self.steps), self.calls)
        needs = [self.producers[source] for source in reads if source in self.producers]
        if isinstance(node.op, ir.Write):
            needs += self.readers.pop(self._owner(node), [])
            needs += [self.producers[node.inputs[0]]] if node.inputs[0] in self.producers else []
        for need in needs:
            step.needs.add(need.current)
            need.current.needed_by.add(step)
        for source in reads:
            for owner in self._possible_owners(source):
                self.readers[owner].append(step)
        self.steps.append(step)
        self.producers[node] = step
        return step

    def _add_call(self, node: Node) -> None:
        assert isinstance(node.op, Compound)
        operands = [operand.base for operand in node.inputs]
        step = self._append(node, None, operands)
        self.calls += 1
        if node.op.aliases:
            self.aliased[node] = list(dict.fromkeys(o for operand in operands for o in self._possible_owners(operand)))
        if node.op.mutates:
            self.last_mutating_call = step.time

    def _add_root(self, node: Node) -> None:
        if not node.inputs or node.numel == 0:
            strides = node.op.strides if isinstance(node.op, ir.InMemory) else (1,) * len(node.shape)
            self._place(node, Placed(Buffer(self._new_name(), node.dtype), strides))
            self._append(node, None, [])
            return
        kernel, place = lower_root(node, self._new_name(), self.placed)
        self._place(node, place)
        if isinstance(node.op, ir.Write) and not overwrites_safely(kernel, self.memory):
            kernel = self._through_temporaries(node)
        self.origins[node] = self._inlined_origins(node)
        step = self._append(node, kernel, [self.nodes[load.buffer] for load in kernel.loads])
        for other in self._candidates(step):
            if other.current is not step.current:
                self._try_merge(*sorted((other.current, step.current), key=lambda step: step.time))

    def _through_temporaries(self, write: Node) -> Kernel:
        """Compute what a write needs of its own target first, and only then overwrite it."""
        name = self.placed.pop(write).buffer.name
        copies = [Node(ir.Store(dense_strides(x.shape)), (x,), x.type, write.origin) for x in write.inputs[1:]]
        for copy in copies:
            self._add_root(copy)
        kernel, place = lower_root(
            Node(write.op, (write.inputs[0], *copies), write.type, write.origin), name, self.placed
        )
        self._place(write, place)
        return kernel

    def _inlined_origins(self, root: Node) -> list[Origin]:
        seen, pending = {root: None}, [root]
        while pending:
            fresh = [node for node in pending.pop().inputs if node not in seen and node not in self.placed]
            seen.update(dict.fromkeys(fresh))
            pending += fresh
        return list(dict.fromkeys(node.origin for node in reversed(seen) if node.inputs and not node.is_view))

    def _candidates(self, step: Draft) -> list[Draft]:
        """The kernels that made what this one reads, and then those that read the same, most bytes first."""
        assert step.kernel
        elements = hint(extent_of(step.kernel.axes))
        producers, neighbours = [], []
        for load in sorted(step.kernel.loads, key=lambda load: -footprint(load)):
            source = self.nodes[load.buffer]
            if source in self.producers:
                producers.append(self.producers[source].current)
            recent = [reader.current for reader in self.readers[self._owner(source)][-_NEIGHBOURHOOD:]]
            recent = [r for r in reversed(recent) if step.calls_before - r.calls_before <= _MAX_CALLS_CROSSED]
            if 2 * footprint(load) > elements * load.dtype.itemsize:
                neighbours += recent
            else:  # a dropout mask is made from a seed alone
                neighbours += [r for r in recent if r.kernel and _is_made_from(load, r.kernel, step.kernel)]
        return [other for other in dict.fromkeys(producers + neighbours) if other.kernel and other is not step]

    def _try_merge(self, earlier: Draft, later: Draft) -> None:
        assert earlier.kernel and later.kernel
        can_hoist = all(need is earlier or need.time < earlier.time for need in later.needs)
        can_sink = all(user is later or user.time > later.time for user in earlier.needed_by)
        merged: Kernel | Refusal
        if _device(earlier) != _device(later):
            merged = Refusal("they run on different devices")
        elif not (can_hoist or can_sink) or earlier.time < self.last_mutating_call:
            merged = Refusal("another step has to run between them")
        else:
            merged = merge(earlier.kernel, later.kernel, self.memory)
        if isinstance(merged, Refusal):
            if earlier in later.needs:
                later.boundaries.setdefault(earlier, merged.reason)
            return
        kept, gone = (earlier, later) if can_hoist else (later, earlier)
        kept.kernel, kept.nodes, gone.merged_into = merged, earlier.nodes + later.nodes, kept
        kept.boundaries = later.boundaries | earlier.boundaries
        for need in gone.needs:
            need.needed_by = need.needed_by - {gone} | {kept}
        for user in gone.needed_by:
            user.needs = user.needs - {gone} | {kept}
        kept.needs = (kept.needs | gone.needs) - {kept, gone}
        kept.needed_by = (kept.needed_by | gone.needed_by) - {kept, gone}

    def _drop_unread_stores(self, steps: list[Draft]) -> None:
        wanted = {result.base for result in self.graph.results}
        for step in reversed(steps):
            if step.kernel is None:
                wanted.update(operand.base for operand in step.nodes[0].inputs)
                continue
            writes = [node for node in step.nodes if isinstance(node.op, ir.Write)]
            wanted.update(writes, (write.inputs[0] for write in writes))
            stores = [store for store in step.kernel.stores if self.nodes[store.buffer] in wanted]
            if stores:
                step.kernel = step.kernel.with_stores(stores)
                wanted.update(self.nodes[load.buffer] for load in step.kernel.loads)
            else:
                step.nodes = []


def _finished(drafts: Sequence[Draft]) -> tuple[Step, ...]:
    """Leaves out those that have nothing left to do."""
    steps: dict[Draft, Step] = {}
    for draft in drafts:
        if draft.nodes:
            needs = frozenset(steps[need] for need in draft.needs if need in steps)
            boundaries = {
                steps[other.current]: why for other, why in draft.boundaries.items() if other.current in steps
            }
            steps[draft] = Step(tuple(draft.nodes), draft.kernel, needs, boundaries)
    return tuple(steps.values())


def _device(step: Draft) -> torch.device:
    return step.nodes[0].device


def _is_made_from(load: Load, *kernels: Kernel) -> bool:
    """Whether all of the kernels make this load, and one of them makes no other."""
    return all(load in kernel.loads for kernel in kernels) and any(kernel.loads == [load] for kernel in kernels)
