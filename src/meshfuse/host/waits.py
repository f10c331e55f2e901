"""Moves each wait down to where its collective's result is first needed."""

from collections.abc import Iterator
from dataclasses import replace

from meshfuse.host.ir import (
    Allocate,
    Call,
    Communicate,
    HostProgram,
    Launch,
    Loop,
    Return,
    Statement,
    Wait,
    in_every_block,
)

# A collective in flight keeps its operand alive, and that may be a whole gradient of which a piece is wanted.
_MOST_IN_FLIGHT = 4


def sink_waits(program: HostProgram) -> HostProgram:
    """Moves each wait as late as it can go.

    A collective with nothing to overlap becomes a blocking call. In a loop there is always the next chunk.
    """
    unshared = {*program.arguments, *(s.name for s in program.statements if isinstance(s, Allocate))}
    unshared |= {s.name for s in program.statements if isinstance(s, Call) and s.fresh}

    def sink(block: HostProgram) -> HostProgram:
        return replace(block, statements=tuple(_with_late_waits(block.statements, unshared)))

    sunk = in_every_block(sink, program)
    return replace(sunk, statements=_blocking_where_idle(sunk.statements))


def _with_late_waits(statements: tuple[Statement, ...], unshared: set[str]) -> Iterator[Statement]:
    """`unshared` are tensors that are no view of another."""
    in_flight: list[Wait] = []
    for statement in statements:
        if isinstance(statement, Wait):
            in_flight.append(statement)
            continue
        due = [wait for wait in in_flight if _must_follow(statement, wait, unshared)]
        is_limited = isinstance(statement, Communicate) and not statement.collective.microbatched
        if is_limited and not due and len(in_flight) >= _MOST_IN_FLIGHT:
            due = in_flight[:1]
        in_flight = [wait for wait in in_flight if wait not in due]
        yield from due
        yield statement


def _must_follow(statement: Statement, wait: Wait, unshared: set[str]) -> bool:
    overwrites = isinstance(statement, Launch | Call) and statement.overwrites
    if isinstance(statement, Launch) and unshared.issuperset(wait.operands):  # else it may be a view of anything
        overwrites = overwrites and not set(wait.operands).isdisjoint(statement.reads)
    return overwrites or isinstance(statement, Return) or not set(wait.results).isdisjoint(statement.reads)


def _blocking_where_idle(statements: tuple[Statement, ...]) -> tuple[Statement, ...]:
    work_done = 0
    started: dict[str | None, int] = {}
    idle: set[str | None] = set()
    for statement in statements:
        work_done += isinstance(statement, Launch | Call | Loop | Communicate)
        if isinstance(statement, Communicate):
            started[statement.work] = work_done
        elif isinstance(statement, Wait) and started[statement.work] == work_done:
            idle.add(statement.work)
    return tuple(
        replace(statement, work=None) if isinstance(statement, Communicate) and statement.work in idle else statement
        for statement in statements
        if not (isinstance(statement, Wait) and statement.work in idle)
    )
