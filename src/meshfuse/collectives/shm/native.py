"""The functions of `sync.ll`, callable from Python. They release the GIL."""

import ctypes
import enum
import functools
import platform
from ctypes import c_int32, c_int64, c_void_p
from importlib import resources
from string import Template
from typing import Any

from meshfuse.targets.cpu.native import NativeModule, load_module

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


class Sync:
    def __init__(self) -> None:
        template = Template(resources.files(__package__).joinpath("sync.ll").read_text())
        module = load_module(template.substitute(PROCESSORS[platform.machine()]))
        self.peek = bind(module, "peek", c_int32, c_void_p)
        self.advance = bind(module, "advance", None, c_void_p)
        self.wait_for = bind(module, "wait_for", c_int32, c_void_p, c_int32, c_int32)
        self.meet = bind(module, "meet", c_int32, c_void_p)
        self.publish = bind(module, "publish", c_int32, c_void_p, c_int64, c_int64, c_void_p, c_void_p, c_int64)


@functools.cache
def sync() -> Sync:
    return Sync()


def bind(module: NativeModule, name: str, result: Any, *parameters: Any) -> Any:
    function: Any = ctypes.CFUNCTYPE(result, *parameters)(module.address(name))
    function.module = module  # which owns the machine code
    return function
