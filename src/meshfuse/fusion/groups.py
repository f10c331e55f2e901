"""Puts products that read the same activations side by side in one launch, whatever their numbers of columns."""

from collections.abc import Sequence

from meshfuse.fusion.drafts import Draft, can_hoist, can_sink, join
from meshfuse.fusion.merge import Memory
from meshfuse.graph.ir import Compound
from meshfuse.kernel.products import as_product
from meshfuse.kernel.scalars import Load, walk

_MOST_PARTS = 4  # each adds its own code to the kernel, and so to the time that compiling takes


def group_products(steps: Sequence[Draft], memory: Memory) -> None:
    open_groups: dict[object, Draft] = {}  # by the activations that they read
    for step in steps:
        if isinstance(step.nodes[0].op, Compound):
            open_groups.clear()
        product = as_product(step.kernel) if step.kernel else None
        if product is None:
            continue
        loads = (scalar for scalar in walk(product.activations) if isinstance(scalar, Load))
        key = step.device, frozenset(memory.storage_of(load.buffer) for load in loads)
        earlier = open_groups.get(key)
        open_groups[key] = _grouped(earlier, step) if earlier and _can_group(earlier, step) else step


def _can_group(earlier: Draft, later: Draft) -> bool:
    has_room = len(earlier.beside) + 1 < _MOST_PARTS
    return has_room and earlier not in later.needs and (can_hoist(earlier, later) or can_sink(earlier, later))


def _grouped(earlier: Draft, later: Draft) -> Draft:
    assert later.kernel
    first, others = earlier.kernel, [*earlier.beside, later.kernel]
    group = join(earlier, later)
    group.kernel, group.beside = first, others
    return group
