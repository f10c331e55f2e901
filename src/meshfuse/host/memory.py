"""Frees each value as soon as nothing needs it."""

from dataclasses import replace

from meshfuse.host.ir import Free, HostProgram, Statement, in_every_block


def insert_frees(program: HostProgram) -> HostProgram:
    return in_every_block(_with_frees, program)


def _with_frees(program: HostProgram) -> HostProgram:
    """Arguments are freed too: in a backward pass they are the saved activations, and nobody else holds them."""
    needed_later = set(program.constants)
    backwards: list[Statement] = []
    for statement in reversed(program.statements):
        last_used = [name for name in dict.fromkeys([*statement.reads, *statement.defines]) if name not in needed_later]
        if last_used and backwards:
            backwards.append(Free(tuple(last_used)))
        needed_later.update(last_used)
        backwards.append(statement)
    if unused := [name for name in program.arguments if name not in needed_later]:
        backwards.append(Free(tuple(unused)))
    return replace(program, statements=tuple(reversed(backwards)))
