"""Deals a sharded sequence out in stripes, so that causal attention gives every rank about as much work.

With one half of the tokens each, the second rank would have three quarters of it. DTensor cannot describe stripes, so
a sequence takes that form as it enters the program, often as its tokens' numbers alone, and leaves it at the end.
"""

from meshfuse.graph.factors import Cut
from meshfuse.graph.ir import Input, Node
from meshfuse.graph.ops.attention import Attention
from meshfuse.graph.ops.query_pieces import TOKENS
from meshfuse.graph.symbolic import ceil_div, is_multiple
from meshfuse.sharding.joint import Annotation
from meshfuse.sharding.placement import Sharding
from meshfuse.sharding.plan import Plan, Step

_FEWEST_STRIPES = 4  # for each rank. The last rank then has at most an eighth more work than the mean.
_SHORTEST_STRIPE = 8  # tokens


def find_stripes(plan: Plan) -> dict[Node, Sharding]:
    """The arguments and annotations that bring a cut of the tokens to causal attention, each in its striped form."""
    steps = {result: step for step in plan.forward.steps for result in step.operation.results}
    striped: dict[Node, Sharding] = {}
    seen: set[tuple[Node, int]] = set()
    for step in plan.forward.steps:
        for axis, ranks in enumerate(step.mesh.shape):
            stripes = ceil_div(_FEWEST_STRIPES, ranks) * ranks  # a multiple, so that one all-to-all makes them
            if not _cuts_causal_queries(step, axis, stripes * ranks * _SHORTEST_STRIPE):
                continue
            for source in _sources_of_the_cut(step, axis, steps, seen):
                sharding = striped.get(source, plan.made_in[source])
                cut = sharding.shares[axis]
                if isinstance(cut, Cut) and is_multiple(source.shape[cut.dim], cut.outer * stripes * ranks):
                    striped[source] = sharding.but(axis, Cut(cut.dim, cut.outer * stripes, ranks))
    return striped


def _cuts_causal_queries(step: Step, axis: int, fewest_tokens: int) -> bool:
    op, ranks = step.operation.op, step.mesh.shape[axis]
    if not isinstance(op, Attention) or not op.is_causal or step.result(0).shares[axis] != Cut(TOKENS, 1, ranks):
        return False
    tokens = step.operation.results[0].shape[TOKENS]
    return isinstance(tokens, int) and tokens >= fewest_tokens and tokens % (fewest_tokens // _SHORTEST_STRIPE) == 0


def _sources_of_the_cut(last: Step, axis: int, steps: dict[Node, Step], seen: set[tuple[Node, int]]) -> list[Node]:
    sources, pending = [], [last]
    while pending:
        step = pending.pop()
        for number, operand in enumerate(step.operation.operands):
            maker, cut = steps[operand], step.operand(number).shares[axis]
            if not isinstance(cut, Cut) or maker.mesh != step.mesh or (operand, axis) in seen:
                continue
            seen.add((operand, axis))
            if not isinstance(operand.op, Input | Annotation):
                pending.append(maker)
            elif maker.result(0).shares[axis] == cut:
                sources.append(operand)
    return sources


def unstriped(sharding: Sharding, stripes: dict[Node, Sharding], result: Node) -> Sharding:
    """With each striped cut as the plain one of its dim, which is how a result leaves the program."""
    on_its_mesh = [each for each in stripes.values() if each.mesh == sharding.mesh]
    cut_dims = [share.dim for share in sharding.shares if isinstance(share, Cut)]
    for axis, (cut, ranks) in enumerate(zip(sharding.shares, sharding.mesh.shape)):
        if not isinstance(cut, Cut) or not any(isinstance(each.shares[axis], Cut) for each in on_its_mesh):
            continue
        if cut.extent == ranks and cut_dims.count(cut.dim) == 1 and isinstance(result.shape[cut.dim], int):
            sharding = sharding.but(axis, Cut(cut.dim, 1, ranks))
    return sharding
