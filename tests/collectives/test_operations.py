"""Every operation, through torch.distributed, against what each rank can work out for itself."""

import itertools

import pytest
import torch
import torch.distributed as dist
from collectives.helpers import assert_same, inputs, mine, on_both_devices, on_our_ranks, reduced

from meshfuse.collectives.call import OPS
from meshfuse.collectives.reductions import FLOAT8S, FLOATS, INTEGERS

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")


def counts(transport):
    """Empty, tiny, a vector and a tail, either side of the switch of algorithm, and larger than the window."""
    one_shot = transport.window.one_shot_limit // 4
    return [0, 1, 77, one_shot, one_shot + 1, transport.show_limit * 9 // 16 + 3]


def reduce_op(name):
    return getattr(dist.ReduceOp, name.upper())


@on_both_devices()
def test_all_reduce_gives_the_same_bits_at_every_size(world, transport):
    for count, dtype in itertools.product(counts(transport), [torch.float32, torch.bfloat16]):
        tensors = inputs(world, count, dtype=dtype)
        tensor = mine(world, tensors)
        dist.all_reduce(tensor)
        assert_same(tensor, reduced(tensors))


@on_both_devices(most=3)
def test_every_reduction_of_every_dtype(world, transport):
    cases = [
        *itertools.product([*FLOATS, *sorted(FLOAT8S, key=str)], ["sum", "avg", "product", "min", "max"]),
        *itertools.product(INTEGERS, OPS),
        *itertools.product([torch.bool], [op for op in OPS if op != "avg"]),
        (torch.complex64, "sum"),
    ]
    for dtype, op in cases:
        tensors = inputs(world, 100, dtype=dtype)
        tensor = mine(world, tensors)
        dist.all_reduce(tensor, reduce_op(op))
        assert torch.equal(tensor.cpu().view(torch.uint8), reduced(tensors, op).view(torch.uint8)), (dtype, op)


@on_both_devices(most=3)
def test_special_values_and_rounding(world, transport):
    every_pattern = torch.arange(1 << 16).to(torch.int16)
    for dtype, op in itertools.product([torch.float16, torch.bfloat16], ["sum", "avg", "product", "min", "max"]):
        tensors = [every_pattern.roll(rank * 389).view(dtype) for rank in range(world.size)]
        tensor = mine(world, tensors)
        dist.all_reduce(tensor, reduce_op(op))
        assert_same(tensor, reduced(tensors, op))

    negative_zero = torch.tensor(-0.0, device=world.device)
    dist.all_reduce(negative_zero)
    assert negative_zero.signbit()


@on_both_devices()
def test_rooted_operations(world, transport):
    for count, root in zip(counts(transport), itertools.cycle(reversed(range(world.size)))):
        tensors = inputs(world, count)
        is_root = world.rank == root

        tensor = mine(world, tensors)
        dist.broadcast(tensor, root)
        assert_same(tensor, tensors[root])

        tensor = mine(world, tensors)
        dist.reduce(tensor, root)
        assert_same(tensor, reduced(tensors) if is_root else tensors[world.rank])

        gathered = [torch.empty_like(tensor) for _ in tensors] if is_root else None
        dist.gather(mine(world, tensors), gathered, root)
        if is_root:
            assert_same(torch.stack(gathered), torch.stack(tensors))

        dist.scatter(tensor, [each.to(world.device) for each in tensors] if is_root else None, root)
        assert_same(tensor, tensors[world.rank])


@on_both_devices()
def test_gathers_and_scatters_of_one_tensor(world, transport):
    for count in [0, 1, 77, transport.show_limit // 4 + 3]:
        tensors = inputs(world, world.size, count)
        parts_for_me = [tensor[world.rank] for tensor in tensors]
        whole, part = torch.empty_like(mine(world, tensors)), torch.empty(count, device=world.device)

        dist.all_gather_into_tensor(whole.view(-1), mine(world, tensors)[0])
        assert_same(whole, torch.stack(tensors)[:, 0])

        dist.reduce_scatter_tensor(part, mine(world, tensors).view(-1), dist.ReduceOp.AVG)
        assert_same(part, reduced(parts_for_me, "avg"))

        dist.all_to_all_single(whole, mine(world, tensors))
        assert_same(whole, torch.stack(parts_for_me))


@on_both_devices()
def test_in_place(world, transport):
    tensors = inputs(world, world.size, transport.show_limit // 4 + 3)
    parts_for_me = [tensor[world.rank] for tensor in tensors]

    whole = mine(world, tensors)
    dist.all_gather_into_tensor(whole.view(-1), whole[world.rank])
    assert_same(whole, torch.stack([tensor[rank] for rank, tensor in enumerate(tensors)]))

    whole = mine(world, tensors)
    dist.reduce_scatter_tensor(whole[world.rank], whole.view(-1))
    assert_same(whole[world.rank], reduced(parts_for_me))

    whole = mine(world, tensors)
    dist.all_to_all_single(whole, whole)
    assert_same(whole, torch.stack(parts_for_me))


@on_both_devices()
def test_uneven_all_to_all(world, transport):
    def part(sender, receiver):
        rows = transport.show_limit // 8 if (sender, receiver) == (1, 0) else (sender + 2 * receiver) % 3
        return torch.arange(rows * 3, device=world.device).view(rows, 3) + 1000 * sender + 100 * receiver

    sent = [part(world.rank, peer) for peer in range(world.size)]
    expected = [part(peer, world.rank) for peer in range(world.size)]

    output = torch.empty_like(torch.cat(expected))
    dist.all_to_all_single(output, torch.cat(sent), list(map(len, expected)), list(map(len, sent)))
    assert_same(output, torch.cat(expected))

    outputs = [torch.empty_like(each) for each in expected]
    dist.all_to_all(outputs, sent)
    assert_same(torch.cat(outputs), torch.cat(expected))


@pytest.mark.parametrize("growth", [0, 3], ids=["even", "uneven"])
@on_both_devices()
def test_lists_of_tensors(world, transport, growth):
    lengths = [5 + growth * rank for rank in range(world.size)]
    tensors = inputs(world, sum(lengths))
    parts = mine(world, tensors).split(lengths)

    gathered = [torch.empty_like(part) for part in parts]
    dist.all_gather(gathered, parts[world.rank])
    assert_same(torch.cat(gathered), torch.cat([each.split(lengths)[rank] for rank, each in enumerate(tensors)]))

    output = torch.empty_like(parts[world.rank])
    dist.reduce_scatter(output, list(parts))
    assert_same(output, reduced(tensors).split(lengths)[world.rank])


@on_both_devices()
def test_misaligned_and_strided_tensors_leave_their_neighbours_alone(world, transport):
    views = [lambda x: x.view(-1)[1:-2], lambda x: x.t(), lambda x: x[1::2, ::3], lambda x: x[3, 4]]
    for view, dtype in itertools.product(views, [torch.bfloat16, torch.float32]):
        tensors = inputs(world, 37, 50, dtype=dtype)
        tensor, expected = mine(world, tensors), tensors[world.rank].clone()
        dist.all_reduce(view(tensor))
        view(expected).copy_(view(reduced(tensors)))
        assert_same(tensor, expected)

        tensor = mine(world, tensors)
        dist.broadcast(view(tensor), 1)
        view(expected).copy_(view(tensors[1]))
        assert_same(tensor, expected)


@on_our_ranks(most=2)
def test_tensors_that_are_more_than_their_bytes(world, transport):
    tensors = inputs(world, 4, 4, dtype=torch.complex64)
    gathered = torch.empty(world.size, 4, 4, dtype=torch.complex64)
    dist.group.WORLD.allgather(
        [list(gathered)], [mine(world, tensors).conj()], dist.distributed_c10d.AllgatherOptions()
    ).wait()
    assert_same(gathered, torch.stack(tensors).conj().resolve_conj())

    parameter = torch.nn.Parameter(torch.ones(3, 2).t())
    dist.all_reduce(parameter)
    with torch.inference_mode():
        frozen = torch.ones(3, 2).t()
    dist.all_reduce(frozen, async_op=True).wait()
    assert parameter.tolist() == frozen.tolist() == [[2.0] * 3] * 2


@on_both_devices(most=2)
def test_sum_of_scaled_inputs(world, transport):
    tensors = inputs(world, 9)
    tensor = mine(world, tensors)
    dist.all_reduce(tensor, dist._make_nccl_premul_sum(0.25))
    assert_same(tensor, reduced([each * 0.25 for each in tensors]))


@on_our_ranks(1, 1)
def test_a_group_of_one(world, transport):
    tensor = torch.arange(transport.show_limit, dtype=torch.float32)
    dist.all_reduce(tensor, dist.ReduceOp.AVG)
    dist.barrier()
    assert_same(tensor, torch.arange(transport.show_limit, dtype=torch.float32))


@on_our_ranks(most=2)
def test_bad_arguments_are_named_and_leave_the_group_usable(world, transport):
    tensor = torch.ones(4)
    with pytest.raises(TypeError, match=r"'band' is not defined for torch\.float32"):
        dist.all_reduce(tensor, dist.ReduceOp.BAND)
    with pytest.raises(ValueError, match=r"8 elements of torch\.float32 .* got 7"):
        dist.all_gather_into_tensor(torch.empty(7), tensor)
    with pytest.raises(ValueError, match=r"got 8 of torch\.float64"):
        dist.all_gather_into_tensor(torch.empty(8, dtype=torch.float64), tensor)
    with pytest.raises(ValueError, match="list of 2 tensors"):
        dist.all_gather([tensor], tensor)
    with pytest.raises(ValueError, match="root 5, in a group of 2"):
        dist.broadcast(tensor, group_src=5)
    with pytest.raises(ValueError, match="cannot split 3 rows"):
        dist.all_to_all_single(torch.empty(3), torch.empty(3))
    with pytest.raises(ValueError, match="none negative"):
        dist.all_to_all_single(torch.empty(4), tensor, [5, -1], [2, 2])

    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage has been freed"):
        dist.all_reduce(freed)

    dist.all_reduce(tensor)
    assert tensor.tolist() == [2.0] * 4
