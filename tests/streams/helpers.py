"""Looks inside the host programs that a test compiles."""

import contextlib
from unittest import mock

import torch

from meshfuse.graph.ops import matmul
from meshfuse.graph.symbolic import hint
from meshfuse.host import ir
from meshfuse.streams import heights


def statements(program, kind):
    return [statement for statement in ir.walk(program.host.statements) if isinstance(statement, kind)]


def loops(program):
    return statements(program, ir.Loop)


def outline(block):
    """What a program or a loop does, in order, one word for each step that takes time."""
    words = []
    for statement in (block.body if isinstance(block, ir.Loop) else block.host).statements:
        match statement:
            case ir.Launch():
                words.append("kernel")
            case ir.Call(target=ir.Op(path)):
                words.append(path[1])
            case ir.Communicate(collective, work=work):
                words.append("show" if collective.is_fused else f"start {collective}" if work else str(collective))
            case ir.Wait():
                words.append("wait")
            case ir.Loop():
                words.append("loop")
    return words


def allocated_shapes(program):
    return [tuple(map(hint, statement.type.shape)) for statement in statements(program, ir.Allocate)]


def matmuls(block):
    return sum(word in ("mm", "addmm") for word in outline(block))


def chunking_small_tensors(large_bytes, rows):
    """Within this, a tensor of that many bytes counts as large, and a chunk takes that many rows."""
    sizes = dict.fromkeys(heights.CHUNK_SIZES, heights.ChunkSize(rows, bytes=0))
    return mock.patch.multiple(heights, LARGE_BYTES=large_bytes, CHUNK_SIZES=sizes)


@contextlib.contextmanager
def widening_on_the_cpu():
    """Within this, the CPU's library multiplies 16-bit matrices into a float32 result, as CUDA's does."""

    def mm(left, right, dtype, *, out=None):
        return torch.mm(left.to(dtype), right.to(dtype), out=out)

    def addmm(addend, left, right, dtype, *, beta=1, alpha=1, out=None):
        return torch.addmm(addend, left.to(dtype), right.to(dtype), beta=beta, alpha=alpha, out=out)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for function in (mm, addmm):
            for overload in ("dtype", "dtype_out"):
                library.impl(f"{function.__name__}.{overload}", function, "CPU")
        with mock.patch.object(matmul, "WIDENING_DEVICES", {"cpu", "cuda"}):
            yield
