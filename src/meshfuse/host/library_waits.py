"""Keeps our own statements from reading the result of a collective that PyTorch runs, while it is in flight."""

from dataclasses import replace

from meshfuse.graph.ir import Origin, Role
from meshfuse.host.ir import WAIT_TENSOR, Call, HostProgram, InFlight, Ref, Restride, Statement, in_every_block


def wait_for_library_collectives(program: HostProgram) -> HostProgram:
    """The program's own `wait_tensor` is not enough: a copy to other strides comes before it, and a kernel may."""
    return in_every_block(_with_waits, program)


def _with_waits(program: HostProgram) -> HostProgram:
    statements: list[Statement] = []
    in_flight = InFlight()
    for statement in program.statements:
        early = in_flight.read_by(statement)
        if early and isinstance(statement, Restride):
            checked: list[Statement] = [replace(statement, waits=True)]
        else:
            checked = [*map(_wait_for, early), statement]
        for each in checked:
            in_flight.follow(each)
        statements += checked
    return replace(program, statements=tuple(statements))


def _wait_for(name: str) -> Call:
    return Call(f"{name}_filled", WAIT_TENSOR, (Ref(name),), {}, (Ref(name),), Origin(), Role.OURS)
