"""The graph IR: immutable nodes, each an op applied to whole tensors.

Nodes are logical: they have a shape and a dtype but no place in memory, and fusion decides which ones get one.
The exceptions are the `InMemory` ops. Everything that PyTorch sees, be it an operand of a call or a result of the
graph, is one of those or a view of one, laid out as it would be in eager.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import torch

from meshfuse.graph.arithmetic import Number
from meshfuse.graph.combiners import Combiner, Simple
from meshfuse.graph.primitives import Primitive, cast
from meshfuse.graph.symbolic import Axis, Size, hint, product

if TYPE_CHECKING:
    from meshfuse.graph.factors import Factor, Operation
    from meshfuse.graph.interpret import Interpreter
    from meshfuse.graph.pieces import Pieces

Shape = tuple[Size, ...]
BAD_INDEX = "index out of range in self"


@dataclass(frozen=True)
class Origin:
    """Where a node comes from: the user's line, and the ATen op."""

    file: str = "<unknown>"
    line: int = 0
    code: str = ""
    op: str = ""
    call: int = 0  # numbers the ops that eager would run; the parts of a decomposition share a number

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.code}"


@dataclass(frozen=True, slots=True)
class TensorType:
    shape: Shape
    dtype: torch.dtype
    device: torch.device

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


def position(dim: int, shape: Shape) -> Size:
    """In the index of an op, the position along `dim` of the shape that the op walks over."""
    return 0 if shape[dim] == 1 else Axis(f"i{dim}", shape[dim])


def positions(shape: Shape) -> tuple[Size, ...]:
    return tuple(position(dim, shape) for dim in range(len(shape)))


def looked_up(operand: int, extent: Size) -> Axis:
    """In the index of an op, the element of its index tensor number `operand`, which must lie in range(extent)."""
    return Axis(f"j{operand}", extent)


def looked_up_dims(index: Sequence[Size]) -> dict[int, int]:
    """The dims of an op's index that are `looked_up`, each with the number of its index tensor."""
    axes = {dim: entry for dim, entry in enumerate(index) if isinstance(entry, Axis)}
    return {dim: int(axis.name[1:]) for dim, axis in axes.items() if axis.name.startswith("j")}


class Op:
    __slots__ = ()


@dataclass(frozen=True)
class Full(Op):
    value: Number = field(compare=False)
    spelling: str = field(init=False, repr=False)  # tells -0.0 from 0.0, and makes NaN equal itself

    def __post_init__(self) -> None:
        object.__setattr__(self, "spelling", repr(self.value))


@dataclass(frozen=True)
class Iota(Op):
    """An int64 that is a function of `position`s and sizes."""

    value: Size


@dataclass(frozen=True)
class Pointwise(Op):
    """Its inputs have its shape."""

    primitive: Primitive


@dataclass(frozen=True)
class Check(Op):
    """Of (value, valid): the value, or 1 and a failure at run time where it is not valid."""

    message: str


@dataclass(frozen=True)
class Reduce(Op):
    """Element `part` of the combined state. The reduced dims stay, with extent 1."""

    combiner: Combiner
    dims: tuple[int, ...]
    part: int = 0


@dataclass(frozen=True)
class Scan(Op):
    """Element `part` of the state of all the elements along `dim` up to this one. Its inputs are states."""

    combiner: Combiner
    dim: int
    part: int = 0


@dataclass(frozen=True)
class Sort(Op):
    """Part `part` of the keys along `dim` in ascending order, from rank `first` on, as many as its own extent there.

    Its inputs are the integer parts of each key, the most significant first.
    """

    dim: int
    first: Size = 0
    part: int = 0


@dataclass(frozen=True)
class Segments(Op):
    """Of one or more (values, starts, stops): its row r combines the rows from starts[r] to stops[r] of each."""

    combiner: Simple


#: The ops that take many elements along a dim for each of their own. Each is computed once, in a kernel of its kind.
ALONG_A_DIM = Reduce | Scan | Sort | Segments


@dataclass(frozen=True)
class Reshape(Op):
    pass


@dataclass(frozen=True)
class View(Op):
    """input[index], with an index that is affine in `position`s: any permute, broadcast, slice or flip."""

    index: tuple[Size, ...]


@dataclass(frozen=True)
class Cat(Op):
    dim: int


@dataclass(frozen=True)
class Gather(Op):
    """Of (source, *index tensors): source[index]. Index tensors have the result's shape; see `looked_up`."""

    index: tuple[Size, ...]
    wraps: bool  # whether a negative element counts from the end
    is_checked: bool = True  # False where we computed the elements ourselves, and know them to be in range


@dataclass(frozen=True)
class Scatter(Op):
    """Of (base, values, *index tensors): a copy of base with base[index] = values, walking over the values' shape."""

    index: tuple[Size, ...]
    wraps: bool = False


@dataclass(frozen=True)
class Accumulation:
    """How values join what is already in their places. One whose index is out of range is left out."""

    combiner: Simple
    is_unique: bool = False  # no two values have the same place


@dataclass(frozen=True)
class Accumulate(Op):
    """Like `Scatter`, but each value is combined with the element in its place."""

    index: tuple[Size, ...]
    accumulation: Accumulation


@dataclass(frozen=True)
class Stream(Op):
    """Its input, to be computed in `chunks` pieces along `dim`."""

    dim: int
    chunks: int
    # Each rank spreads the cut through its own graph. Only if those are alike will they cut the same collectives.
    ranks_are_alike: bool = True


@dataclass(frozen=True)
class InMemory(Op):
    strides: Shape  # empty if the value is not a tensor


@dataclass(frozen=True)
class Input(InMemory):
    position: int
    value: Size | None = None  # what an integer argument is called in sizes
    is_donated: bool = False  # it was made only to be saved for this backward pass


@dataclass(frozen=True, eq=False)
class Constant(InMemory):
    value: Any

    __eq__ = object.__eq__
    __hash__ = object.__hash__


@dataclass(frozen=True)
class Store(InMemory):
    """Its input, in fresh memory. With no input the memory is left as it is found."""

    distinct: bool = False  # it is returned or overwritten, so no equal value may share its memory
    stays_late: bool = False  # it is written a second time to save memory, so no earlier kernel may take it on


@dataclass(frozen=True)
class Write(InMemory):
    """A `Scatter` or an `Accumulate` in the memory of its base, which nothing may read afterwards."""

    index: tuple[Size, ...]
    wraps: bool = False
    accumulation: Accumulation | None = None


class Role(Enum):
    """What a compound op is to the user, and so how a report lists it."""

    LIBRARY = auto()  # a product, a convolution or attention
    FALLBACK = auto()  # any other op that PyTorch runs
    OURS = auto()  # something that the compiler added


@dataclass(frozen=True)
class Cost:
    """The work of a compound op, at the sizes that were traced."""

    multiplications: int
    bytes: int


class Compound(Op):
    """An op that takes its operands in memory and runs as a step of its own. Each kind has a module in ops/.

    Its node has no type: `Result`s take its value apart. It has one input for each use of a value. Compound ops
    keep their order.
    """

    role: Role = Role.OURS
    aliases: bool = False  # a result may share memory with an operand
    mutates: bool = False  # it may overwrite its first operand, and nothing may move past it

    @property
    def is_random(self) -> bool:
        """Whether every rank must run it whole, to keep torch's generators in step."""
        return False

    def factors(self, operation: Operation) -> Iterator[Factor]:
        """The ways in which it can be cut."""
        return iter(())

    def for_piece(self, pieces: Pieces) -> list[Node]:
        """Adds the nodes that compute one piece of each result."""
        return pieces.zeros() if pieces.is_empty else pieces.computed_by(self)

    def cost(self, operation: Operation) -> Cost:
        tensors = (node for node in operation.operands + operation.results if node.type)
        return Cost(0, sum(hint(node.numel) * node.dtype.itemsize for node in tensors))

    def reference(self, operation: Operation, values: Sequence[Any], interpreter: Interpreter) -> Any:
        """Its value, computed through PyTorch from the values of its operands."""
        raise NotImplementedError


@dataclass(frozen=True)
class Result(InMemory):
    path: tuple[int, ...]  # the subscripts that lead to it
    value: Size | None = None  # what an integer result is called in sizes


@dataclass(frozen=True)
class HostScalar(InMemory):
    """A Python number that is known at run time, as a 0-dim tensor that kernels take by value."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Node:
    op: Op
    inputs: tuple[Node, ...]
    type: TensorType | None  # None for anything but a strided tensor
    origin: Origin

    @property
    def tensor_type(self) -> TensorType:
        assert self.type is not None, f"{self.op} is not a tensor"
        return self.type

    @property
    def shape(self) -> Shape:
        return self.tensor_type.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor_type.dtype

    @property
    def device(self) -> torch.device:
        return self.tensor_type.device

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def is_view(self) -> bool:
        return isinstance(self.op, View | Reshape)

    @property
    def widens(self) -> bool:
        """Whether it is a cast to a dtype of more bytes."""
        is_cast = isinstance(self.op, Pointwise) and self.op.primitive is cast
        return is_cast and self.inputs[0].dtype.itemsize < self.dtype.itemsize

    @property
    def base(self) -> Node:
        """The node that this one is a view of, or else itself."""
        node = self
        while node.is_view:
            node = node.inputs[0]
        return node

    def __repr__(self) -> str:
        return f"<{self.op}: {self.type}>"


@dataclass(frozen=True)
class Output:
    value: Node | Size | Any  # a node, a size, or a Python constant
    strides: Shape | None = None  # eager's, which alone settle the strides of dims of extent 1


@dataclass(frozen=True)
class Update:
    """When the graph returns, the input `target` holds `value`."""

    target: Node
    value: Node


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]  # each after its inputs
    outputs: tuple[Output, ...]
    updates: tuple[Update, ...] = ()

    @property
    def inputs(self) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.op, Input)]

    @property
    def results(self) -> list[Node]:
        return [output.value for output in self.outputs if isinstance(output.value, Node)]

    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in dict.fromkeys(node.inputs):
                users[operand].append(node)
        return users

    def __str__(self) -> str:
        return "\n".join(_lines(self))


def _lines(graph: Graph) -> Iterator[str]:
    names = {node: f"t{number}" for number, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        declared = f"{names[node]}: {node.type}" if node.type else names[node]
        yield f"{declared} = {_spell(node.op, [names[operand] for operand in node.inputs])}"
    for update in graph.updates:
        yield f"{names[update.target]}[...] = {names[update.value]}"
    yield "return " + ", ".join(names[o.value] if isinstance(o.value, Node) else repr(o.value) for o in graph.outputs)


def _spell(op: Op, operands: Sequence[str]) -> str:
    listed = ", ".join(operands)
    match op:
        case Full(value) | Iota(value):
            return repr(value)
        case Pointwise(primitive):
            return f"{primitive}({listed})"
        case Reduce(combiner, dims, part):
            return f"{combiner}({listed}, dims={list(dims)})" + (f"[{part}]" if len(operands) > 1 else "")
        case Scan(combiner, dim, part):
            return f"running_{combiner}({listed}, dim={dim})" + (f"[{part}]" if len(operands) > 1 else "")
        case Sort(dim, first, part):
            return f"sorted({listed}, dim={dim}, first={first})" + (f"[{part}]" if len(operands) > 1 else "")
        case Accumulate(index, accumulation) | Write(index=index, accumulation=Accumulation() as accumulation):
            return f"{type(op).__name__.lower()}({listed}, at={list(index)}, by={accumulation.combiner})"
        case View(index):
            return f"{listed}{list(index)}"
        case Gather(index=index) | Scatter(index=index) | Write(index=index):
            return f"{type(op).__name__.lower()}({listed}, at={list(index)})"
        case Cat(dim):
            return f"cat({listed}, dim={dim})"
        case Input(position=number):
            return f"input({number})"
        case Store(strides):
            return f"store({listed}, strides={list(strides)})"
        case Compound():
            return f"{op}({listed})"
        case Result(path=path):
            return listed + "".join(f"[{step}]" for step in path)
    return f"{type(op).__name__.lower()}({listed})"
