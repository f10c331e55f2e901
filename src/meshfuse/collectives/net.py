"""The NET transport: torch's own backends, which know every network. On ROCm, torch's NCCL is RCCL."""

from typing import Any

import torch
import torch.distributed as dist

from meshfuse.collectives.team import Team

_Type = dist.ProcessGroup.BackendType


def connect(team: Team, group: dist.ProcessGroup, nccl_options: Any) -> dist.ProcessGroup:
    """A stock group of the same ranks. Its backends also serve whatever `group` does not override."""
    timeout = team.read_timeout()
    gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", team.store), team.rank, team.size, timeout)
    # Every way that torch has to change a group's timeout changes Gloo's, and some never reach the group itself.
    gloo_options = gloo.options
    team.read_timeout = lambda: gloo_options._timeout
    backends: list[tuple[str, Any, Any]] = [("cpu", _Type.GLOO, gloo)]

    if torch.cuda.is_available():
        options = nccl_options or dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        options.global_ranks_in_group = list(team.global_ranks)
        options.group_name = team.name
        # This connects to nothing until it is first used.
        nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", team.store), team.rank, team.size, options)
        backends.append(("cuda", _Type.NCCL, nccl))

    stock = dist.ProcessGroup(team.store, team.rank, team.size)
    for each in (stock, group):
        for device_type, backend_type, backend in backends:
            each._register_backend(torch.device(device_type), backend_type, backend)
            each._set_default_backend(backend_type)
    return stock
