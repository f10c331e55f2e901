"""Keeps kernels from reading the peers' memory of a fused all-reduce after it may have changed."""

from dataclasses import replace

from meshfuse.graph.ir import Role
from meshfuse.host.ir import Call, Communicate, Function, HostProgram, Loop, Statement


def copy_expiring_terms(program: HostProgram) -> HostProgram:
    """Has a kernel read copies of the peers' terms, if fusion has moved it past the next collective."""
    read_late: set[str] = set()  # after the next collective
    read_soon: set[str] = set()
    backwards: list[Statement] = []
    for statement in reversed(program.statements):
        if isinstance(statement, Communicate) and statement.collective.is_fused:
            statement = replace(statement, copies=not read_late.isdisjoint(statement.results))
        if _may_communicate(statement):
            read_late |= read_soon
            read_soon = set()
        read_soon.update(statement.reads)
        backwards.append(statement)
    return replace(program, statements=tuple(reversed(backwards)))


def _may_communicate(statement: Statement) -> bool:
    if isinstance(statement, Call):
        return statement.role is not Role.OURS and not str(statement.target).startswith("aten.")
    return isinstance(statement, Communicate | Loop | Function)
