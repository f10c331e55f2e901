"""Sees a kernel as attention for a few queries: an average of values over tokens, weighted by a softmax of scores.

The score is any function of one inner dot product, so masks, biases and soft caps need no cases. Keys and values are
any scalars, so they may be expanded, concatenated, paged or quantised.
"""

import functools
import math
from dataclasses import dataclass

from meshfuse.graph import primitives as P
from meshfuse.graph.combiners import DOT, SoftAverageOfValues
from meshfuse.graph.symbolic import Axis, is_fixed_below
from meshfuse.kernel.ir import Kernel, extent_of
from meshfuse.kernel.products import in_order_of, largest_load
from meshfuse.kernel.scalars import TRUE, Apply, Constant, Reduction, Scalar
from meshfuse.support.concurrency import cached_property

#: The accumulators of a longer head do not fit a GPU's registers.
LONGEST_HEAD = 256


@dataclass(frozen=True)
class Attending:
    kernel: Kernel
    average: Reduction
    dot: Reduction  # of a query and a key
    batch: tuple[Axis, ...]  # the keys or values vary along these, and so do the scores
    rows: tuple[Axis, ...]  # the queries that share their keys and values
    features: tuple[Axis, ...]  # of a value
    depth: tuple[Axis, ...]  # the features of a key
    tokens: tuple[Axis, ...]

    @property
    def combiner(self) -> SoftAverageOfValues:
        assert isinstance(self.average.combiner, SoftAverageOfValues)
        return self.average.combiner

    @property
    def query(self) -> Scalar:
        return self.dot.operands[0]

    @property
    def key(self) -> Scalar:
        return self.dot.operands[1]

    @property
    def score(self) -> Scalar:
        return self.average.operands[0]

    @property
    def value(self) -> Scalar:
        return self.average.operands[1]

    @cached_property
    def visible(self) -> Scalar:
        """A condition that needs no key. Where it is false, the score is -inf."""
        match self.score:
            case Apply(P.where, (condition, _, Constant(hidden))) if hidden == -math.inf and not condition.stage:
                return condition
        return TRUE


@functools.lru_cache(maxsize=256)
def as_attention(kernel: Kernel) -> Attending | None:
    if len(kernel.reductions) != 2 or len(kernel.row_stores) < len(kernel.stores):
        return None
    dot, average = kernel.reductions
    if dot.combiner is not DOT or not isinstance(average.combiner, SoftAverageOfValues) or len(dot.operands) > 2:
        return None
    (query, key), (score, value) = dot.operands, average.operands
    stored_keys, stored_values = largest_load([key]), largest_load([value])
    if stored_keys is None or stored_values is None or value.stage or not dot.over.isdisjoint(kernel.axes):
        return None
    if query.axes & average.over:
        return None
    features = in_order_of(stored_values, (axis for axis in kernel.parallel if axis in value.axes - score.axes))
    rows = tuple(axis for axis in kernel.parallel if axis not in value.axes | key.axes)
    batch = tuple(axis for axis in kernel.parallel if axis not in features + rows)
    depth, tokens = in_order_of(stored_keys, kernel.inner_axes), in_order_of(stored_values, kernel.reduced)
    if not features or not all(is_fixed_below(extent_of(axes), LONGEST_HEAD + 1) for axes in (features, depth)):
        return None
    return Attending(kernel, average, dot, batch, rows, features, depth, tokens)
