"""One greedy sweep over the graph, which leaves a sequence of steps: kernels, and calls into PyTorch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from meshfuse.fusion.absorb import absorb_around_products, absorb_into_selections
from meshfuse.fusion.drafts import Draft, can_hoist, can_sink, finished, in_the_way, join, move_before
from meshfuse.fusion.groups import group_products
from meshfuse.fusion.large_products import LargeProducts
from meshfuse.fusion.merge import Memory, Refusal, merge, overwrites_safely
from meshfuse.fusion.roots import choose_roots
from meshfuse.fusion.steps import Fusion
from meshfuse.graph import ir
from meshfuse.graph.combiners import DOT
from meshfuse.graph.ir import Compound, Graph, Node, Origin, positions
from meshfuse.graph.layout import dense_strides
from meshfuse.graph.symbolic import hint
from meshfuse.kernel.ir import Kernel, extent_of, footprint
from meshfuse.kernel.lower import Placed, lower_root
from meshfuse.kernel.scalars import Buffer, Load
from meshfuse.passes.large_products import Candidates
from meshfuse.passes.nesting import MAX_CALLS_CROSSED

_NEIGHBOURHOOD = 8  # how many earlier readers of a buffer are considered for a merge


def fuse(graph: Graph, candidates: Candidates | None = None) -> Fusion:
    return _Sweep(graph).run(candidates)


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
        self.last_mutating_call = -1.0
        self.memory = Memory(self._storage_of, self._is_partial, lambda buffer: self.nodes[buffer] in self.aliased)

    def run(self, candidates: Candidates | None) -> Fusion:
        roots = choose_roots(self.graph)
        for node in self.graph.nodes:
            if isinstance(node.op, Compound):
                self._add_call(node)
            elif isinstance(node.op, ir.Input | ir.Constant | ir.Result | ir.HostScalar):
                self._receive(node)
            elif node in roots:
                self._add_root(node)
        steps = self._live_steps()
        self._drop_unread_stores(steps)
        if any(isinstance(node.op, ir.Sort) for node in roots):
            absorb_into_selections(self._live_steps(), self.memory, self._held_in_memory(steps))
        if any(isinstance(node.op, ir.Reduce) and node.op.combiner is DOT for node in roots):
            absorb_around_products(self._live_steps(), self.memory, self._held_in_memory(steps))
            group_products(self._live_steps(), self.memory)
        if candidates and candidates.results:
            steps = self._live_steps()
            held = self._held_in_memory([step for step in steps if step.nodes[0] not in candidates.results])
            LargeProducts(steps, candidates, self.placed, self.memory, held).generate(self.origins)
        return Fusion(self.graph, finished(self._live_steps()), self.placed, self.owners, self.origins)

    def _live_steps(self) -> list[Draft]:
        return sorted((step for step in self.steps if step.nodes and not step.merged_into), key=lambda step: step.time)

    def _held_in_memory(self, steps: Sequence[Draft]) -> set[Buffer]:
        """The buffers that matter to more than the kernels that load them."""
        held = {result.base for result in self.graph.results}
        for node in (node for step in steps for node in step.nodes):
            if isinstance(node.op, Compound):
                held.update(operand.base for operand in node.inputs)
            elif isinstance(node.op, ir.Write):
                held.update((node, node.inputs[0]))
        return {self.placed[node].buffer for node in held if node in self.placed}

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
            recent = [r for r in reversed(recent) if step.calls_before - r.calls_before <= MAX_CALLS_CROSSED]
            if 2 * footprint(load) > elements * load.dtype.itemsize:
                neighbours += recent
            else:  # a dropout mask is made from a seed alone
                neighbours += [r for r in recent if r.kernel and _is_made_from(load, r.kernel, step.kernel)]
        if isinstance(op := step.nodes[0].op, ir.Store) and op.stays_late:
            producers = [other for other in producers if other.calls_before == step.calls_before]
        return [other for other in dict.fromkeys(producers + neighbours) if other.kernel and other is not step]

    def _try_merge(self, earlier: Draft, later: Draft) -> None:
        assert earlier.kernel and later.kernel
        merged: Kernel | Refusal
        moved = [] if can_hoist(earlier, later) or can_sink(earlier, later) else in_the_way(earlier, later)
        if earlier.device != later.device:
            merged = Refusal("they run on different devices")
        elif moved is None or earlier.time < self.last_mutating_call:
            merged = Refusal("another step has to run between them")
        else:
            merged = merge(earlier.kernel, later.kernel, self.memory)
        if isinstance(merged, Refusal):
            if earlier in later.needs:
                later.boundaries.setdefault(earlier, merged.reason)
            return
        if moved:
            move_before(earlier, moved, self.steps)
        join(earlier, later).kernel = merged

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


def _is_made_from(load: Load, *kernels: Kernel) -> bool:
    """Whether all of the kernels make this load, and one of them makes no other."""
    return all(load in kernel.loads for kernel in kernels) and any(kernel.loads == [load] for kernel in kernels)
