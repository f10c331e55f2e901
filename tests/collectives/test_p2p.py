"""What is particular to GPUs. The tests that P2P shares with SHM are in the other files."""

import ctypes
import itertools

import pytest
import torch
import torch.distributed as dist
from collectives.helpers import assert_same, inputs, mine, on_our_ranks, reduced

from meshfuse.collectives.direct import transport_for
from meshfuse.collectives.p2p import kernels
from meshfuse.collectives.p2p.window import PeerWindow
from meshfuse.collectives.reductions import FLOATS, INTEGERS
from meshfuse.targets.cuda.nvrtc import compile_cubin

on_gpus = on_our_ranks(devices=["cuda"], seconds=30)

ELF = b"\x7fELF"


def with_layout_checks(source, *structures):
    checks = [f"static_assert(sizeof({each.__name__}) == {ctypes.sizeof(each)});" for each in structures]
    return "\n".join([source, *checks])


@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile_and_their_structures_match_pythons(architecture):
    fates = "".join(f"static_assert({fate.name} == {fate.value});" for fate in kernels.Fate)
    sources = [with_layout_checks(kernels.step_source() + fates, kernels.Step, kernels.Report)]
    sources += [with_layout_checks(kernels.combine_source(dtype), kernels.Operands) for dtype in (*FLOATS, *INTEGERS)]
    for source in sources:
        assert compile_cubin(source, architecture).startswith(ELF)


@on_gpus
def test_a_cuda_graph_replays_collectives(world, transport):
    input = torch.zeros(1000, device=world.device)
    output = torch.empty_like(input)

    def step():
        transport.all_reduce(output, input)
        return output + torch.stack(transport.show(input)).sum(0) + torch.stack(transport.show(-input)).sum(0)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    for seed in range(3):
        tensors = [tensor.round() for tensor in inputs(world, 1000, seed=seed)]
        input.copy_(tensors[world.rank])
        graph.replay()
        assert_same(result, reduced(tensors))
        dist.all_reduce(input)
        assert_same(input, reduced(tensors))


def hold_up(cycles=2_000_000):
    """Keep the current stream busy, so that what follows is queued before it starts."""
    torch.cuda._sleep(cycles)


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


@on_gpus
def test_replays_and_other_collectives_take_turns(world, transport):
    tensors = [torch.empty(1 << 20, device=world.device) for _ in range(4)]
    dist.all_reduce(tensors[0].zero_())

    def reduce_and_show():
        dist.all_reduce(tensors[0], async_op=True).wait()
        terms = transport.show(tensors[1])
        hold_up()
        torch.add(*terms, out=tensors[1])

    first = captured(reduce_and_show)
    second = captured(lambda: dist.all_reduce(tensors[2]))
    steps = [first.replay, second.replay, lambda: dist.all_reduce(tensors[3], async_op=True)]
    streams = [torch.cuda.Stream() for _ in steps]
    for order in itertools.permutations(steps):
        for number, tensor in enumerate(tensors):
            tensor.fill_(10**number)
        hold_up()
        for stream, step in zip(streams, order):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                hold_up(1 + 4_000_000 * (stream == streams[world.rank]))
                step()
        torch.cuda.synchronize()
        assert [tensor.unique().tolist() for tensor in tensors] == [[2], [20], [200], [2000]]
    dist.barrier()


@on_gpus
def test_a_first_capture_comes_after_a_collective_that_is_still_queued(world, transport):
    early, late = torch.ones(1000, device=world.device), torch.full([1000], 10.0, device=world.device)
    dist.all_reduce(torch.zeros_like(early))
    hold_up(1 + 400_000_000 * world.rank)
    dist.all_reduce(early)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()  # unlike `torch.cuda.graph`, this does not wait for the device
        dist.all_reduce(late)
        graph.capture_end()
        graph.replay()
    torch.cuda.synchronize()
    assert (early.unique().tolist(), late.unique().tolist()) == ([2], [20])


@on_gpus
def test_abort_does_not_wait_for_the_stream(world, transport):
    tensor = torch.ones(2, device=world.device)
    dist.all_reduce(tensor)
    dist.barrier()
    if world.rank == 0:
        hold_up(3_000_000_000)
        dist.all_reduce(tensor)
        dist.group.WORLD.abort()
        assert not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
        assert tensor.isnan().all()
        world.store.set("aborted", "")
    world.store.wait(["aborted"])


@on_gpus
def test_collectives_on_different_streams_take_turns(world, transport):
    cases = [inputs(world, 100_000, seed=seed) for seed in range(4)]
    tensors = [mine(world, case) for case in cases]
    torch.cuda.synchronize()
    for tensor in tensors:
        with torch.cuda.stream(torch.cuda.Stream()):
            dist.all_reduce(tensor)
    torch.cuda.synchronize()
    for tensor, case in zip(tensors, cases):
        assert_same(tensor, reduced(case))


@on_gpus
def test_a_failed_self_test_on_one_rank_moves_all_to_nccl(world, monkeypatch):
    if world.rank == 1:
        monkeypatch.setattr(PeerWindow, "collect", lambda self, pieces: None)  # as if the writes were lost
    assert transport_for(dist.group.WORLD, world.device) is None

    tensor = torch.full([3], world.rank + 1.0, device=world.device)
    dist.all_reduce(tensor)
    assert tensor.tolist() == [3.0] * 3
