"""A variant of a program that takes None for some arguments, and computes as if they held zeros."""

from collections.abc import Collection
from dataclasses import replace

from meshfuse.host.ir import Free, HostProgram, Launch, NamedKernel, Statement
from meshfuse.kernel.scalars import FALSE, Load, Rewriter, Scalar, load


def can_omit(program: HostProgram, position: int) -> bool:
    """Whether only kernels read the argument, each for itself."""

    def is_plain_launch(statement: Statement) -> bool:
        return isinstance(statement, Launch) and not (statement.overwrites or program.kernels[statement.kernel].members)

    readers = [s for s in program.statements if program.arguments[position] in s.reads and not isinstance(s, Free)]
    return all(map(is_plain_launch, readers))


def omitting(program: HostProgram, positions: Collection[int]) -> HostProgram:
    omitted, kernels = {program.arguments[position] for position in positions}, list(program.kernels)

    def rewritten(statement: Statement) -> Statement:
        if not isinstance(statement, Launch) or omitted.isdisjoint(statement.reads):
            return statement
        named, launch = _without_loads(program.kernels[statement.kernel], statement, omitted)
        kernels.append(named)
        return replace(launch, kernel=len(kernels) - 1)

    statements = tuple(map(rewritten, program.statements))
    return replace(program, kernels=tuple(kernels), statements=statements)


def _without_loads(named: NamedKernel, launch: Launch, omitted: Collection[str]) -> tuple[NamedKernel, Launch]:
    arguments, sizes = dict(zip(named.kernel.buffers, launch.arguments)), dict(zip(named.kernel.symbols, launch.sizes))

    def zeroed(scalar: Scalar) -> Scalar:
        if isinstance(scalar, Load) and arguments[scalar.buffer].name in omitted:
            return load(scalar.buffer, scalar.offset, FALSE)
        return scalar

    kernel = named.kernel.rewritten(Rewriter(replace=zeroed))
    kept = tuple(arguments[buffer] for buffer in kernel.buffers)
    return replace(named, kernel=kernel), replace(launch, arguments=kept, sizes=tuple(sizes[s] for s in kernel.symbols))
