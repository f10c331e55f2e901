"""Finds the buffers that a product may start to load while the launch ahead of it is still running.

A kernel of ours lets the next one start only after its own wait. So when a launch starts, all that came before our
previous launch has ended, and a buffer that nothing has written since is settled.
"""

import itertools
from collections import defaultdict
from dataclasses import replace

import torch

from meshfuse.graph.symbolic import is_nonnegative
from meshfuse.host.ir import (
    Allocate,
    Call,
    Communicate,
    HostProgram,
    Launch,
    Loop,
    NamedKernel,
    Wait,
    without_unused_kernels,
)
from meshfuse.kernel.ir import extent_of
from meshfuse.kernel.products import has_products
from meshfuse.targets.target import Targets


def mark_settled_buffers(program: HostProgram, targets: Targets) -> HostProgram:
    if not any(_loads_early(named, targets) for named in program.kernels):
        return program
    # A call's result is left out, since it may be a view of a tensor that is written under another name.
    tensors = {*program.arguments, *program.constants, *(s.name for s in program.statements if isinstance(s, Allocate))}
    settled: dict[torch.device, set[str]] = defaultdict(set)
    kernels, statements = list(program.kernels), []
    for statement in program.statements:
        if isinstance(statement, Launch):
            named = program.kernels[statement.kernel]
            names = list(zip(itertools.cycle(named.kernel.buffers), statement.reads))
            stored = {store.buffer for store in named.kernel.stores}
            written = {name for buffer, name in names if buffer in stored}
            if _loads_early(named, targets):
                early = frozenset(buffer for buffer, name in names if name in settled[named.device] - written)
                named = replace(named, settled=early)
                kernels += [named] * (named not in kernels)
                statement = replace(statement, kernel=kernels.index(named))
            is_never_skipped = all(is_nonnegative(extent_of(store.axes) - 1) for store in named.kernel.stores)
            settled[named.device] = (tensors if is_never_skipped else settled[named.device]) - written
        elif isinstance(statement, Call | Communicate | Wait | Loop):
            for names_on_device in settled.values():
                names_on_device.difference_update(
                    tensors if getattr(statement, "overwrites", False) else statement.reads
                )
        statements.append(statement)
    if len(kernels) == len(program.kernels):
        return program
    return without_unused_kernels(replace(program, kernels=tuple(kernels), statements=tuple(statements)))


def _loads_early(named: NamedKernel, targets: Targets) -> bool:
    target = targets(named.device)
    return target is not None and target.starts_early and any(map(has_products, named.kernel.parts))
