"""The ops that `shard` and `stream` leave in a trace, their gradients, and their nodes in the graph.

Each is the identity. They count as views, so that memory goes to their operand and no copy is made.
"""

from typing import Any

import torch

from meshfuse.frontend.aten.rules import Site, lowers
from meshfuse.graph.builder import Tensor
from meshfuse.graph.ir import Stream
from meshfuse.sharding.joint import Annotation

_library = torch.library.Library("meshfuse", "FRAGMENT")


def _identity(name: str, parameters: str = "") -> Any:
    _library.define(f"{name}(Tensor x{parameters}) -> Tensor")
    _library.impl(name, lambda x, *_: x.clone(), "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"meshfuse::{name}", lambda x, *_: x.new_empty_strided(x.shape, x.stride()), lib=_library
    )
    return getattr(torch.ops.meshfuse, name).default


def _differentiate(op: Any, gradient: Any) -> None:
    def keep_arguments(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.arguments = inputs[1:]

    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        return gradient(grad, *ctx.arguments), *[None] * len(ctx.arguments)

    torch.library.register_autograd(op, backward, setup_context=keep_arguments, lib=_library)


stream = _identity("stream", ", int dim, int chunks")
shard = _identity("shard", ", int number")
shard_gradient = _identity("shard_gradient", ", int number")
# Every result on a mesh passes through this, so that AOTAutograd takes none for an alias and differentiates them all.
result = _identity("result")

_differentiate(stream, stream)
_differentiate(shard, shard_gradient)
_differentiate(result, lambda grad: grad)


@lowers(stream, is_view=True)
def lower_stream(site: Site, x: Tensor, dim: int, chunks: int) -> Tensor:
    return site.builder.tensor(Stream(dim, chunks), [x], x.type)


@lowers(shard, is_view=True)
def lower_shard(site: Site, x: Tensor, number: int) -> Tensor:
    return site.builder.tensor(Annotation(number), [x], x.type)


@lowers(shard_gradient, is_view=True)
def lower_shard_gradient(site: Site, x: Tensor, number: int) -> Tensor:
    return site.builder.tensor(Annotation(number, is_gradient=True), [x], x.type)


@lowers(result, is_view=True)
def lower_result(site: Site, x: Tensor) -> Tensor:
    return x
