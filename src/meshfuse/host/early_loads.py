"""Finds the buffers that a product may start to load while the launch ahead of it is still running.

A kernel of ours lets the next one start only after its own wait. So once one launch of a program has run, all that
came before the program has ended, and an argument that the program has not written is settled.
"""

import itertools
from dataclasses import replace

import torch

from meshfuse.graph.symbolic import is_nonnegative
from meshfuse.host.ir import Call, HostProgram, Launch, NamedKernel, without_unused_kernels
from meshfuse.kernel.ir import extent_of
from meshfuse.kernel.products import has_products
from meshfuse.targets.target import Targets


def mark_settled_buffers(program: HostProgram, targets: Targets) -> HostProgram:
    unwritten = {*program.arguments, *program.constants}
    kernels, statements = list(program.kernels), []
    started: set[torch.device] = set()
    for statement in program.statements:
        if isinstance(statement, Call) and statement.overwrites:
            unwritten.clear()
        if isinstance(statement, Launch):
            named = program.kernels[statement.kernel]
            names = list(zip(itertools.cycle(named.kernel.buffers), statement.reads))
            stored = {store.buffer for store in named.kernel.stores}
            unwritten.difference_update(name for buffer, name in names if buffer in stored)
            if named.device in started and _loads_early(named, targets):
                named = replace(named, settled=frozenset(buffer for buffer, name in names if name in unwritten))
                kernels += [named] * (named not in kernels)
                statement = replace(statement, kernel=kernels.index(named))
            if all(is_nonnegative(extent_of(store.axes) - 1) for store in named.kernel.stores):  # it is never skipped
                started.add(named.device)
        statements.append(statement)
    if len(kernels) == len(program.kernels):
        return program
    return without_unused_kernels(replace(program, kernels=tuple(kernels), statements=tuple(statements)))


def _loads_early(named: NamedKernel, targets: Targets) -> bool:
    target = targets(named.device)
    return target is not None and target.starts_early and any(map(has_products, named.kernel.parts))
