"""Starts each collective ahead of a matmul that it does not need, so that its wait has something to sink past.

In a backward pass that matmul makes a weight's gradient. With gathered weights it is the layer before.
"""

from dataclasses import replace

from meshfuse.fusion.steps import Fusion, Step
from meshfuse.graph.ir import Compound
from meshfuse.graph.ops.collective import collective_of
from meshfuse.graph.ops.matmul import is_matmul

_MOST_STEPS_PASSED = 8


def start_collectives_early(fusion: Fusion) -> Fusion:
    steps: list[Step] = []
    for step in fusion.steps:
        collective = collective_of(step.nodes[0])
        # A fused all-reduce blocks, so it gains nothing.
        passed = _take_independent_work(steps, step) if collective and not collective.is_fused else []
        steps += [step, *passed]
    return replace(fusion, steps=tuple(steps))


def _take_independent_work(steps: list[Step], collective: Step) -> list[Step]:
    """Removes the last matmul that the collective does not need, and all later steps that it does not need either."""
    needed = set(collective.needs)
    kept: list[Step] = []
    passed: list[Step] = []
    for step in reversed(steps[-_MOST_STEPS_PASSED:]):
        op = step.nodes[0].op
        if isinstance(op, Compound) and not is_matmul(step.nodes[0]):
            break  # it may be another collective, or have an effect
        if step in needed:
            needed |= step.needs
            kept.insert(0, step)
            continue
        passed.insert(0, step)
        if isinstance(op, Compound):
            steps[-len(kept) - len(passed) :] = kept
            return passed
    return []
