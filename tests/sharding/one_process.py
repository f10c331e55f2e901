"""Ranks as threads of one process, which checks the logic of sharding far sooner than real ranks do."""

import functools

import torch

from meshfuse.graph.combiners import SUM
from meshfuse.graph.ops.collective import Team
from meshfuse.sharding.placement import Mesh, Sharding

REDUCE = {"sum": torch.add, "product": torch.mul, "max": torch.maximum, "min": torch.minimum}


def mesh_for(rank, shape, ranks):
    mesh = Mesh(shape, ranks)
    if rank not in ranks:
        return mesh
    lines = [mesh.line(axis, rank) for axis in mesh.axes]
    return Mesh(shape, ranks, tuple(Team(line, rank, "a group", tuple(sorted(line))) for line in lines))


def perform(mail, collective, operands, results):
    """`mail` has a queue for each sender and receiver."""
    rank, group = collective.team.rank, collective.team.group_ranks
    if collective.team.group is None:
        for receiver, operand in zip(collective.receivers, operands):
            mail[rank, receiver].put((collective.kind, operand))
    else:
        for number, receiver in enumerate(group):
            is_cut = collective.kind in ("reduce_scatter", "all_to_all")
            mail[rank, receiver].put((collective.kind, operands[0][number] if is_cut else operands[0]))
    received = []
    for sender in collective.senders if collective.team.group is None else group:
        kind, tensor = mail[sender, rank].get(timeout=30)
        assert kind == collective.kind
        received.append(tensor)
    if collective.team.group is not None:
        received = [
            functools.reduce(REDUCE[collective.reduction], received) if collective.reduction else torch.stack(received)
        ]
    for result, tensor in zip(results, received, strict=True):
        assert result.shape == tensor.shape
        result.copy_(tensor)


def piece_of(tensor, sharding, rank):
    """As DTensor lays it out, worked out apart from the compiler."""
    if rank not in sharding.mesh.ranks:
        return None
    mesh = sharding.mesh
    for placement, size, at in zip(sharding.placements(tensor.shape), mesh.shape, mesh.coordinates(rank)):
        if placement is SUM:
            tensor = tensor * (size if at == 0 else -1)
        elif placement is not None:
            pieces = tensor.chunk(size, placement)
            tensor = pieces[at] if at < len(pieces) else tensor.narrow(placement, 0, 0)
    return tensor.contiguous()


def sharding_for(rank, shape, ranks, placements, tensor_shape):
    return Sharding.of(mesh_for(rank, shape, ranks), placements, tuple(tensor_shape))
