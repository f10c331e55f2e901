"""How a graph holds `stream`: first as an annotation, and then as a loop over chunks."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

import torch

from meshfuse.graph.builder import Tensor
from meshfuse.graph.ir import Call, Graph, Node, Op
from meshfuse.graph.symbolic import Size, Symbol, ceil_div, hint


@dataclass(frozen=True)
class Stream(Op):
    """Its input, to be computed in `chunks` pieces along `dim`."""

    dim: int
    chunks: int
    # Each rank spreads the cut through its own graph. Only if those are alike will they cut the same collectives.
    ranks_are_alike: bool = True


@dataclass(frozen=True, eq=False)
class StreamLoop:
    """The target of a `Call` that runs `body` once for each chunk of range(extent).

    The body's inputs are views: first of each of the call's results, which it fills, and then of each operand.
    Its sizes may use the chunk's `number`, `start` and `length`.
    """

    body: Graph
    offsets: tuple[Size | None, ...]  # of those views; None for an operand that is taken as it is
    extent: Size
    chunks: int
    device: torch.device

    NUMBER = Symbol("number", 0, hint=0)
    START = Symbol("start", 0, hint=0)

    @staticmethod
    def length(extent: Size, chunks: int) -> Symbol:
        return Symbol("length", 1, hint(ceil_div(extent, chunks)))

    def __str__(self) -> str:
        return f"in {self.chunks} chunks of {self.extent}:\n{textwrap.indent(str(self.body), '    ')}\n  of "


def loop_of(node: Node) -> StreamLoop | None:
    is_loop = isinstance(node.op, Call) and isinstance(node.op.target, StreamLoop)
    return node.op.target if is_loop else None  # type: ignore[attr-defined]


def stream(x: Tensor, dim: int, chunks: int, ranks_are_alike: bool = True) -> Tensor:
    return x.builder.tensor(Stream(dim, chunks, ranks_are_alike), [x], x.type)
