"""The "meshfuse" backend of torch.distributed.

group.py       the process group: sends each call to a transport
operations.py  torch.distributed's arguments, turned into contiguous tensors
transport.py   the algorithms, written once over a window that ranks can write to each other through
shm/  p2p/     that window in shared memory, and in CUDA peer memory
net.py         Gloo and NCCL, for everything else
direct.py      a group's transport, for callers that skip torch.distributed
channel.py     the collectives of compiled programs, on any process group
launch.py      finding the other ranks
"""

from typing import Any

import torch.distributed as dist

BACKEND = "meshfuse"


def register() -> None:
    """Make `dist.init_process_group("meshfuse")` work."""
    dist.Backend.register_backend(BACKEND, _create_group, extended_api=True, devices=["cpu", "cuda"])


def _create_group(options: Any, nccl_options: Any) -> dist.ProcessGroup:
    # Imported here because it loads LLVM, which `import meshfuse` should not pay for.
    from meshfuse.collectives.group import MeshfuseGroup

    return MeshfuseGroup(options, nccl_options)
