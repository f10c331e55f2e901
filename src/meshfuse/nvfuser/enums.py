"""nvFuser's enumerations."""

import enum

import torch


class DataType(enum.Enum):
    Double = enum.auto()
    Float = enum.auto()
    Half = enum.auto()
    BFloat16 = enum.auto()
    Int = enum.auto()
    Int32 = enum.auto()
    UInt64 = enum.auto()
    Index = enum.auto()
    Bool = enum.auto()
    ComplexFloat = enum.auto()
    ComplexDouble = enum.auto()
    Float8_e4m3fn = enum.auto()
    Float8_e5m2 = enum.auto()
    Float8_e8m0fnu = enum.auto()
    Float4_e2m1fn = enum.auto()
    Float4_e2m1fn_x2 = enum.auto()
    Null = enum.auto()  # stands for "not given"


TORCH_DTYPES = {
    DataType.Double: torch.float64,
    DataType.Float: torch.float32,
    DataType.Half: torch.float16,
    DataType.BFloat16: torch.bfloat16,
    DataType.Index: torch.int64,
    DataType.Int: torch.int64,
    DataType.Int32: torch.int32,
    DataType.UInt64: torch.uint64,
    DataType.Bool: torch.bool,
    DataType.ComplexFloat: torch.complex64,
    DataType.ComplexDouble: torch.complex128,
    DataType.Float8_e4m3fn: torch.float8_e4m3fn,
    DataType.Float8_e5m2: torch.float8_e5m2,
    DataType.Float8_e8m0fnu: torch.float8_e8m0fnu,
    DataType.Float4_e2m1fn_x2: torch.float4_e2m1fn_x2,
}
DATA_TYPES = {dtype: data_type for data_type, dtype in TORCH_DTYPES.items() if data_type is not DataType.Index}


class ParallelType(enum.Enum):
    serial = enum.auto()
    mesh_x = enum.auto()
    mesh_y = enum.auto()
    mesh_z = enum.auto()
    stream = enum.auto()
    # The rest schedule a kernel by hand.
    grid_x = enum.auto()
    grid_y = enum.auto()
    grid_z = enum.auto()
    block_x = enum.auto()
    block_y = enum.auto()
    block_z = enum.auto()
    mma = enum.auto()
    tma = enum.auto()
    unroll = enum.auto()
    unswitch = enum.auto()
    vectorize = enum.auto()


# nvFuser counts a mesh's axes from the last.
MESH_AXES = {ParallelType.mesh_x: -1, ParallelType.mesh_y: -2, ParallelType.mesh_z: -3}
DISTRIBUTING = frozenset({*MESH_AXES, ParallelType.stream})
BLOCK_AXES = (ParallelType.block_x, ParallelType.block_y, ParallelType.block_z)
GRID_AXES = (ParallelType.grid_x, ParallelType.grid_y, ParallelType.grid_z)


class MemoryType(enum.Enum):
    tensor = enum.auto()
    local = enum.auto()
    shared = enum.auto()
    global_ = enum.auto()
    symmetric = enum.auto()


setattr(MemoryType, "global", MemoryType.global_)  # nvFuser's spelling, which only `getattr` can reach


class LoadStoreOpType(enum.Enum):
    set = enum.auto()
    load_matrix = enum.auto()
    cp_async = enum.auto()
    tma = enum.auto()


class CacheOp(enum.Enum):
    unspecified = enum.auto()
    all_levels = enum.auto()
    streaming = enum.auto()
    global_ = enum.auto()


setattr(CacheOp, "global", CacheOp.global_)


class IdMappingMode(enum.Enum):
    exact = enum.auto()
    almost_exact = enum.auto()
    broadcast = enum.auto()
    permissive = enum.auto()
    loop = enum.auto()


class CommunicatorBackend(enum.Enum):
    nccl = enum.auto()
    ucc = enum.auto()
    cuda = enum.auto()


class SchedulerType(enum.Enum):
    none = enum.auto()
    no_op = enum.auto()
    pointwise = enum.auto()
    matmul = enum.auto()
    reduction = enum.auto()
    inner_persistent = enum.auto()
    inner_outer_persistent = enum.auto()
    outer_persistent = enum.auto()
    transpose = enum.auto()
    expr_eval = enum.auto()
    resize = enum.auto()


# Scripts list the members of nvFuser's enumerations through pybind11's table of them.
for _enumeration in enum.Enum.__subclasses__():
    if _enumeration.__module__ == __name__:
        setattr(_enumeration, "__entries", {member.name: (member, None) for member in _enumeration})
