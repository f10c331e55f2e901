"""Swaps two matmuls in a row where that lowers the peak of memory.

If the second needs a copy of an operand, such as a padded weight, that copy lives beside the first's result.
With the order reversed, the copy is gone before that result is made.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

from meshfuse.fusion.steps import Fusion, Step
from meshfuse.graph.ir import Node, Write
from meshfuse.graph.ops.matmul import is_matmul
from meshfuse.graph.symbolic import hint


def free_temporaries_early(fusion: Fusion) -> Fusion:
    users, returned = fusion.graph.users(), {result.base for result in fusion.graph.results}
    needed_by = Counter(need for step in fusion.steps for need in step.needs)
    steps: list[Step] = []
    for step in fusion.steps:
        second = [step]
        while _is_matmul(step) and steps and needed_by[steps[-1]] == 1 and _only_prepares(steps[-1], step, returned):
            second.insert(0, steps.pop())
        first = steps[-1] if steps else None
        if first and _is_matmul(first) and not any(first in part.needs for part in second):
            copies = _operands(step).intersection(node for part in second for node in part.nodes)
            # The price: what only the first reads now lives through the second.
            if min(_bytes(copies), _bytes(users[first.nodes[0]])) > _bytes(_operands(first) - _operands(step)):
                second.append(steps.pop())
        steps += second
    return replace(fusion, steps=tuple(steps))


def _is_matmul(step: Step) -> bool:
    return is_matmul(step.nodes[0])


def _only_prepares(step: Step, matmul: Step, returned: Collection[Node]) -> bool:
    outlives = any(isinstance(node.op, Write) or node in returned for node in step.nodes)
    return step.kernel is not None and step in matmul.needs and not outlives


def _operands(matmul: Step) -> set[Node]:
    return {operand.base for operand in matmul.nodes[0].inputs}


def _bytes(nodes: Iterable[Node]) -> int:
    return sum(hint(node.numel) * node.dtype.itemsize for node in nodes)
