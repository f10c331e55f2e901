"""Follows the memory of a host program from statement to statement, as Python's counts of references would."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from meshfuse.graph.ir import TensorType
from meshfuse.graph.symbolic import hint, product
from meshfuse.host.ir import Allocate, Call, Free, Function, HostProgram, Loop, Ref, Return, Reuse, Statement, Take


@dataclass(frozen=True, eq=False)
class Block:
    """One allocation."""

    nbytes: int
    time: int  # its place in the heap's history


Value = frozenset[Block]  # the memory that a Python value keeps alive


def bytes_of(type: TensorType) -> int:
    return hint(product(type.shape)) * type.dtype.itemsize


class Heap:
    """The memory of one rank. Whoever gets a value from it must `release` that value."""

    def __init__(self) -> None:
        self.in_use = 0
        self.history: list[int] = []  # what was in use after each allocation
        self._references: Counter[Block] = Counter()

    def allocate(self, nbytes: int) -> Value:
        value = self.hold([Block(nbytes, len(self.history))])
        self.history.append(self.in_use)
        return value

    def hold(self, blocks: Iterable[Block]) -> Value:
        value = frozenset(blocks)
        self.in_use += sum(block.nbytes for block in value if not self._references[block])
        self._references.update(value)
        return value

    def release(self, value: Value) -> None:
        self._references.subtract(value)
        self.in_use -= sum(block.nbytes for block in value if not self._references[block])

    def is_shared(self, value: Value) -> bool:
        return not value or any(self._references[block] > 1 for block in value)

    def run(self, program: HostProgram, arguments: Sequence[Value]) -> list[Value]:
        """The program takes over its arguments. One that is empty has memory that is counted elsewhere."""
        frame = _Frame(self, dict(zip(program.arguments, arguments)))
        for statement in program.statements:
            frame.follow(statement)
        frame.forget(list(frame.values))
        return frame.returned


class _Frame:
    def __init__(self, heap: Heap, values: dict[str, Value]) -> None:
        self.heap, self.values = heap, values
        self.parts: dict[tuple[str, tuple[int, ...]], Value] = {}  # of each call's value, by their paths
        self.returned: list[Value] = []

    def follow(self, statement: Statement) -> None:
        heap = self.heap
        match statement:
            case Reuse(name, source=source) if not (statement.may_be_shared and heap.is_shared(self._of([source]))):
                self.values[name] = heap.hold(self._of([source]))
            case Allocate(name, type):
                self.values[name] = heap.allocate(bytes_of(type))
            case Call(name, new_results=()):
                self.values[name] = heap.hold(self._of(statement.reads))  # it may return a view of an operand
            case Call(name, new_results=results):
                parts = {(name, path): heap.allocate(bytes_of(type)) for path, type in results}
                self.values[name] = frozenset().union(*parts.values())
                self.parts |= parts
            case Take(name, source, path):
                self.values[name] = heap.hold(self.parts.get((source, path), self._of([source])))
            case Loop(body=body) | Function(body=body):
                for value in heap.run(body, ()):
                    heap.release(value)
            case Free(names):
                self.forget(names)
            case Return(values):
                self.returned = [heap.hold(self._of([x.name] if isinstance(x, Ref) else [])) for x in values]

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.heap.release(self.values.pop(name, frozenset()))

    def _of(self, names: Iterable[str]) -> Value:
        return frozenset(block for name in names for block in self.values.get(name, ()))
