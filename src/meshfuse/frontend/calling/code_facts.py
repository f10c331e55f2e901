"""What tells one piece of Python code from another, in terms that are the same in every process.

Bytecode is compared, and not files: a file may change after it was imported, and a function may have none.
"""

import contextlib
import hashlib
import sysconfig
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

_OUR_FOLDER = f"{Path(__file__).parents[2]}/"
_TORCH_FOLDER = f"{Path(torch.__file__).parent}/"
_PYTHON_FOLDERS = (f"{sysconfig.get_path('stdlib')}/", "<frozen ")
# Where torch's Python functions find the ops that they call.
_NAMESPACES = tuple(map(vars, (torch, torch.Tensor, torch.nn.functional, torch.linalg, torch.special, torch.fft)))


def digest(facts: Any) -> bytes:
    return hashlib.sha256(repr(facts).encode(errors="backslashreplace")).digest()


def code_facts(code: types.CodeType) -> tuple[Any, ...]:
    """Its place counts too, since errors quote the user's lines."""
    return (
        (code.co_code, code.co_exceptiontable, code.co_flags, [*map(_constant_facts, code.co_consts)]),
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
        (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
        (code.co_filename, code.co_firstlineno, code.co_linetable),
    )


def _constant_facts(constant: Any) -> Any:
    if isinstance(constant, types.CodeType):
        return code_facts(constant)
    if isinstance(constant, frozenset):  # the order of strings differs between processes
        return sorted(map(repr, constant))
    return constant


def with_inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_inner_code(constant)


def names_in(code: types.CodeType) -> list[str]:
    """The globals and the attributes that it may read."""
    return sorted({name for part in with_inner_code(code) for name in part.co_names})


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """The variables that it shares with enclosing functions, without those that have no value yet."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            values[name] = cell.cell_contents
    return values


def is_platform_code(code: types.CodeType) -> bool:
    """Whether it is part of Python, of torch or of meshfuse, whose versions are in every key."""
    file = code.co_filename
    if file.startswith((_OUR_FOLDER, _TORCH_FOLDER)):
        return True
    return file.startswith(_PYTHON_FOLDERS) and "-packages/" not in file


def callee_facts(callees: Iterable[Any]) -> list[Any] | None:
    """What these functions of torch run, or None if that leads to a function that someone has put in torch's place."""
    facts: list[Any] = []
    reached = list(callees)
    seen = set(map(id, reached))
    for callee in reached:
        inner = []
        if not isinstance(callee, types.FunctionType):
            if not _is_native(callee):
                return None
            facts.append(getattr(callee, "__name__", None))
            inner = _methods_behind(callee)
        elif callee.__code__.co_filename.startswith(_TORCH_FOLDER):
            facts.append(code_facts(callee.__code__))
            inner = _may_call(callee)
        elif not is_platform_code(callee.__code__):
            return None
        for each in inner:
            if id(each) not in seen:
                seen.add(id(each))
                reached.append(each)
    return facts


def _is_native(callee: Any) -> bool:
    if isinstance(callee, types.MethodType):
        return False
    return type(callee).__module__.partition(".")[0] in ("builtins", "torch")


def _methods_behind(callee: Any) -> list[Any]:
    """Those of Tensor that one of Python's operators calls."""
    if getattr(callee, "__module__", None) != "_operator":
        return []
    name = callee.__name__.rstrip("_")
    return [getattr(torch.Tensor, method, None) for method in (f"__{name}__", f"__r{name}__")]


def _may_call(function: types.FunctionType) -> list[Any]:
    names, namespaces = names_in(function.__code__), (function.__globals__, *_NAMESPACES)
    values = [namespace[name] for name in names for namespace in namespaces if name in namespace]
    values += closure_of(function).values()
    return [value for value in values if callable(value) and not _is_a_type(value)]


def _is_a_type(value: Any) -> bool:
    return isinstance(value, type) or type(value).__module__ == "typing"
