"""Keeps kernels from reading the peers' memory of a fused all-reduce after it may have changed."""

from dataclasses import replace

from meshfuse.host.ir import Call, Communicate, HostProgram, Loop, Statement


def copy_expiring_shares(program: HostProgram) -> HostProgram:
    """Fusion may have moved the kernel past the next collective. It must then read copies."""
    statements = list(program.statements)
    valid: dict[str, int] = {}  # each term, with the place of its all-reduce
    expired: dict[str, int] = {}
    for place, statement in enumerate(program.statements):
        for source in {expired[name] for name in statement.reads if name in expired}:
            statements[source] = replace(statements[source], copies=True)  # type: ignore[call-arg]
        if _may_communicate(statement):
            expired.update(valid)
            valid = {}
        if isinstance(statement, Communicate) and statement.collective.is_fused:
            valid = dict.fromkeys(statement.results, place)
    return replace(program, statements=tuple(statements))


def _may_communicate(statement: Statement) -> bool:
    if isinstance(statement, Call):
        return statement.is_listed and not str(statement.target).startswith("aten.")
    return isinstance(statement, Communicate | Loop)
