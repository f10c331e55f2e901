"""Chooses, for each product and each attention, between generated code and the library.

We generate those whose time goes to reading one large operand: products with few rows, and attention for few queries.
"""

import torch

from meshfuse.graph.builder import Builder, Tensor, rewrite
from meshfuse.graph.factors import Operation, operation_of, operations
from meshfuse.graph.ir import Graph, Node, Result, Store
from meshfuse.graph.ops.attention import Attention
from meshfuse.graph.ops.matmul import Matmul
from meshfuse.graph.symbolic import Size, exact_quotient, hint, is_fixed_below, is_nonnegative
from meshfuse.kernel.attention import LONGEST_HEAD
from meshfuse.passes.expansions import expand_attention, expand_matmul, soft_average
from meshfuse.passes.limits import Limits
from meshfuse.passes.masks import with_hidden_tokens_marked
from meshfuse.passes.softmax_products import Softmax, product_behind, softmax_behind
from meshfuse.targets.target import Target, Targets

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_FEWEST_WEIGHTS = 1024  # in one matrix; a smaller one would leave most of a tile empty
_MOST_FIXED_ROWS = 16  # beside a symbolic extent, a longer fixed one is taken to count a weight's columns
_SHALLOWEST = 16  # the summed extent of one instruction of the tensor cores
_WEIGHTS_PER_ROW = 8  # along each side of a matrix in a batch, for its weights to be most of the traffic


def choose_implementations(graph: Graph, targets: Targets, limits: Limits) -> Graph:
    """What is to be generated becomes primitives. What stays a `Matmul` or an `Attention` goes to the library."""
    choices = _Choices(graph, targets, limits)
    return _Expander(choices).run() if choices.generated else graph


class _Choices:
    def __init__(self, graph: Graph, targets: Targets, limits: Limits) -> None:
        self.graph, self.limits, self.users = graph, limits, graph.users()
        self.kept = {*graph.results, *(update.value for update in graph.updates)}
        self.generated: dict[Node, list[Node]] = {}  # each with the operands that it reads as they are computed
        self.softmaxes: dict[Node, Softmax] = {}  # by the matmul that averages with them
        self.scorers: set[Node] = set()  # the matmuls that make the scores of those
        self.left_is_weight: set[Node] = set()
        for each in reversed(operations(graph)):
            is_product = isinstance(each.op, Matmul | Attention) and self._can_generate(each)
            if is_product and (target := targets(each.operands[0].device)):
                choose = self._choose_matmul if isinstance(each.op, Matmul) else self._choose_attention
                choose(each, target)

    def _can_generate(self, operation: Operation) -> bool:
        tensors = [node for node in operation.operands if node.type]
        if len(tensors) < len(operation.operands) or len({node.device for node in tensors}) > 1:
            return False
        is_filled = all(is_nonnegative(extent - 1) for node in tensors for extent in node.shape)
        return is_filled and tensors[0].dtype in _DTYPES and all(node.dtype in _DTYPES for node in tensors)

    def _choose_matmul(self, operation: Operation, target: Target) -> None:
        node, (left, right) = operation.node, operation.operands[-2:]
        if len({operand.dtype for operand in operation.operands}) > 1 or left.shape[-1] != right.shape[-2:][0]:
            return  # the library raises eager's error, or knows of a guard that makes the extents equal
        if node in self.scorers or self._choose_averaging(operation, target):
            self.generated[node] = [right] if node in self.scorers else [left, right]
            return
        rows, depth = (1, *left.shape)[-2:]
        columns = right.shape[-1] if len(right.shape) > 1 else 1
        if depth == 1 or rows == columns == 1:
            self.generated[node] = [left, right]
            return
        if _is_taller(rows, columns):
            self.left_is_weight.add(node)
            rows, columns, right = columns, rows, left
        if hint(depth) < _SHALLOWEST or hint(depth * columns) < _FEWEST_WEIGHTS:
            return
        most_rows = target.most_product_rows(right.dtype, is_computed=self._is_computed(right))
        if len(left.shape) == 3 and left.shape[0] != 1:
            most_rows = min(most_rows, max(min(hint(depth), hint(columns)) // _WEIGHTS_PER_ROW, 1))
        if self.limits.allow(rows, most_rows):
            self.generated[node] = [right]

    def _is_computed(self, weight: Node) -> bool:
        """Whether the library would need it written out first."""
        base = weight.base
        is_temporary = isinstance(base.op, Store) and not base.op.distinct and base not in self.kept
        return is_temporary and self._readers(base) == 1

    def _readers(self, node: Node) -> int:
        return sum(self._readers(user) + (user in self.kept) if user.is_view else 1 for user in self.users[node])

    def _choose_averaging(self, operation: Operation, target: Target) -> bool:
        """Takes a matmul as the second half of attention, if it is that."""
        *addends, weights, values = operation.operands
        if addends or operation.op != Matmul() or len(values.shape) == 1:
            return False
        softmax = softmax_behind(weights, self.users, self.kept)
        scores = product_behind(softmax.scores) if softmax else None
        if softmax is None or scores is None or not self._can_generate(operation_of(scores.inputs[0], [scores])):
            return False
        query, key = scores.inputs[0].inputs[-2:]
        if len(key.shape) == 1 or key.shape[-1] != weights.shape[-1] or query.shape[-1] != key.shape[-2]:
            return False
        queries = (1, *softmax.scores.shape)[-2]
        if not self._suits_attention(queries, query.shape[-1], values, target):
            return False
        self.softmaxes[operation.node] = softmax
        self.scorers.add(scores.inputs[0])
        return True

    def _choose_attention(self, operation: Operation, target: Target) -> None:
        op, statistics = operation.op, operation.results[1:]
        assert isinstance(op, Attention)
        if op.is_backward or op.has_dropout or any(self.users[x] or x in self.kept for x in statistics):
            return
        query, key, value, *mask = operation.operands
        if len(query.shape) != 4 or not isinstance(op.call.arguments["scale"], float | None):
            return
        has_whole_groups = all(exact_quotient(query.shape[1], x.shape[1]) for x in (key, value))
        shared = zip(query.shape[::3] + key.shape[::2], key.shape[::3] + value.shape[::2])
        fit_together = all(self.limits.are_equal(*extents) for extents in shared)
        if has_whole_groups and fit_together and self._suits_attention(query.shape[2], query.shape[3], value, target):
            self.generated[operation.node] = [key, value, *mask]

    def _suits_attention(self, queries: Size, depth: Size, values: Node, target: Target) -> bool:
        tokens, features = values.shape[-2:]
        has_short_heads = all(is_fixed_below(size, LONGEST_HEAD + 1) and size != 1 for size in (depth, features))
        return has_short_heads and tokens != 1 and self.limits.allow(queries, target.most_queries)

    def is_only_for_kernels(self, node: Node) -> bool:
        """Whether nothing that reads it, or a view of it, needs it in memory."""
        return node not in self.kept and all(
            self.is_only_for_kernels(user) if user.is_view else user in self.generated or user.type is not None
            for user in self.users[node]
        )


def _is_taller(rows: Size, columns: Size) -> bool:
    """Whether the left operand is the weight. An extent that changes between calls is likely to count tokens."""
    fixed = [extent for extent in (rows, columns) if isinstance(extent, int)]
    if len(fixed) == 1 and fixed[0] > _MOST_FIXED_ROWS:
        return isinstance(rows, int)
    return hint(rows) > hint(columns)


class _Expander:
    def __init__(self, choices: _Choices) -> None:
        self.choices = choices
        self.renamed: dict[Node, Node] = {}
        stores = {operand.base for operands in choices.generated.values() for operand in operands}
        self.dropped_stores = {
            node
            for node in stores
            if isinstance(node.op, Store) and node.inputs and not node.op.distinct and choices.is_only_for_kernels(node)
        }

    def run(self) -> Graph:
        return rewrite(self.choices.graph, self._rebuilt)

    def _rebuilt(self, builder: Builder, node: Node, inputs: list[Node]) -> Node:
        if node in self.choices.generated:
            self.renamed[node] = self._expanded(node, [Tensor(builder, operand) for operand in inputs])
        elif node in self.dropped_stores or (isinstance(node.op, Result) and node.inputs[0] in self.choices.generated):
            self.renamed[node] = inputs[0]
        else:
            self.renamed[node] = builder.add(node.op, inputs, node.type)
        return self.renamed[node]

    def _as_epilogue(self, old: Node, query: Tensor) -> Tensor:
        """A query that is a slice of our own product is stored apart, so that the other slices need not be stored."""
        is_ours = isinstance(old.base.op, Result) and old.base.inputs[0] in self.choices.generated
        return query.stored() if is_ours and old.numel != old.base.numel else query

    def _expanded(self, node: Node, operands: list[Tensor]) -> Node:
        """Its first result. Nothing uses any other."""
        choices, result = self.choices, self.choices.users[node][0]
        assert isinstance(result.op, Result)
        if isinstance(node.op, Attention):
            query = self._as_epilogue(node.inputs[0], operands[0])
            value = expand_attention(node.op, [query, *operands[1:]], result.tensor_type)
        elif softmax := choices.softmaxes.get(node):
            scores = with_hidden_tokens_marked(Tensor(operands[0].builder, self.renamed[softmax.scores]))
            average = soft_average(softmax.combiner, scores.reshape(operands[0].shape), operands[1])
            value = average.to(result.dtype)
        else:
            assert isinstance(node.op, Matmul)
            if node in choices.scorers:
                operands[-2] = self._as_epilogue(node.inputs[-2], operands[-2])
            value = expand_matmul(node.op, operands, result.tensor_type, node in choices.left_is_weight)
        if node in choices.scorers and choices.is_only_for_kernels(result):
            return value.node
        return value.stored(result.op.strides, distinct=True).node
