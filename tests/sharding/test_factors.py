"""Each factor rule, by cutting an op's operands, running the pieces and putting the results together again."""

import functools
from dataclasses import replace

import pytest
import torch
from sharded_programs import PROGRAMS, example, global_graphs

from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.combiners import MAX, MIN, PRODUCT, SUM, Combiner
from meshfuse.graph.factors import Cut, operations
from meshfuse.graph.interpret import interpret
from meshfuse.graph.ir import Input, Output
from meshfuse.graph.layout import dense_strides
from meshfuse.graph.ops.attention import Attention
from meshfuse.graph.ops.call import FACTOR_RULES, RunByPyTorch
from meshfuse.graph.pieces import Span, rebuild_for_piece, take_piece
from meshfuse.sharding.linearity import split_on_terms
from meshfuse.sharding.placement import chunks
from meshfuse.sharding.terms import neutral_like


@functools.cache
def traced(name):
    """Each graph of a program, with the value of each of its tensors."""
    function, arguments = example(name)
    forward, backward, convention = global_graphs(function, arguments)
    with torch.no_grad():
        outputs = interpret(forward, arguments)
        torch.testing.assert_close(outputs[: convention.results], function(*arguments))
        runs = [(forward, arguments)]
        if backward:
            tangents = [torch.randn_like(outputs[number]) for number in convention.differentiable]
            runs.append((backward, outputs[convention.results :] + tangents))
        return [(graph, _values(graph, inputs)) for graph, inputs in runs]


def _values(graph, arguments):
    tensors = [node for node in graph.nodes if node.type]
    return dict(zip(tensors, interpret(replace(graph, outputs=tuple(map(Output, tensors))), arguments)))


def cuts_of(shape):
    for dim, extent in enumerate(shape):
        yield Cut(dim, 1, extent)
        if extent % 2 == 0:
            yield from (Cut(dim, 1, 2), Cut(dim, 2, extent // 2))


def splits_of(operation):
    """Each with the extent that it cuts."""
    found = {}
    for tensors, split_from in (
        (operation.operands, operation.split_from_operand),
        (operation.results, operation.split_from_result),
    ):
        for number, tensor in enumerate(tensors):
            found.update({split_from(number, cut): cut.extent for cut in cuts_of(tensor.shape if tensor.type else ())})
    return {split: extent for split, extent in found.items() if split}


def run_piece(operation, split, span, has_the_addend, values):
    builder, operands = Builder(), []
    for number, (node, share) in enumerate(zip(operation.operands, split.operands)):
        x = Tensor(builder, builder.add(Input(values[node].stride(), number), [], node.type))
        if isinstance(share, Cut):
            x = take_piece(x, {share: span})
        operands.append(neutral_like(x, share) if isinstance(share, Combiner) and not has_the_addend else x)
    results = rebuild_for_piece(builder, operation, [x.node for x in operands], [(split, span)])
    return interpret(builder.finish(list(map(Output, results))), [values[node] for node in operation.operands])


def recombined(pieces, share, shape):
    if isinstance(share, Combiner):
        return functools.reduce(share.primitive.reference, pieces)
    if share is None:
        return pieces[0]
    apart = [piece.unflatten(share.dim, (share.outer, piece.shape[share.dim] // share.outer)) for piece in pieces]
    return torch.cat(apart, share.dim + 1).reshape(shape)


@pytest.mark.parametrize("name", PROGRAMS)
@torch.no_grad()
def test_pieces_add_up_to_the_whole(name):
    checked = 0
    with torch.enable_grad():
        runs = traced(name)
    for graph, values in runs:
        for operation in operations(graph):
            for split, extent in splits_of(operation).items():
                spans = chunks(Span(0, extent), 3)  # uneven for most extents, and with an empty piece for some
                pieces = [run_piece(operation, split, span, span is spans[-1], values) for span in spans]
                for result, share, parts in zip(operation.results, split.results, zip(*pieces)):
                    if result.type:
                        actual = recombined(parts, share, result.shape)
                        torch.testing.assert_close(actual, values[result], msg=f"{operation.node} with {split}")
                checked += 1
    assert checked


def test_every_library_rule_that_the_cpu_can_reach_is_checked():
    calls = [each for name in PROGRAMS for graph, _ in traced(name) for each in operations(graph)]
    cut = [each for each in calls if isinstance(each.op, RunByPyTorch) and splits_of(each)]
    checked = {each.op.as_call(each.operands).target for each in cut}
    matmuls = {getattr(torch.ops.aten, name).default for name in ("dot", "mv", "mm", "addmm", "bmm", "baddbmm")}
    assert (set(FACTOR_RULES) | matmuls) - checked == set()
    assert {each.op.is_backward for each in cut if isinstance(each.op, Attention)} == {False, True}


@pytest.mark.parametrize("name", ["reductions", "product", "sum_of_products", "cat_and_pad", "norms"])
def test_an_op_on_terms_gives_terms_of_its_result(name):
    checked = 0
    for graph, values in traced(name):
        for operation in operations(graph):
            for combiner in (SUM, PRODUCT, MAX, MIN):
                split = operation.operands and split_on_terms(operation, combiner)
                if not split or not all(node.dtype == torch.float64 for node in operation.operands):
                    continue
                builder = Builder()
                inputs = [
                    builder.add(Input(dense_strides(node.shape), n), [], node.type)
                    for n, node in enumerate(operation.operands)
                ]
                alone = builder.finish([Output(builder.add(operation.op, inputs, operation.node.type))])
                terms = [
                    [torch.randn(values[node].shape).double() if share else values[node] for _ in range(2)]
                    for node, share in zip(operation.operands, split.operands)
                ]
                combine = combiner.primitive.reference
                wholes = [combine(*pair) if share else pair[0] for pair, share in zip(terms, split.operands)]
                actual = combine(*(interpret(alone, arguments)[0] for arguments in zip(*terms)))
                torch.testing.assert_close(actual, interpret(alone, wholes)[0])
                checked += 1
    assert checked
