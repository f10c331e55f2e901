"""The functions of `sync.ll`, callable from Python. They release the GIL."""

import ctypes
import enum
import functools
import platform
from ctypes import c_int32, c_int64, c_void_p
from importlib import resources
from string import Template

from meshfuse.collectives.shm.builtin import load_builtins

PROCESSORS = {
    "x86_64": {
        "futex": "202",
        "declare_spin_hint": "declare void @llvm.x86.sse2.pause()",
        "spin_hint": "call void @llvm.x86.sse2.pause()",
    },
    "aarch64": {
        "futex": "98",
        "declare_spin_hint": "declare void @llvm.aarch64.isb(i32)",
        "spin_hint": "call void @llvm.aarch64.isb(i32 15)",
    },
}


class Context(ctypes.Structure):
    _fields_ = (
        ("headers", c_void_p),
        ("slot_stride", c_int64),
        ("rank", c_int32),
        ("size", c_int32),
        ("spins", c_int32),
    )


class Verdict(enum.IntEnum):
    AGREED = 0
    STALLED = 1
    DISAGREED = 2


_SIGNATURES = {
    "peek": "ptr",
    "advance": "ptr",
    "wait_for": "ptr i32 i32",
    "copy": "ptr ptr i64",
    "meet": "ptr",
    "publish": "ptr i64 i64 ptr ptr i64",
}


class Sync:
    def __init__(self) -> None:
        template = Template(resources.files(__package__).joinpath("sync.ll").read_text())
        builtins = load_builtins(template.substitute(PROCESSORS[platform.machine()]), _SIGNATURES)
        self.peek, self.advance, self.wait_for, self.copy, self.meet, self.publish = builtins


@functools.cache
def sync() -> Sync:
    return Sync()
