"""nvFuser's Python interface: a definition is recorded, turned into a PyTorch function, and given to `meshfuse.jit`.

Recording
    definition.py   FusionDefinition, which ties the rest together
    recorder.py     its methods that define
    fusion.py       a recorded definition; values.py, domains.py, axes.py and exprs.py hold its parts
    inputs.py       define_tensor and its kin
    ops/            each op: its checks, its result's type, and how PyTorch computes it
    lines.py        the user's line for each step, for reports and tracebacks
    dtypes.py       promotion, which differs from torch's
    printing.py     a definition as Python; repro.py wraps that in a script
    schedule.py     `fd.sched`; scheduling/ tracks, checks and follows a hand schedule
Running
    runner.py       the calls to `jit`; shortcuts.py skips it for inputs like earlier ones
    executor.py     FusionExecutorCache; cache.py shares one among equal definitions
    binding.py      checking inputs, and passing scalars so that their values are not compiled in
    interpreter.py  the function that `jit` traces; scalars.py does its scalar arithmetic
    placement.py    splits and parallel types, as `shard` and `stream`; propagation.py places the other outputs
    shards.py       local shards to DTensors and back
Measuring
    validation.py   `validate`; float64.py says what rounding can account for
    profiler.py     PythonProfiler; timeline.py times the launches
"""

from meshfuse.nvfuser import contrib, left_out, multidevice, nvf_cutlass, ops, pytorch_utils, schedule
from meshfuse.nvfuser.aliases import install
from meshfuse.nvfuser.axes import IterDomain
from meshfuse.nvfuser.cache import (
    FusionCache,
    LRUCache,
    LruFusionCache,
    disable_automatic_serialization,
    enable_automatic_serialization,
)
from meshfuse.nvfuser.definition import FusionDefinition, clone, translate_fusion
from meshfuse.nvfuser.domains import TensorDomain
from meshfuse.nvfuser.enums import (
    CacheOp,
    CommunicatorBackend,
    DataType,
    IdMappingMode,
    LoadStoreOpType,
    MemoryType,
    ParallelType,
    SchedulerType,
)
from meshfuse.nvfuser.executor import FusionExecutorCache
from meshfuse.nvfuser.exprs import BroadcastOp, Expr, Merge, ReshapeOp, Split, SqueezeOp
from meshfuse.nvfuser.fusion import Fusion, FusionGuard
from meshfuse.nvfuser.inputs import compute_contiguity, compute_tensor_descriptor, define_scalar, define_tensor
from meshfuse.nvfuser.multidevice import Communicator, DeviceMesh, Sharding, execute_with_dtensors
from meshfuse.nvfuser.profiler import FusionProfile, KernelProfile, PythonProfiler, get_fusion_profile, reset_profiler
from meshfuse.nvfuser.scheduling import idm
from meshfuse.nvfuser.scheduling.kernel_executor import KernelExecutor
from meshfuse.nvfuser.scheduling.params import (
    CompileParams,
    HeuristicParams,
    LaunchParams,
    PointwiseParams,
    ReductionParams,
)
from meshfuse.nvfuser.values import Scalar, TensorView, Val
from meshfuse.nvfuser.versions import __version__, version

# The older module's names.
Tensor = TensorView
Vector = list
SchedulerHeuristic = SchedulerType

CircularBufferOptions = left_out.matmul_setting("CircularBufferOptions")
ClusterDims = left_out.matmul_setting("ClusterDims")
GemmTile = left_out.matmul_setting("GemmTile")
MatMulTileOptions = left_out.matmul_setting("MatMulTileOptions")
MatmulParams = left_out.matmul_setting("MatmulParams")
MatmulTileRasterizationOrder = left_out.matmul_setting("MatmulTileRasterizationOrder")
MmaMacroEncode = left_out.matmul_setting("MmaMacroEncode")
SupportedVectorization = left_out.matmul_setting("SupportedVectorization")

__all__ = [
    "BroadcastOp",
    "CacheOp",
    "CircularBufferOptions",
    "ClusterDims",
    "Communicator",
    "CommunicatorBackend",
    "CompileParams",
    "DataType",
    "DeviceMesh",
    "Expr",
    "Fusion",
    "FusionCache",
    "FusionDefinition",
    "FusionExecutorCache",
    "FusionGuard",
    "FusionProfile",
    "GemmTile",
    "HeuristicParams",
    "IdMappingMode",
    "IterDomain",
    "KernelExecutor",
    "KernelProfile",
    "LRUCache",
    "LaunchParams",
    "LoadStoreOpType",
    "LruFusionCache",
    "MatMulTileOptions",
    "MatmulParams",
    "MatmulTileRasterizationOrder",
    "MemoryType",
    "Merge",
    "MmaMacroEncode",
    "ParallelType",
    "PointwiseParams",
    "PythonProfiler",
    "ReductionParams",
    "ReshapeOp",
    "Scalar",
    "SchedulerHeuristic",
    "SchedulerType",
    "Sharding",
    "Split",
    "SqueezeOp",
    "SupportedVectorization",
    "Tensor",
    "TensorDomain",
    "TensorView",
    "Val",
    "Vector",
    "__version__",
    "clone",
    "compute_contiguity",
    "compute_tensor_descriptor",
    "contrib",
    "define_scalar",
    "define_tensor",
    "disable_automatic_serialization",
    "enable_automatic_serialization",
    "execute_with_dtensors",
    "get_fusion_profile",
    "idm",
    "install",
    "multidevice",
    "nvf_cutlass",
    "ops",
    "pytorch_utils",
    "reset_profiler",
    "schedule",
    "translate_fusion",
    "version",
]
