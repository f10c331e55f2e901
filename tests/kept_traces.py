"""Starting a program as a new process would, and counting the frames that Dynamo then traces."""

import contextlib
import linecache
import sys
import textwrap
import types
from unittest import mock

import torch
from torch._dynamo import symbolic_convert

from meshfuse.frontend.jit import frames

_PREAMBLE = (
    "import dataclasses, enum, functools, os, types, torch; import torch.nn.functional as F; from torch import nn\n"
)


@contextlib.contextmanager
def traced_frames():
    """The names of the frames that are traced within this."""
    names, trace = [], frames._Tracer._attempt_in_turn

    def counting(tracer, argument_names, *args, **kwargs):
        names.append(argument_names.function)
        return trace(tracer, argument_names, *args, **kwargs)

    with mock.patch.object(frames._Tracer, "_attempt_in_turn", counting):
        yield names


@contextlib.contextmanager
def new_program(folder, source, helper=""):
    """A module made from `source`, which may import `helper`. It shares no object with any that was made before."""
    torch.compiler.reset()
    torch.manual_seed(0)
    symbolic_convert._import_module.cache_clear()
    try:
        for name, text in (("helper", helper), ("program", source)):
            module = sys.modules[name] = types.ModuleType(name)
            path = folder / f"{name}.py"
            path.write_text(_PREAMBLE + textwrap.dedent(text))
            linecache.checkcache(str(path))
            exec(compile(path.read_text(), str(path), "exec"), vars(module))
        yield module
    finally:
        del sys.modules["helper"]
        sys.modules.pop("program", None)
