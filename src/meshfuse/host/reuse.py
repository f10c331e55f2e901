"""Lets a kernel write a result over an operand that it is the last to read.

So the gradient of a language model's logits needs no memory beside the logits. The operand is a temporary, or a
tensor that was saved for this backward pass. Whether anyone else still has a saved tensor's memory is known only in
the call, which allocates if so.
"""

from collections.abc import Iterator
from dataclasses import replace

from meshfuse.graph.ir import Role, TensorType
from meshfuse.graph.layout import dense_strides, memory_order
from meshfuse.graph.symbolic import hint, product, substitute
from meshfuse.host.ir import (
    Allocate,
    BindSize,
    Call,
    Communicate,
    HostProgram,
    Launch,
    NamedKernel,
    Pointer,
    Reuse,
    Statement,
    in_every_block,
)
from meshfuse.host.lookups import Lookups, can_move_ahead
from meshfuse.kernel.ir import Kernel, extent_of
from meshfuse.kernel.scalars import TRUE, Load, looked_up_in
from meshfuse.kernel.scopes import Kind

_FEWEST_BYTES = 4 << 20  # that repay a check in each call, or one more launch


def reuse_memory(program: HostProgram) -> HostProgram:
    lookups = Lookups(program)
    return lookups.finish(in_every_block(lambda block: _Block(block, lookups).with_reuse(), program))


class _Block:
    def __init__(self, block: HostProgram, lookups: Lookups) -> None:
        self.block, self.lookups = block, lookups
        self.temporaries = _unshared_temporaries(block)
        self.last_read = {name: time for time, statement in enumerate(block.statements) for name in statement.reads}
        self.taken: set[str] = set()

    def with_reuse(self) -> HostProgram:
        statements: list[Statement] = []
        for time, statement in enumerate(self.block.statements):
            if not isinstance(statement, Launch):
                statements.append(statement)
                continue
            for place in list(_allocations_at_the_end(statements)):
                statement = self._reuse_for(statements, place, statement, time)
            statements.append(statement)
        return replace(self.block, statements=tuple(statements))

    def _reuse_for(self, statements: list[Statement], place: int, launch: Launch, time: int) -> Launch:
        """Changes the allocation at `place` if it can, and returns the launch that is to follow."""
        allocation = statements[place]
        assert isinstance(allocation, Allocate)
        if hint(product(allocation.type.shape)) * allocation.type.dtype.itemsize < _FEWEST_BYTES:
            return launch
        for source, look_ups in _read_where_written(self.lookups.kernels[launch.kernel], launch, allocation):
            is_donated = source in self.block.donated
            is_spare = is_donated or _has_the_size_of(self.temporaries.get(source), allocation.type)
            if is_spare and self.last_read.get(source) == time and source not in self.taken:
                self.taken.add(source)
                statements[place] = Reuse(allocation.name, allocation.type, allocation.strides, source, is_donated)
                if look_ups:
                    ahead, launch = self.lookups.move_ahead(launch, look_ups)
                    statements += ahead
                break
        return launch


def _allocations_at_the_end(statements: list[Statement]) -> Iterator[int]:
    for place in reversed(range(len(statements))):
        if isinstance(statements[place], Allocate):
            yield place
        elif not isinstance(statements[place], BindSize):
            return


def _unshared_temporaries(block: HostProgram) -> dict[str, TensorType]:
    """The tensors that the block makes, without gaps, and whose memory nothing knows by another name."""
    made: dict[str, TensorType] = {}
    shared: set[str] = set()
    for statement in block.statements:
        match statement:
            case Allocate(name, type, strides) if strides == dense_strides(type.shape, memory_order(strides)):
                made[name] = type
            case Call(name, fresh=TensorType() as type):
                made[name] = type
            case Call(role=role, kwargs=kwargs) if role is not Role.LIBRARY or "out" in kwargs:
                shared.update(statement.reads)  # it may return a view of an operand, or keep one
            case Communicate():
                shared.update(statement.reads)  # other ranks may read it in place
    return {name: type for name, type in made.items() if name not in shared}


def _has_the_size_of(source: TensorType | None, result: TensorType) -> bool:
    return source is not None and source.dtype == result.dtype and product(source.shape) == product(result.shape)


def _read_where_written(named: NamedKernel, launch: Launch, allocation: Allocate) -> Iterator[tuple[str, list[Load]]]:
    """The tensors of which the launch reads each element just where, and just before, it writes one of the result.

    Each comes with the loads from other places, which must be made by an earlier launch.
    """
    kernel = named.kernel
    # A kernel of any other kind reads an element for several results, or may read it again in a later launch.
    if not isinstance(kernel, Kernel) or kernel.kind not in (Kind.MAP, Kind.ROWS) or named.members:
        return
    passed, dtype = dict(zip(kernel.buffers, launch.arguments, strict=True)), allocation.type.dtype
    stores = [store for store in kernel.stores if passed[store.buffer].name == allocation.name]
    if len(stores) != 1 or (store := stores[0]) not in kernel.element_stores or looked_up_in(store.offset):
        return
    extent = substitute(extent_of(store.axes), dict(zip(kernel.symbols, launch.sizes)))
    is_whole = store.mask is TRUE and extent == product(allocation.type.shape)
    if passed[store.buffer] != Pointer(allocation.name, 0, dtype) or not is_whole:
        return
    written = {each.buffer for each in kernel.stores}
    for buffer, argument in passed.items():
        if buffer in written or argument != Pointer(argument.name, 0, dtype) or launch.reads.count(argument.name) > 1:
            continue
        loads = [load for load in kernel.loads if load.buffer == buffer]
        elsewhere = [load for load in loads if load.offset != store.offset or load.mask is not TRUE]
        if len(elsewhere) < len(loads) and all(can_move_ahead(kernel, load) for load in elsewhere):
            yield argument.name, elsewhere
