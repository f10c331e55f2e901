"""The sources of the P2P kernels, and the structures that they share with Python."""

import ctypes
import enum
from importlib import resources

import torch

from meshfuse.collectives.call import OPS

MOST_RANKS = 8
# The grid of `deal` is the same for every call, so that blocks find their twins even when ranks disagree.
BLOCKS = 32
THREADS = 512
FIRST_INBOX = 16 << 10
INBOX_BYTES = 4 << 20
ONE_SHOT_BYTES = 256 << 10

_ELEMENTS = {
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "Plain<float, float>",
    torch.float64: "Plain<double, double>",
    torch.int8: "Plain<signed char, long long>",
    torch.int16: "Plain<short, long long>",
    torch.int32: "Plain<int, long long>",
    torch.int64: "Plain<long long, long long>",
    torch.uint8: "Plain<unsigned char, u64>",
    torch.uint16: "Plain<unsigned short, u64>",
    torch.uint32: "Plain<unsigned, u64>",
    torch.uint64: "Plain<u64, u64>",
}

_Word = ctypes.c_int64
_PerRank = _Word * MOST_RANKS


class Fate(enum.IntEnum):
    ARRIVED = 0
    DISAGREED = 1
    LATE = 2
    QUIT = 3
    CANCELLED = 4
    STOPPED = 5


class Report(ctypes.Structure):
    _fields_ = (
        *((name, _Word) for name in ("cancel", "is_filed", "code", "count", "timeout_ns")),
        *((name, _PerRank) for name in ("has_stopped", "fates", "codes", "counts")),
    )


class Step(ctypes.Structure):
    _fields_ = (
        *((name, _PerRank) for name in ("windows", "addresses", "lengths")),
        *((name, _Word) for name in ("report", "rank", "size", "code", "count", "timeout_ns")),
    )


class Operands(ctypes.Structure):
    _fields_ = tuple((name, _Word) for name in ("window", "own", "target", "nbytes", "rank", "size", "op"))


def step_source() -> str:
    return _source("step.cu", MOST_RANKS=MOST_RANKS, BLOCKS=BLOCKS)


def combine_source(dtype: torch.dtype) -> str:
    ops = {f"OP_{op.upper()}": number for number, op in enumerate(OPS)}
    return _source("combine.cu", ELEMENT=_ELEMENTS[dtype], IS_FLOAT=int(dtype.is_floating_point), **ops)


def _source(file: str, **constants: object) -> str:
    constants |= {"THREADS": THREADS, "FIRST_INBOX": FIRST_INBOX, "INBOX_BYTES": INBOX_BYTES}
    definitions = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    return definitions + resources.files(__package__).joinpath(file).read_text()
