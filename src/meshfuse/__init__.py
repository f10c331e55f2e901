"""A fusion compiler for PyTorch: eager's numbers, a memcpy's speed, and the same program on any mesh."""

import importlib
from typing import TYPE_CHECKING, Any

from meshfuse import collectives
from meshfuse.errors import CollectiveError, InternalError, MeshfuseError, ShardingError
from meshfuse.frontend.switch import disabled
from meshfuse.support.version import VERSION

if TYPE_CHECKING:
    from meshfuse.collectives.launch import init
    from meshfuse.frontend.annotations import shard, stream
    from meshfuse.frontend.backend import backend
    from meshfuse.frontend.jit.api import explain, jit
    from meshfuse.frontend.mesh.distribute import distribute
    from meshfuse.frontend.mesh.fully_sharded import FullyShard
    from meshfuse.frontend.planning.api import plan
    from meshfuse.report import Report

__version__ = VERSION
__all__ = [
    "CollectiveError",
    "FullyShard",
    "InternalError",
    "MeshfuseError",
    "Report",
    "ShardingError",
    "backend",
    "disabled",
    "distribute",
    "explain",
    "init",
    "jit",
    "plan",
    "shard",
    "stream",
]

# Imported on first use: the compiler and Dynamo take seconds to load, which a user of the process group never needs.
_MODULES = {
    "FullyShard": "meshfuse.frontend.mesh.fully_sharded",
    "Report": "meshfuse.report",
    "backend": "meshfuse.frontend.backend",
    "distribute": "meshfuse.frontend.mesh.distribute",
    "explain": "meshfuse.frontend.jit.api",
    "init": "meshfuse.collectives.launch",
    "jit": "meshfuse.frontend.jit.api",
    "plan": "meshfuse.frontend.planning.api",
    "shard": "meshfuse.frontend.annotations",
    "stream": "meshfuse.frontend.annotations",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'meshfuse' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__


collectives.register()
