"""The "meshfuse" backend of torch.distributed.

group.py       the process group: sends each call to a transport
operations.py  torch.distributed's arguments, turned into contiguous tensors
transport.py   the algorithms, written once over a window that ranks can write to each other through
shm/  p2p/     that window in shared memory, and in CUDA peer memory
net.py         Gloo and NCCL, for everything else
direct.py      a group's transport, for callers that skip torch.distributed
channel.py     the collectives of compiled programs, on any process group
launch.py      finding the other ranks
keys.py        gathering in the store, under keys that no earlier group has used
presence.py    waiting there, and noticing a rank that will never come
"""

from typing import Any

import torch.distributed as dist

from meshfuse.collectives.name import BACKEND
from meshfuse.support import log


def register() -> None:
    """Make `dist.init_process_group("meshfuse")` work."""
    dist.Backend.register_backend(BACKEND, _create_group, extended_api=True, devices=["cpu", "cuda"])


def _create_group(options: Any, nccl_options: Any) -> dist.ProcessGroup:
    # Imported here because the group loads LLVM, which `import meshfuse` should not pay for.
    from meshfuse.collectives.group import MeshfuseGroup
    from meshfuse.collectives.team import Team

    if not options.global_ranks_in_group:  # the default group
        log.announce(options.group_rank)
    ranks = options.global_ranks_in_group or range(options.group_size)
    team = Team(options.group_id, options.group_rank, ranks, options.store, options.timeout)
    return MeshfuseGroup(team, nccl_options)
