"""Lets a map in a backward pass write its result over the saved tensor that it is the last to read.

So the gradient of a language model's logits needs no memory beside the logits. Whether anyone else still has that
memory is known only in the call, which allocates if so.
"""

from dataclasses import replace

from meshfuse.graph.symbolic import hint, product, substitute
from meshfuse.host.ir import Allocate, HostProgram, Launch, Pointer, Reuse
from meshfuse.kernel.ir import Kernel, extent_of
from meshfuse.kernel.scalars import TRUE
from meshfuse.kernel.scopes import Kind

_FEWEST_BYTES = 4 << 20  # that repay the check in each call


def reuse_donated_memory(program: HostProgram) -> HostProgram:
    if not program.donated:
        return program
    statements = list(program.statements)
    last_read = {name: time for time, statement in enumerate(statements) for name in statement.reads}
    for time, (allocation, launch) in enumerate(zip(program.statements, program.statements[1:])):
        if isinstance(allocation, Allocate) and isinstance(launch, Launch):
            readable = _read_where_written(program.kernels[launch.kernel].kernel, launch, allocation)
            spare = [name for name in readable if name in program.donated and last_read[name] == time + 1]
            if spare and hint(product(allocation.type.shape)) * allocation.type.dtype.itemsize >= _FEWEST_BYTES:
                statements[time] = Reuse(allocation.name, allocation.type, allocation.strides, spare[0])
    return replace(program, statements=tuple(statements))


def _read_where_written(kernel: object, launch: Launch, allocation: Allocate) -> list[str]:
    """The tensors of which the launch reads each element just where, and just before, it writes one of the result."""
    if not isinstance(kernel, Kernel) or kernel.kind is not Kind.MAP or len(kernel.stores) != 1:
        return []
    if len(launch.arguments) != len(kernel.buffers):  # a batch
        return []
    (store,), passed = kernel.stores, dict(zip(kernel.buffers, launch.arguments))
    dtype = allocation.type.dtype
    sizes = dict(zip(kernel.symbols, launch.sizes))
    is_whole = store.mask is TRUE and substitute(extent_of(store.axes), sizes) == product(allocation.type.shape)
    if passed[store.buffer] != Pointer(allocation.name, 0, dtype) or not is_whole:
        return []
    elsewhere = {load.buffer for load in kernel.loads if load.offset != store.offset or load.mask is not TRUE}
    return [
        argument.name
        for buffer, argument in passed.items()
        if buffer not in elsewhere
        and argument == Pointer(argument.name, 0, dtype)
        and launch.reads.count(argument.name) == 1
    ]
