"""A scan along the lanes of one thread's vectors."""

from collections.abc import Sequence

from meshfuse.graph.combiners import Combiner
from meshfuse.loops.accumulate import State, identity_of
from meshfuse.loops.networks import halvings


def along_vectors(combiner: Combiner, carry: State, states: Sequence[State]) -> tuple[list[State], State]:
    """A vector is scanned on its own first, so that only one merge waits for the vector before."""
    code, lanes = carry[0].code, states[0][0].lanes
    identity = [code.spread(part, lanes) for part in identity_of(code, combiner, [part.dtype for part in carry])]
    results = []
    for state in states:
        for distance in halvings(lanes // 2)[::-1]:
            shifted = tuple(range(lanes - distance, 2 * lanes - distance))
            state = combiner.merge(tuple(code.shuffle(pair, shifted) for pair in zip(identity, state)), state)
        results.append(combiner.merge(carry, state))
        carry = combiner.merge(carry, tuple(code.lanes_of(part, lanes - 1, 1) for part in state))
    return results, carry
