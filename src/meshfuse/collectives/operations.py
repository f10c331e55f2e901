"""torch.distributed's calls, with their lists, options and strided tensors, expressed on a `Transport`.

Each function takes the arguments of the `ProcessGroup` method that it serves, and returns the tensors it wrote.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshfuse.collectives.call import OPS
from meshfuse.collectives.transport import Transport

Tensors = list[Tensor]

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_OP_NAMES = {getattr(dist.ReduceOp, op.upper()): op for op in OPS}


def all_reduce(transport: Transport, tensors: Tensors, options: Any) -> Tensors:
    for tensor in tensors:
        with _updating(tensor) as target:
            transport.all_reduce(target, *_operand(target, options))
    return tensors


def reduce(transport: Transport, tensors: Tensors, options: Any) -> Tensors:
    with _updating(_single(tensors)) as target:
        transport.reduce(target, *_operand(target, options), options.rootRank)
    return tensors


def broadcast(transport: Transport, tensors: Tensors, options: Any) -> Tensors:
    if transport.rank == options.rootRank:
        transport.broadcast(dense(_single(tensors)), options.rootRank)
    else:
        with _updating(_single(tensors)) as target:
            transport.broadcast(target, options.rootRank)
    return tensors


def all_gather_single(transport: Transport, output: Tensor, input: Tensor, options: Any) -> Tensors:
    with _updating(output) as target:
        transport.all_gather(target, dense(input))
    return [output]


def all_gather_coalesced(transport: Transport, outputs: Tensors, inputs: Tensors, options: Any) -> Tensors:
    for output, input in zip(outputs, inputs, strict=True):
        all_gather_single(transport, output, input, options)
    return outputs


def all_gather(transport: Transport, output_lists: list[Tensors], inputs: Tensors, options: Any) -> Tensors:
    outputs, input = _one_per_rank(transport, _single(output_lists)), dense(_single(inputs))
    whole = _empty_whole(outputs, input)
    if _are_even(outputs):
        transport.all_gather(whole, input)
    else:
        copies = input.view(-1).repeat(transport.size)
        transport.all_to_all_uneven(whole, copies, _counts(outputs), [input.numel()] * transport.size)
    return _unpack(outputs, whole)


def reduce_scatter_single(transport: Transport, output: Tensor, input: Tensor, options: Any) -> Tensors:
    with _updating(output) as target:
        transport.reduce_scatter(target, *_operand(dense(input), options))
    return [output]


def reduce_scatter_coalesced(transport: Transport, outputs: Tensors, inputs: Tensors, options: Any) -> Tensors:
    for output, input in zip(outputs, inputs, strict=True):
        reduce_scatter_single(transport, output, input, options)
    return outputs


def reduce_scatter(transport: Transport, outputs: Tensors, input_lists: list[Tensors], options: Any) -> Tensors:
    output, inputs = _single(outputs), _one_per_rank(transport, _single(input_lists))
    if _are_even(inputs):
        return reduce_scatter_single(transport, output, _pack(inputs, output), options)
    with _updating(output) as target:
        for root, input in enumerate(map(dense, inputs)):
            transport.reduce(target if root == transport.rank else input, *_operand(input, options), root)
    return outputs


def gather_single(transport: Transport, output: Tensor, input: Tensor, options: Any) -> Tensors:
    with _updating(output) as target:
        transport.gather(target, dense(input), options.rootRank)
    return [output]


def gather(transport: Transport, output_lists: list[Tensors], inputs: Tensors, options: Any) -> Tensors:
    input = dense(_single(inputs))
    outputs = _one_per_rank(transport, _single(output_lists)) if transport.rank == options.rootRank else []
    _check_even(outputs)
    whole = _empty_whole(outputs, input)
    transport.gather(whole, input, options.rootRank)
    return _unpack(outputs, whole) if outputs else []


def scatter(transport: Transport, outputs: Tensors, input_lists: list[Tensors], options: Any) -> Tensors:
    with _updating(_single(outputs)) as target:
        whole = target
        if transport.rank == options.rootRank:
            inputs = _one_per_rank(transport, _single(input_lists))
            _check_even(inputs)
            whole = _pack(inputs, target)
        transport.scatter(target, whole, options.rootRank)
    return outputs


def all_to_all_single(
    transport: Transport, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], options: Any
) -> Tensors:
    with _updating(output) as target:
        # Comparing split sizes would stall a CUDA stream. On the CPU it lets only some of the ranks give them.
        if input.is_cuda and not output_rows and not input_rows:
            transport.all_to_all(target, dense(input))
        else:
            counts = _row_counts(transport, output, output_rows), _row_counts(transport, input, input_rows)
            transport.all_to_all_uneven(target, dense(input), *counts)
    return [output]


def all_to_all(transport: Transport, outputs: Tensors, inputs: Tensors, options: Any) -> Tensors:
    whole = _empty_whole(_one_per_rank(transport, outputs), inputs[0])
    transport.all_to_all_uneven(whole, _pack(inputs, whole), _counts(outputs), _counts(inputs))
    return _unpack(outputs, whole)


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor's values are simply the bytes at its address."""
    if type(tensor) not in _PLAIN_TYPES or tensor.layout is not torch.strided:
        return False
    # FSDP frees the storage under tensors that it keeps.
    if not tensor.untyped_storage().nbytes() and tensor.numel():
        raise ValueError("the tensor's storage has been freed")
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def dense(tensor: Tensor) -> Tensor:
    if is_dense(tensor):
        return tensor
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    with torch.no_grad():
        copy.copy_(tensor)
    return copy


@contextlib.contextmanager
def _updating(tensor: Tensor) -> Iterator[Tensor]:
    """A dense stand-in, whose final values the tensor takes."""
    stand_in = dense(tensor)
    yield stand_in
    if stand_in is not tensor:
        tensor.copy_(stand_in)


def _operand(tensor: Tensor, options: Any) -> tuple[Tensor, str]:
    """What this rank contributes to a reduction, and the reduction's name."""
    op = options.reduceOp
    if op == dist.ReduceOp.PREMUL_SUM:
        _, factor = op.__getstate__()  # torch 2.11 has no other way to read it
        return (tensor * factor).to(tensor.dtype), "sum"
    return tensor, _OP_NAMES[op.op]


def _single(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"expected one tensor, or one list of them, for each process, but got {len(items)}")
    return items[0]


def _one_per_rank(transport: Transport, tensors: Tensors) -> Tensors:
    if len(tensors) != transport.size:
        raise ValueError(f"expected a list of {transport.size} tensors, one for each rank, but got {len(tensors)}")
    return tensors


def _counts(tensors: Tensors) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _are_even(tensors: Tensors) -> bool:
    return len(set(_counts(tensors))) <= 1


def _check_even(tensors: Tensors) -> None:
    if not _are_even(tensors):
        raise ValueError(f"the tensors in the list must have equally many elements, but have {_counts(tensors)}")


def _check_dtypes(tensors: Tensors, like: Tensor) -> None:
    if any(tensor.dtype != like.dtype for tensor in tensors):
        raise ValueError(f"expected tensors of {like.dtype}, but got {[tensor.dtype for tensor in tensors]}")


def _row_counts(transport: Transport, tensor: Tensor, rows: list[int]) -> list[int]:
    if not rows and len(tensor) % transport.size:
        raise ValueError(f"all_to_all cannot split {len(tensor)} rows evenly over {transport.size} ranks")
    rows = rows or [len(tensor) // transport.size] * transport.size
    return [count * math.prod(tensor.shape[1:]) for count in rows]


def _empty_whole(parts: Tensors, like: Tensor) -> Tensor:
    _check_dtypes(parts, like)
    return torch.empty(sum(_counts(parts)), dtype=like.dtype, device=like.device)


def _pack(parts: Tensors, like: Tensor) -> Tensor:
    _check_dtypes(parts, like)
    return torch.cat([dense(part).view(-1) for part in parts])


def _unpack(parts: Tensors, whole: Tensor) -> Tensors:
    for part, values in zip(parts, whole.split(_counts(parts))):
        part.copy_(values.view(part.shape))
    return parts
