import torch
import torch.distributed as dist
from collectives.helpers import assert_same, inputs, mine, on_our_ranks

LARGER_THAN_A_CHANNEL = 300_001


@on_our_ranks()
def test_a_ring_in_which_everyone_sends_first(world, transport):
    following, preceding = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    for count in [0, 5, LARGER_THAN_A_CHANNEL]:
        tensors = inputs(world, count)
        received = torch.empty(count)
        operations = [
            dist.P2POp(dist.isend, mine(world, tensors), following),
            dist.P2POp(dist.irecv, received, preceding),
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        assert_same(received, tensors[preceding])


@on_our_ranks(most=2)
def test_tags_may_be_received_in_any_order_and_equal_tags_keep_theirs(world, transport):
    messages = [torch.arange(LARGER_THAN_A_CHANNEL) + number for number in range(4)]
    tags = [7, 7, 3, 7]
    if world.rank == 0:
        for message, tag in zip(messages, tags):
            dist.send(message, 1, tag=tag)
    else:
        for number in [2, 0, 1, 3]:
            received = torch.empty_like(messages[number])
            dist.recv(received, 0, tag=tags[number])
            assert_same(received, messages[number])


@on_our_ranks()
def test_recv_from_anyone_names_the_sender(world, transport):
    if world.rank > 0:
        dist.send(torch.full([3], world.rank), 0)
        return
    received = torch.empty(3, dtype=torch.int64)
    arrivals = {dist.recv(received): received.tolist() for _ in range(1, world.size)}
    assert arrivals == {rank: [rank] * 3 for rank in range(1, world.size)}


@on_our_ranks(most=2)
def test_a_strided_transfer_goes_on_beside_a_collective(world, transport):
    message = torch.arange(4 * LARGER_THAN_A_CHANNEL).view(-1, 4)
    if world.rank == 0:
        work = dist.isend(message[:, ::2], 1)
        dist.barrier()
        work.wait()
    else:
        received = torch.zeros_like(message)
        dist.recv(received[:, 1::2], 0)
        dist.barrier()
        assert_same(received[:, 1::2], message[:, ::2])
        assert not received[:, ::2].any()


@on_our_ranks(most=2)
def test_a_message_outlives_its_sender(world):
    if world.rank == 0:
        dist.send_object_list([{"answer": 42}], 1)
        dist.destroy_process_group()
        world.store.set("gone", "")
    else:
        world.store.wait(["gone"])
        received = [None]
        dist.recv_object_list(received, 0)
        assert received == [{"answer": 42}]
