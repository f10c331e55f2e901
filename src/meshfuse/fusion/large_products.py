"""Replaces a call of the library's matmul, and kernels around it, by one kernel, where that is predicted to be faster.

It runs after the sweep, so all else has fused as it would have, and both sides of the choice are known exactly. A
product is tried alone, and then with one more of the kernels that read its results for as long as they merge.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from meshfuse.fusion.drafts import Draft, join_all, time_for
from meshfuse.fusion.epilogues import with_epilogue, with_gathered_rows
from meshfuse.fusion.merge import Memory
from meshfuse.graph.ir import Compound, Node, Origin, Write
from meshfuse.graph.layout import is_dense
from meshfuse.graph.ops.matmul import is_matmul
from meshfuse.kernel.ir import Kernel
from meshfuse.kernel.large_products import LargeProduct, as_large_product
from meshfuse.kernel.lower import Placed
from meshfuse.kernel.lower_products import lower_product
from meshfuse.kernel.scalars import Buffer
from meshfuse.passes.large_products import Candidates
from meshfuse.targets.target import ProductCosts

_MOST_STEPS = 6  # that one product takes the place of


@dataclass(frozen=True)
class _Choice:
    """Some steps, the kernel that would do their work, and the microseconds that they take without it."""

    steps: tuple[Draft, ...]
    kernel: Kernel
    time_apart: float


class LargeProducts:
    def __init__(
        self,
        steps: Sequence[Draft],
        candidates: Candidates,
        placed: Mapping[Node, Placed],
        memory: Memory,
        held: Collection[Buffer],
    ) -> None:
        """`held` buffers must be stored, whatever becomes of the kernels and the candidates that read them."""
        self.steps, self.candidates, self.placed, self.memory, self.held = steps, candidates, placed, memory, held
        self.mutations = [step.time for step in steps if isinstance(op := step.nodes[0].op, Compound) and op.mutates]
        self.calls = {
            step: lower_product(step.nodes[0], candidates.results[step.nodes[0]], placed)
            for step in steps
            if step.nodes[0] in candidates.results
        }

    def generate(self, origins: dict[Node, list[Origin]]) -> None:
        for step in self.steps:
            if step not in self.calls:
                continue
            call = step.nodes[0]
            costs = self.candidates.costs_for(call)
            gain, best = max(self._gains(step, costs), key=lambda pair: (pair[0], len(pair[1].steps)))
            # The library's result is always dense, so one with padded rows was promised to us.
            if gain > 0 or (is_matmul(call) and not is_dense(self.candidates.results[call])):
                self._replace(best, origins)

    def _replace(self, choice: _Choice, origins: dict[Node, list[Origin]]) -> None:
        for step in choice.steps:
            if self.calls.pop(step, None):
                result = self.candidates.results[step.nodes[0]]
                origins[result], step.nodes = [step.nodes[0].origin], [result]
        join_all(choice.steps).kernel = choice.kernel

    def _gains(self, step: Draft, costs: ProductCosts) -> Iterator[tuple[float, _Choice]]:
        choice: _Choice | None = _Choice((step,), self.calls[step], self._time_apart(step, costs))
        while choice:
            for variant in filter(None, (choice, self._gathering(choice, costs))):
                variant = self._without_unread_stores(variant)
                time = costs.generated(_seen_as_product(variant.kernel), self.candidates.plan_for(variant.kernel))
                yield variant.time_apart - time, variant
            choice = next(self._extended(choice, costs), None) if len(choice.steps) < _MOST_STEPS else None

    def _time_apart(self, step: Draft, costs: ProductCosts) -> float:
        if step in self.calls:
            product, plan = _seen_as_product(self.calls[step]), self.candidates.plan_for(self.calls[step])
            return costs.library(product, plan)
        assert step.kernel
        if all(isinstance(node.op, Write) and node.inputs[1].base in self.placed for node in step.nodes):
            return 0  # the library may be told to write there
        return costs.apart(step.kernel, self.candidates.plan_for(step.kernel))

    def _extended(self, choice: _Choice, costs: ProductCosts) -> Iterator[_Choice]:
        """With one more kernel that reads a result, or another product whose result the epilogue reads."""
        stored, loaded = _stored_by(choice.kernel), {load.buffer for load in choice.kernel.loads}
        neighbours = {other for step in choice.steps for other in step.needs | step.needed_by if other.nodes}
        for other in sorted(neighbours.difference(choice.steps), key=lambda step: step.time):
            merged = None
            if other in self.calls and _stored_by(self.calls[other]) <= loaded:
                merged = with_epilogue(self.calls[other], choice.kernel, self.memory)
            elif other.kernel and not other.beside and not stored.isdisjoint(other.kernel.buffers):
                merged = with_epilogue(choice.kernel, other.kernel, self.memory)
            if merged and self._can_join((*choice.steps, other)):
                yield _Choice((*choice.steps, other), merged, choice.time_apart + self._time_apart(other, costs))

    def _gathering(self, choice: _Choice, costs: ProductCosts) -> _Choice | None:
        """With the kernel that gathers the left operand's rows, if nothing else reads them."""
        operand = _seen_as_product(choice.kernel).left.load.buffer
        for need in {need for step in choice.steps for need in step.needs if need.nodes}:
            if need.kernel and not need.beside and _stored_by(need.kernel) == {operand}:
                steps = (need, *choice.steps)
                kernel = with_gathered_rows(choice.kernel, need.kernel, self.memory)
                if kernel and not self._is_read_outside(operand, steps) and self._can_join(steps):
                    return _Choice(steps, kernel, choice.time_apart + self._time_apart(need, costs))
        return None

    def _can_join(self, steps: Sequence[Draft]) -> bool:
        first, last = min(step.time for step in steps), max(step.time for step in steps)
        devices = {(step.nodes[0].inputs[0] if step in self.calls else step.nodes[0]).device for step in steps}
        crosses_a_mutation = any(first < time < last for time in self.mutations)
        return len(devices) == 1 and not crosses_a_mutation and time_for(steps) is not None

    def _without_unread_stores(self, choice: _Choice) -> _Choice:
        stores = [store for store in choice.kernel.stores if self._is_read_outside(store.buffer, choice.steps)]
        kernel = choice.kernel.with_stores(stores) if stores else choice.kernel
        return replace(choice, kernel=kernel) if as_large_product(kernel) else choice

    def _is_read_outside(self, buffer: Buffer, steps: Sequence[Draft]) -> bool:
        users = {user for step in steps for user in step.needed_by if user.nodes}.difference(steps)
        kernels = [kernel for user in users for kernel in (self.calls.get(user, user.kernel), *user.beside) if kernel]
        operands = [x.base for user in users if user in self.calls for x in user.nodes[0].inputs]
        is_an_operand = any(self.placed[operand].buffer == buffer for operand in operands)
        return buffer in self.held or is_an_operand or any(buffer in kernel.buffers for kernel in kernels)


def _stored_by(kernel: Kernel) -> set[Buffer]:
    return {store.buffer for store in kernel.stores}


def _seen_as_product(kernel: Kernel) -> LargeProduct:
    product = as_large_product(kernel)
    assert product is not None
    return product
