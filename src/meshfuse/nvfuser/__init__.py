"""nvFuser's Python interface: a definition is recorded, turned into a PyTorch function, and given to `meshfuse.jit`.

Recording
    definition.py   FusionDefinition, which ties the rest together
    recorder.py     its methods that define
    fusion.py       a recorded definition; values.py and axes.py hold its values, steps and axes
    inputs.py       define_tensor and its kin
    ops/            each op: its checks, its result's type, and how PyTorch computes it
    lines.py        the user's line for each step, for reports and tracebacks
    dtypes.py       promotion, which differs from torch's
    printing.py     a definition as Python; repro.py wraps that in a script
Running
    executor.py     the calls to `jit`; cache.py shares them among equal definitions
    binding.py      checking inputs, and passing scalars so that their values are not compiled in
    interpreter.py  the function that `jit` traces; scalars.py does its scalar arithmetic
    placement.py    splits and parallel types, as `shard` and `stream`
    shards.py       local shards to DTensors and back
"""

from meshfuse.nvfuser import multidevice, ops, pytorch_utils, schedule
from meshfuse.nvfuser.aliases import install
from meshfuse.nvfuser.axes import IterDomain
from meshfuse.nvfuser.cache import (
    FusionCache,
    LRUCache,
    LruFusionCache,
    disable_automatic_serialization,
    enable_automatic_serialization,
)
from meshfuse.nvfuser.definition import FusionDefinition
from meshfuse.nvfuser.enums import CommunicatorBackend, DataType, MemoryType, ParallelType, SchedulerType
from meshfuse.nvfuser.executor import FusionExecutorCache
from meshfuse.nvfuser.fusion import Fusion
from meshfuse.nvfuser.inputs import compute_tensor_descriptor
from meshfuse.nvfuser.multidevice import Communicator, DeviceMesh, Sharding, execute_with_dtensors
from meshfuse.nvfuser.profiler import PythonProfiler
from meshfuse.nvfuser.values import Scalar, TensorView, Val
from meshfuse.nvfuser.versions import __version__, version

# The older module's names.
Tensor = TensorView
Vector = list

__all__ = [
    "Communicator",
    "CommunicatorBackend",
    "DataType",
    "DeviceMesh",
    "Fusion",
    "FusionCache",
    "FusionDefinition",
    "FusionExecutorCache",
    "IterDomain",
    "LRUCache",
    "LruFusionCache",
    "MemoryType",
    "ParallelType",
    "PythonProfiler",
    "Scalar",
    "SchedulerType",
    "Sharding",
    "Tensor",
    "TensorView",
    "Val",
    "Vector",
    "__version__",
    "compute_tensor_descriptor",
    "disable_automatic_serialization",
    "enable_automatic_serialization",
    "execute_with_dtensors",
    "install",
    "multidevice",
    "ops",
    "pytorch_utils",
    "schedule",
    "version",
]
