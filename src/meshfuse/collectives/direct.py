"""The entrance for compiled programs, which skip torch.distributed's dispatch and call a transport themselves."""

import torch
import torch.distributed as dist

from meshfuse.collectives import BACKEND
from meshfuse.collectives.transport import Transport

__all__ = ["Transport", "transport_for"]


def transport_for(group: dist.ProcessGroup, device: torch.device) -> Transport | None:
    """None unless the group is ours and runs on SHM or P2P for that device. All its ranks get the same answer.

    The first use of a group on a GPU, here or through torch.distributed, waits for all its ranks.
    """
    if group.name() != BACKEND:
        return None
    return group.transport(device)  # type: ignore[attr-defined]
