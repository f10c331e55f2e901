"""The entrance for compiled programs, which skip torch.distributed's dispatch and call a transport themselves."""

import torch
import torch.distributed as dist

from meshfuse.collectives.name import BACKEND
from meshfuse.collectives.p2p.kernels import INBOX_BYTES, ONE_SHOT_BYTES
from meshfuse.collectives.transport import Transport

__all__ = ["Transport", "one_step_limit", "transport_for"]


def transport_for(group: dist.ProcessGroup, device: torch.device) -> Transport | None:
    """None unless the group is ours and runs on SHM or P2P for that device. All its ranks get the same answer.

    The first use of a group on a GPU, here or through torch.distributed, waits for all its ranks.
    """
    if group.name() != BACKEND:
        return None
    return group.transport(device)  # type: ignore[attr-defined]


def one_step_limit(group: dist.ProcessGroup, device: torch.device) -> int:
    """The transport's, or 0 without one. This never waits for a rank, so on a GPU it assumes that P2P will connect."""
    if device.type == "cuda" and transport_for(group, torch.device("cpu")):
        return INBOX_BYTES if group.size() <= 2 else ONE_SHOT_BYTES
    transport = transport_for(group, device) if device.type == "cpu" else None
    return transport.one_step_limit if transport else 0
