"""`stream` on one device: which ops share a loop, and that no number changes."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import check, compilations, on_devices, on_targets
from streams.helpers import allocated_shapes, loops, outline, statements
from torch.profiler import ProfilerActivity, profile

import meshfuse
from meshfuse import stream
from meshfuse.graph.factors import operations
from meshfuse.graph.interpret import interpret
from meshfuse.graph.ops.loop import loop_of
from meshfuse.host import ir
from meshfuse.runtime import namespace
from meshfuse.streams import form_stream_loops, heights


def randn(*shape, grad=False, dtype=torch.float64):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=dtype).requires_grad_(grad)


PLACES = {
    "input": lambda x, a, b: (stream(x, 0, 3) @ a).relu() @ b,
    "intermediate": lambda x, a, b: stream(x @ a, 0, 3).relu() @ b,
    "result": lambda x, a, b: stream((x @ a).relu() @ b, 0, 3),
    "everywhere": lambda x, a, b: stream(stream(stream(x, 0, 3) @ a, 0, 3).relu() @ b, -2, 3),
}


@on_devices
@pytest.mark.parametrize("place", PLACES)
def test_two_matmuls_cut_by_rows_share_a_loop_and_a_small_temporary(target, place, programs):
    check(target, PLACES[place], randn(12, 5), randn(5, 7), randn(7, 6))
    (loop,) = loops(programs[-1])
    assert outline(programs[-1]) == ["loop"]
    assert outline(loop) == ["mm", "kernel", "mm"]
    assert allocated_shapes(programs[-1]) == [(12, 6), (4, 7)]


@on_devices
def test_columns_and_then_rows_are_two_loops(target, programs):
    check(target, lambda x, a, b: stream(stream(x @ a, 1, 2) @ b, 0, 2), randn(8, 5), randn(5, 8), randn(8, 6))
    assert [outline(loop) for loop in loops(programs[-1])] == [["mm"], ["mm"]]
    assert allocated_shapes(programs[-1]) == [(8, 8), (8, 6)]


def test_the_nearest_annotation_wins(programs):
    check("cpu", lambda x, a, b: stream(stream(x, 0, 2) @ a @ b, 0, 4), randn(8, 5), randn(5, 7), randn(7, 6))
    assert [(loop.chunks.most, outline(loop)) for loop in loops(programs[-1])] == [(2, ["mm"]), (4, ["mm"])]


def test_an_op_that_needs_all_chunks_ends_the_loop(programs):
    def function(x, a):
        y = stream(x, 0, 2) @ a
        return (y - y.cumsum(0)) @ a.T

    check("cpu", function, randn(8, 5), randn(5, 7))
    assert outline(programs[-1]) == ["loop", "kernel", "loop"]


def test_a_value_that_meets_its_own_transpose_is_held_whole(programs):
    def function(x, a):
        y = stream(x, 0, 2) @ a
        return y + y.T

    check("cpu", function, randn(6, 5), randn(5, 6))
    assert [outline(loop) for loop in loops(programs[-1])] == [["mm"], ["kernel"]]


@on_targets
@pytest.mark.parametrize("extent, chunks", [(12, 4), (13, 4), (7, 7), (3, 5), (7, 6), (2, 1), (1, 3), (0, 2)])
def test_any_extent_works_with_any_chunk_count(target, extent, chunks, programs):
    def function(x, bias):
        y = stream(x, 1, chunks) * torch.arange(extent, device=x.device)[:, None] + bias
        return y, y.amax(-1)

    check(target, function, randn(2, extent, 5, dtype=torch.float32), randn(5, dtype=torch.float32), exact=True)
    assert len(loops(programs[-1])) == (min(extent, chunks) > 1)


@on_devices
def test_the_extent_may_change_between_calls(target, programs):
    def function(x, w):
        y = F.linear(stream(x, 1, 4), w).tanh()
        return y, y.sum()

    compiled, w = meshfuse.jit(function), randn(6, 5).to(target)
    for length in (8, 9, 3, 2, 21):
        x = randn(2, length, 5).to(target)
        torch.testing.assert_close(compiled(x, w), function(x, w))
    assert [len(loops(program)) for program in programs] == [1, 1]


@on_devices
def test_a_reduction_over_the_chunks_keeps_only_their_partial_results(target, programs):
    def function(x, w):
        y = stream(x, 0, 3) @ w
        return y.sum(0), y.max(), (y > 0).all()

    check(target, function, randn(31, 5), randn(5, 7))
    assert len(loops(programs[-1])) == 1
    assert all(31 not in shape for shape in allocated_shapes(programs[-1]))


@on_targets
@pytest.mark.parametrize("chunks", [2, 3, 16])
def test_a_sum_is_carried_in_one_row_if_nothing_communicates(target, chunks, programs):
    x = torch.randint(-4, 5, (37, 50)).float()
    check(target, lambda x: (stream(x, 0, chunks) * 2).sum(0), x, exact=True)
    assert set(allocated_shapes(programs[-1])) == {(1, 1, 50), (50,)}


def in_tiles(x, a):
    y = stream(stream(x @ a, 0, 3), 1, 4).relu()
    return y * 2, y.sum(1), y.amax()


@on_devices
@pytest.mark.parametrize("rows, columns", [(12, 8), (13, 10)])
def test_a_stream_of_a_stream_is_a_loop_in_a_loop(target, rows, columns, programs):
    check(target, in_tiles, randn(rows, 5, grad=True), randn(5, columns, grad=True))
    outer, inner = loops(programs[0])
    assert (outer.chunks.most, inner.chunks.most) == (3, 4)
    assert "loop" in outline(outer) and "mm" not in outline(outer) and "mm" in outline(inner)


def test_the_reference_of_a_loop_gives_what_the_graph_did_without_it():
    arguments = [randn(13, 5), randn(5, 10)]
    with compilations() as made:
        meshfuse.jit(in_tiles)(*arguments)
    graph = form_stream_loops(made[0].forward.graph)
    (loop,) = [each for each in operations(graph) if loop_of(each.node)]
    assert loop.op.cost(loop).multiplications >= 13 * 5 * 10
    torch.testing.assert_close(tuple(interpret(graph, arguments)), in_tiles(*arguments))


def test_linear_and_cross_entropy_never_hold_all_the_logits():
    def loss(x, w, labels, chunks):
        return F.cross_entropy(F.linear(stream(x, 1, chunks), w).flatten(0, 1), labels.flatten())

    x, w = randn(2, 64, 8, dtype=torch.float32), randn(4000, 8, dtype=torch.float32)
    labels = torch.arange(-100, 3740, 30).view(2, 64).clamp(min=0).index_fill(1, torch.tensor([3]), -100)
    compiled, logits_bytes = meshfuse.jit(loss), 128 * 4000 * 4

    def peak_bytes(chunks):
        torch.testing.assert_close(compiled(x, w, labels, chunks), loss(x, w, labels, chunks))
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            compiled(x, w, labels, chunks)
        events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        return torch.tensor(changes).cumsum(0).max().item()

    with torch.no_grad():
        assert peak_bytes(chunks=1) >= logits_bytes
        assert peak_bytes(chunks=8) < logits_bytes / 7


@on_devices
def test_gradients_are_cut_the_same_way(target, programs):
    def mlp(x, up, bias, down):
        return x + F.linear(F.gelu(F.linear(F.layer_norm(stream(x, 1, 4), (8,)), up, bias)), down)

    shapes = [(2, 9, 8), (16, 8), (16,), (8, 16)]
    check(target, mlp, *(randn(*shape, grad=True) for shape in shapes))
    forward, backward = programs[-2:]
    assert outline(forward) == ["loop"]
    (loop,) = loops(backward)
    assert (outline(loop).count("mm"), outline(loop).count("addmm")) == (2, 2)  # the latter are the weights' gradients
    assert "mm" not in outline(backward)


@on_targets
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_product_over_the_chunks_is_summed_in_place_and_rounded_once(target, dtype, programs):
    torch.manual_seed(0)
    x, y, bias = (torch.randint(-60, 61, shape).to(dtype) for shape in [(50, 40), (50, 48), (48,)])
    check(target, lambda x, y, bias: torch.addmm(bias, stream(x, 0, 7).T, y), x, y, bias, exact=True, in_float64=True)
    assert outline(programs[-1]) == ["loop", "kernel"]  # nothing fills the sum with zeros
    (call,) = statements(programs[-1], ir.Call)
    assert call.kwargs["out"] == call.args[0]
    assert [shape for shape in allocated_shapes(programs[-1]) if shape[-2:] == (40, 48)] == [(1, 40, 48), (40, 48)]


@on_targets
@pytest.mark.parametrize("rows, chunks", [(6, 6), (64, 2)])
def test_a_generated_product_ignores_what_its_sum_held_before(target, rows, chunks, programs, monkeypatch):
    for allocator in ("empty_cpu", "empty_cuda"):
        empty = namespace.NAMES[allocator]
        monkeypatch.setitem(namespace.NAMES, allocator, lambda *layout, empty=empty: empty(*layout).fill_(torch.nan))
    torch.manual_seed(0)
    x, y = (torch.randint(-4, 5, (rows, columns)).float() for columns in (2, 64))
    check(target, lambda x, y: stream(x, 0, chunks).T @ y, x, y, exact=True)
    assert [set(outline(loop)) for loop in loops(programs[-1])] == [{"kernel"}]


@on_devices
def test_a_batch_of_products_is_summed_over_any_number_of_rows(target, programs):
    def function(x, y):
        return stream(x, 1, 4).mT @ y

    compiled = meshfuse.jit(function)
    for rows in (8, 9, 3, 2, 21):
        x, y = randn(2, rows, 5).to(target), randn(2, rows, 6).to(target)
        torch.testing.assert_close(compiled(x, y), function(x, y))
    assert [outline(loop) for loop in loops(programs[-1])] == [["baddbmm"]]


@on_devices
@pytest.mark.parametrize("needs_gradient", [True, False])
def test_a_large_interior_is_computed_again_by_chunk_and_not_saved(target, needs_gradient, programs, monkeypatch):
    def mlp(x, up, down):
        return F.linear(F.gelu(F.linear(stream(x, 1, 3), up)), down)

    monkeypatch.setattr(heights, "LARGE_BYTES", 18 * 32 * 8)
    check(target, mlp, randn(2, 9, 8, grad=needs_gradient), randn(32, 8, grad=True), randn(8, 32, grad=True))
    for program in programs[-2:]:
        assert len(loops(program)) == 1
        assert max(map(math.prod, allocated_shapes(program))) < 18 * 32
        assert "mm" not in outline(program)


@pytest.mark.parametrize("dim", [0, 1])
def test_attention_is_cut_by_batch_or_by_heads(dim, programs):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(stream(q, dim, 2), k, v, is_causal=True)

    for dtype in (torch.float64, torch.float32):
        check("cpu", attend, *(randn(3, 4, 6, 8, grad=True, dtype=dtype) / n for n in (1, 2, 3)))
    for program in programs[-2:]:
        assert any("attention" in word for loop in loops(program) for word in outline(loop))


def test_a_convolution_is_cut_by_batch(programs):
    check("cpu", lambda x, w: F.conv2d(stream(x, 0, 2), w).relu(), randn(5, 3, 6, 6, grad=True), randn(4, 3, 3, 3))
    assert "convolution" in outline(loops(programs[-2])[0])


@on_devices
def test_dropout_draws_the_same_mask_in_any_number_of_chunks(target):
    compiled = meshfuse.jit(lambda x, chunks: F.dropout(stream(x, 1, chunks), 0.5))
    results = []
    for chunks in (1, 3):
        torch.manual_seed(0)
        results.append(compiled(torch.ones(4, 10, 6, device=target), chunks))
    assert torch.equal(*results) and 0 < results[0].count_nonzero() < 240


@on_devices
def test_arguments_are_updated_in_place(target, programs):
    def step(state, cache, x):
        state.mul_(0.5).add_(stream(x, 0, 2) @ x.T @ x)
        cache[1] = state
        return state * 2

    check(target, step, randn(6, 5), randn(3, 6, 5), randn(6, 5) + 1)
    assert loops(programs[-1])


def test_a_product_that_is_made_in_place_shares_its_kernel_with_another_result(programs):
    def function(x, w):
        y = stream(x, 0, 2) @ w
        return y, y / 3

    check("cpu", function, randn(6, 5), randn(5, 4))
    assert [outline(loop) for loop in loops(programs[-1])] == [["mm", "kernel"]]


def test_results_keep_their_layout(programs):
    def function(x):
        y = stream(x, 0, 3).sin()
        return y, y.T[1:], y[:, :1].expand(-1, 4)

    check("cpu", function, randn(5, 7).T)
    assert outline(programs[-1]) == ["loop"]


def test_an_annotation_with_nothing_to_cut_makes_no_loop(programs):
    check("cpu", lambda x: stream(x, 0, 2).cumsum(0), randn(6, 5))
    assert outline(programs[-1]) == ["kernel"]


@on_targets
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("layout", ["gaps", "transposed"])
def test_a_loop_reads_an_argument_that_was_updated_in_its_own_layout(target, dim, layout):
    def function(x, rows, values):
        x.index_copy_(0, rows, values)
        return (stream(x.expand(2, 6, 8), dim, 2) * 2).contiguous()

    x = randn(6, 12)[:, :8] if layout == "gaps" else randn(8, 6).T
    check(target, function, x, torch.tensor([4, 1]), randn(2, 8), exact=True)
