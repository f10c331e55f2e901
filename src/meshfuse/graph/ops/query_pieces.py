"""Attention for some of the queries, against all the keys. That is context parallelism.

The library's causal kernels put the first query at the first key. So each run of consecutive queries takes two calls:
a causal one on the keys at its own positions, and a plain one on all that come before. The two results are weighted
by their log-sum-exps. Backward makes the same calls, given the merged result.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from meshfuse.graph import primitives as P
from meshfuse.graph.builder import Tensor, with_extent
from meshfuse.graph.combiners import SUM
from meshfuse.graph.factors import Dims, Factor, Operation
from meshfuse.graph.ir import Compound, Node, Result, Shape, TensorType
from meshfuse.graph.layout import dense_strides, memory_order
from meshfuse.graph.ops.call import Call, Operand
from meshfuse.graph.pieces import Piece, Pieces
from meshfuse.graph.symbolic import hint

TOKENS = 2  # the dim
_ALONG_QUERIES = ("query", "grad_out", "grad_out_", "out", "logsumexp")
_ALONG_KEYS = ("key", "value")
_MASKS = ("attn_mask", "attn_bias")
_PADDED_STATISTICS = 32  # the memory-efficient kernel keeps a multiple of this many log-sum-exps

AsOp = Callable[[Call], Compound]


def query_factor(call: Call, operation: Operation, is_backward: bool) -> Iterator[Factor]:
    names = _names_of_operands(call)
    query, key = (operation.operands[call.arguments[name].position] for name in ("query", "key"))
    tokens, is_masked = query.shape[-2], any(name in _MASKS for name in names.values())
    if len(query.shape) != 4 or call.arguments["dropout_p"] or not isinstance(tokens, int):
        return
    if call.arguments["is_causal"] and (is_masked or key.shape[TOKENS] != tokens):
        return
    if query.dtype == torch.float16 and (is_backward or _keeps_statistics(call)):
        return  # the keys' gradients are sums over the pieces, whose terms may not be rounded to float16

    statistics = [
        x for x in operation.operands + operation.results if x.type and x.shape[: TOKENS + 1] == query.shape[:-1]
    ]
    if query.dtype == torch.float64 and any(x.dtype != query.dtype for x in statistics):
        return  # torch 2.11 traces them as float32, and we would read them so

    def in_operand(position: int, node: Node) -> Dims:
        if names.get(position) in _MASKS:
            return (len(node.shape) - 2,) if node.shape[-2] != 1 else ()
        return (TOKENS,) if names.get(position) in _ALONG_QUERIES else ()

    cut_results = 1 if is_backward or not _keeps_statistics(call) else 2
    results = tuple((TOKENS,) if _number(result) < cut_results else () for result in operation.results)
    operands = tuple(in_operand(*pair) for pair in enumerate(operation.operands))
    tensors = zip(operation.operands + operation.results, operands + results)
    has_a_masks_gradient = is_backward and any(result.type and _number(result) > 2 for result in operation.results)
    if all(node.shape[dim] == tokens for node, dims in tensors for dim in dims) and not has_a_masks_gradient:
        yield Factor(operands, results, SUM if is_backward else None)


def cuts_queries(piece: Piece) -> bool:
    return any(cut.dim == TOKENS for cut in piece)


def _names_of_operands(call: Call) -> dict[int, str]:
    return {value.position: name for name, value in call.arguments.items() if isinstance(value, Operand)}


def _keeps_statistics(call: Call) -> bool:
    return bool(call.arguments.get("compute_log_sumexp", True))


def _number(result: Node) -> int:
    assert isinstance(result.op, Result)
    return result.op.path[0]


@dataclass(frozen=True)
class _Block:
    """Some of this piece's queries, by their place in the piece, and the keys that one call gives them."""

    queries: range
    keys: range
    is_causal: bool


def _blocks(pieces: Pieces, call: Call) -> list[list[_Block]]:
    """For each run of queries."""
    tokens = hint(pieces.operation.results[0].shape[TOKENS])
    query, key = (pieces.operands[call.arguments[name].position] for name in ("query", "key"))
    if not call.arguments["is_causal"]:
        return [[_Block(range(hint(query.shape[TOKENS])), range(hint(key.shape[TOKENS])), False)]]
    blocks, done = [], 0
    for run in _runs(pieces.results[0], tokens):
        own, done = range(done, done + len(run)), done + len(run)
        blocks.append([_Block(own, run, True), *([_Block(own, range(run.start), False)] if run.start else [])])
    return blocks


def _runs(piece: Piece, tokens: int) -> list[range]:
    """The positions that a piece has."""
    cuts = [
        (tokens // hint(cut.outer * cut.extent), hint(cut.extent), span)
        for cut, span in piece.items()
        if cut.dim == TOKENS
    ]
    step, runs = math.gcd(*(inner for inner, _, _ in cuts)), list[range]()
    for at in range(0, tokens, step):
        if all(0 <= at // inner % extent - hint(span.start) < hint(span.length) for inner, extent, span in cuts):
            runs.append(range(runs.pop().start if runs and runs[-1].stop == at else at, at + step))
    return runs


def _call_on(pieces: Pieces, call: Call, block: _Block, as_op: AsOp, needs_statistics: bool = False) -> list[Node]:
    """The results of one call, in the order of the whole call's."""
    builder, names, operands = pieces.builder, _names_of_operands(call), []
    is_padded = "efficient" in str(call.target)
    statistics = len(block.queries) + (-len(block.queries) % _PADDED_STATISTICS if is_padded else 0)
    for position, node in enumerate(pieces.operands):
        name = names.get(position)
        if name in _ALONG_QUERIES or (name in _ALONG_KEYS and call.arguments["is_causal"]):
            tokens = block.keys if name in _ALONG_KEYS else block.queries
            part = Tensor(builder, node).slice(TOKENS, tokens.start, len(tokens))
            node = (
                part.padded(TOKENS, 0, statistics - len(tokens), math.inf).stored() if name == "logsumexp" else part
            ).node
        operands.append(node)
    keeps_statistics = needs_statistics or _keeps_statistics(call)
    longest = {"max_q": len(block.queries), "max_k": operands[call.arguments["key"].position].shape[TOKENS]}
    op = as_op(call.with_arguments(is_causal=block.is_causal, compute_log_sumexp=keeps_statistics, **longest))
    made = builder.add(op, operands, None)

    extents = [len(block.queries), statistics if keeps_statistics else None]
    if "out" in call.arguments:
        extents = [len(block.queries), *[longest["max_k"]] * 2]
    results = []
    for result, type in zip(pieces.operation.results, pieces.types):
        assert isinstance(result.op, Result)
        if type and (extent := dict(enumerate(extents)).get(_number(result))):
            type = replace(type, shape=with_extent(type.shape, TOKENS, extent))
        results.append(builder.add(replace(result.op, strides=_strides_like(result, type)), [made], type))
    return results


def _strides_like(result: Node, type: TensorType | None) -> Shape:
    assert isinstance(result.op, Result)
    return dense_strides(type.shape, memory_order(result.op.strides)) if type else ()


def attend_for_queries(pieces: Pieces, call: Call, as_op: AsOp) -> list[Node]:
    """Beyond the result and its log-sum-exps, a call returns nothing that depends on the queries."""
    builder, runs = pieces.builder, _blocks(pieces, call)
    calls = [[_call_on(pieces, call, block, as_op, needs_statistics=len(run) > 1) for block in run] for run in runs]
    merged = []
    for run, results in zip(runs, calls):
        outputs, statistics = ([Tensor(builder, each[number]) for each in results] for number in (0, 1))
        if len(run) > 1 or _keeps_statistics(call):
            statistics = [each.slice(TOKENS, 0, len(run[0].queries)) for each in statistics]
        merged.append(_merged(outputs, statistics) if len(run) > 1 else (outputs[0], statistics[0]))
    first = calls[0][0]
    joined = [
        _in_memory(builder.cat([each[number] for each in merged], TOKENS), pieces.operation.results[number])
        for number in range(1 + _keeps_statistics(call))
    ]
    return [*joined, *first[len(joined) :]]


def _merged(outputs: list[Tensor], statistics: list[Tensor]) -> tuple[Tensor, Tensor]:
    largest = statistics[0].map(P.maximum, statistics[1])
    weights = [(each - largest).map(P.exp) for each in statistics]
    total = weights[0] + weights[1]
    shares = [(weight / total).reshape((*weight.shape[:3], 1)) for weight in weights]
    result = _sum(x.widened() * share.to(x.widened().dtype) for x, share in zip(outputs, shares))
    return result.to(outputs[0].dtype), largest + total.map(P.log)


def gradients_for_queries(pieces: Pieces, call: Call, as_op: AsOp) -> list[Node]:
    """The queries' own, and this piece's terms of the keys' and the values'."""
    builder, results, runs = pieces.builder, pieces.operation.results, _blocks(pieces, call)
    calls = {block: _call_on(pieces, call, block, as_op) for run in runs for block in run}
    gradients = list(next(iter(calls.values())))
    if len(calls) == 1 and not call.arguments["is_causal"]:
        return gradients
    for place, result in enumerate(results):
        if result.type is None:
            continue
        parts = {block: Tensor(builder, made[place]).widened() for block, made in calls.items()}
        if _number(result) == 0:
            total = builder.cat([_sum(parts[block] for block in run) for run in runs], TOKENS)
        else:
            tokens = result.shape[TOKENS]
            total = _sum(
                part.padded(TOKENS, block.keys.start, tokens - block.keys.stop, 0) for block, part in parts.items()
            )
        gradients[place] = _in_memory(total.to(result.dtype), result)
    return gradients


def _sum(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)


def _in_memory(value: Tensor, result: Node) -> Node:
    is_there = isinstance(value.node.op, Result)
    return (value if is_there else value.stored(_strides_like(result, value.type))).node
