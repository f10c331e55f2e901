"""A checksum of a tensor's values, computed on its device by a kernel of our own."""

import functools

import torch

from meshfuse.frontend.tracing.convention import Runner
from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.combiners import SUM
from meshfuse.graph.interpret import interpret
from meshfuse.graph.ir import Graph, Input, Output, TensorType, position
from meshfuse.graph.symbolic import Symbol
from meshfuse.pipeline import compile_graph
from meshfuse.targets import generates_for, installed_target

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
# Any large odd numbers would do.
_PLACE_MULTIPLIER, _MIXING_MULTIPLIER = 0x2545F4914F6CDD1D, 0x369DEA0F31A53F85


def checksum(x: torch.Tensor, salt: int) -> torch.Tensor:
    """One int64, which depends on the bits of each element and on its place, but not on the tensor's layout."""
    words = x.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(_WORDS[x.itemsize])
    return _program(words.dtype, words.device)([words, salt])[0]


@functools.cache
def _program(dtype: torch.dtype, device: torch.device) -> Runner:
    graph = _graph(dtype, device)
    return compile_graph(graph, installed_target).run if generates_for(device) else functools.partial(interpret, graph)


def _graph(dtype: torch.dtype, device: torch.device) -> Graph:
    builder, shape, salt = Builder(), (Symbol("count", hint=1 << 20),), Symbol("salt")
    words = builder.tensor(Input((1,), 0), (), TensorType(shape, dtype, device))
    builder.add(Input((), 1, salt), (), None)
    places = builder.iota(position(0, shape) + salt, shape, device)
    total = _mixed(words.to(torch.int64) + places * _PLACE_MULTIPLIER).reduce(SUM, [0]).stored()
    return builder.finish([Output(total.node, (1,))])


def _mixed(x: Tensor) -> Tensor:
    """Not linear, or else two changes could cancel, as two flipped signs would."""
    x = (x ^ (x >> 31)) * _MIXING_MULTIPLIER
    return x ^ (x >> 29)
