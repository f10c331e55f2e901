"""Turns native functions into Python built-ins. ctypes would add a microsecond, which is most of a small step."""

import ctypes
from collections.abc import Callable, Mapping

from meshfuse.targets.cpu.native import load_module

Builtin = Callable[..., int]

_METH_FASTCALL = 0x80

_PYTHON_API = """
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
"""

_UNPACK = """
  %place{index} = getelementptr ptr, ptr %objects, i64 {index}
  %object{index} = load ptr, ptr %place{index}
  %integer{index} = call i64 @PyLong_AsLongLong(ptr %object{index})
  %argument{index} = {cast} i64 %integer{index} to {type}"""

_WRAPPER = """
define ptr @python_{name}(ptr %self, ptr %objects, i64 %count) {{{unpack}
  %thread = call ptr @PyEval_SaveThread()
  %result = call i32 @{name}({arguments})
  call void @PyEval_RestoreThread(ptr %thread)
  %wide = sext i32 %result to i64
  %answer = call ptr @PyLong_FromLongLong(i64 %wide)
  ret ptr %answer
}}
"""

_CASTS = {"ptr": "inttoptr", "i32": "trunc", "i64": "bitcast"}


class _PyMethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def load_builtins(source: str, signatures: Mapping[str, str]) -> list[Builtin]:
    """`signatures` gives each function's parameter types, such as "ptr i32". All return an i32.

    The built-ins release the GIL. They trust their caller to pass exactly those integers.
    """
    module = load_module(source + _PYTHON_API + "".join(_wrapper(*each) for each in signatures.items()))
    builtins = []
    for name in signatures:
        definition = _PyMethodDef(name.encode(), module.address(f"python_{name}"), _METH_FASTCALL)
        # As the built-in's `self`, the definition and the machine code live as long as it does.
        builtins.append(_new_builtin(ctypes.addressof(definition), (definition, module), None))
    return builtins


def _wrapper(name: str, signature: str) -> str:
    parameters = list(enumerate(signature.split()))
    unpack = "".join(_UNPACK.format(index=index, cast=_CASTS[type], type=type) for index, type in parameters)
    arguments = ", ".join(f"{type} %argument{index}" for index, type in parameters)
    return _WRAPPER.format(name=name, unpack=unpack, arguments=arguments)
