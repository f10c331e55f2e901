"""Launches one kernel for many lists of arguments at once."""

import functools
import operator
import struct
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from meshfuse.kernel.ir import Launchable
from meshfuse.support.concurrency import cached_property
from meshfuse.targets.launch import Launcher, Launchers, field_codes, scratch_offsets
from meshfuse.targets.plan import Plan
from meshfuse.targets.target import Target, Variant

_ARGUMENT_BYTES = 4096  # the most that every CUDA driver passes to a kernel


class BatchLaunchers(Launchers):
    """Its one launcher takes the addresses of every member's buffers, one member after another."""

    def __init__(self, name: str, kernel: Launchable, target: Target, members: Sequence[tuple[int, ...]]) -> None:
        super().__init__(name, kernel, target)
        self.members = members

    def _groups(self) -> list[tuple[Variant, dict[int, Plan]]]:
        """The members that can share a launch, by their numbers."""
        planned = {sizes: self._plan(sizes, frozenset()) for sizes in set(self.members)}
        alike: dict[tuple[Variant, tuple[int, ...]], list[tuple[int, Plan]]] = defaultdict(list)
        for number, sizes in enumerate(self.members):
            variant, plan = planned[sizes]
            tuned = tuple(plan.values.values())[len(sizes) :]
            alike[variant, tuned].append((number, plan))
        groups = []
        for (variant, _), plans in alike.items():
            member_bytes = 8 * (len(variant.all_buffers) + len(variant.sizes) + 1)  # the target may add a field
            capacity = min(_ARGUMENT_BYTES // member_bytes, len(self.members))
            for first in range(0, len(plans), capacity):
                groups.append((replace(variant, capacity=capacity), dict(plans[first : first + capacity])))
        return groups

    @cached_property
    def typical(self) -> Variant:
        return self._groups()[0][0]

    @property
    def schedule(self) -> str:
        return f"{super().schedule}, for {len(self.members)} tensors at once"

    def _for_sizes(self, sizes: tuple[int, ...]) -> Launcher:
        groups = self._groups()
        for variant, _ in groups:
            self.build(variant)
        launchers = [self._group_launcher(*group) for group in groups]
        buffers, low_bits = self.kernel.buffers, self.target.alignment - 1
        checked = [at for at, buffer in enumerate(buffers * len(self.members)) if buffer in self._checked_buffers]
        alone = functools.cache(self._checking_alignment)

        def launch(*addresses: Any) -> None:
            if functools.reduce(operator.or_, map(addresses.__getitem__, checked), 0) & low_bits:
                for number, member in enumerate(self.members):
                    alone(member)(*addresses[number * len(buffers) : (number + 1) * len(buffers)])
            else:
                for launch_group in launchers:
                    launch_group(addresses)

        return launch

    def _group_launcher(self, variant: Variant, plans: dict[int, Plan]) -> Launcher:
        with self._reporting_bugs():
            source, built = self.build(variant).result()
            run = self.target.batch_launcher(built, source, list(plans.values()))
        *offsets, scratch_bytes = scratch_offsets(variant, list(plans.values()))
        sizes = tuple(size for plan in plans.values() for size in plan.values.values())
        # A launch has three tables end to end: every member's addresses, this group's scratch addresses, and its sizes.
        buffer_count, scratch_count, size_count = len(variant.buffers), len(variant.scratch), len(variant.sizes)
        scratch_start = buffer_count * len(self.members)
        sizes_start = scratch_start + len(offsets)
        picked: list[int] = []
        for place, member in enumerate(plans):
            picked += _row(0, member, buffer_count)
            picked += _row(scratch_start, place, scratch_count)
            picked += _row(sizes_start, place, size_count)
        pack = struct.Struct((field_codes(variant) + "q" * size_count) * len(plans)).pack
        allocate = self.target.allocate

        def launch(addresses: tuple[Any, ...]) -> None:
            if offsets:
                scratch = allocate(scratch_bytes)
                addresses += tuple(scratch.data_ptr() + offset for offset in offsets)
            run(pack(*map((addresses + sizes).__getitem__, picked)))

        return launch


def _row(table_start: int, number: int, width: int) -> range:
    """The positions of one row of a table."""
    return range(table_start + number * width, table_start + (number + 1) * width)
