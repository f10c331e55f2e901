"""One CUDA graph, and the memory that it reads and writes.

A graph knows only addresses. Static arguments are used where they lie, and so are those that another graph lends, as
after a graph break. The others are copied into buffers.
Outputs are lent: they point into the graph's own memory, and it is not replayed while anyone still holds one.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from meshfuse.frontend.calling.cuda_graphs import device
from meshfuse.frontend.calling.cuda_graphs.plan import ReplayPlan
from meshfuse.frontend.torch_internals import copy_all, storage_id
from meshfuse.support.torch_runtime import count_users

# Kernels come in variants by whether their arguments are aligned to this many bytes.
ALIGNMENT = 16


@dataclass(frozen=True)
class _ArgumentView:
    """An output in the memory of an argument. It is made anew in each call, so that we keep no argument alive."""

    argument: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    byte_offset: int  # from the argument's first element

    def over(self, argument: torch.Tensor) -> torch.Tensor:
        offset = (_byte_offset(argument) + self.byte_offset) // self.dtype.itemsize
        if argument.dtype is self.dtype:
            return argument.as_strided(self.shape, self.strides, offset)
        return argument.new_empty(0, dtype=self.dtype).set_(
            argument.untyped_storage(), offset, self.shape, self.strides
        )


class _Loan:
    """Memory of the graph's that outputs point into."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage
        self._address = storage.data_ptr()
        self._our_uses = count_users(storage)

    def is_out(self) -> bool:
        # A borrower who resized the storage has taken it for good.
        return count_users(self._storage) > self._our_uses or self._storage.data_ptr() != self._address


_all_loans: weakref.WeakValueDictionary[int, _Loan] = weakref.WeakValueDictionary()  # by storage


def is_lent(tensor: torch.Tensor) -> bool:
    """Whether it is the output of a graph, and so likely to come at the same address again."""
    return storage_id(tensor) in _all_loans


class Recording:
    def __init__(
        self,
        run: Callable[[list[Any]], list[Any]],
        args: list[Any],
        plan: ReplayPlan,
        copied: Sequence[int],
        borrowed: Sequence[int],
    ) -> None:
        self._copied = copied
        self._borrowed = [(position, args[position].data_ptr()) for position in borrowed]
        self._buffers = [_buffer_like(args[position]) for position in copied]
        self._targets = [_as_copyable(buffer) for buffer in self._buffers]
        recorded = list(args)
        for position, buffer in zip(copied, self._buffers):
            recorded[position] = buffer
        self._replay, outputs = device.capture(functools.partial(run, list(recorded)), plan.device)

        self._outputs: list[Any] = [None] * len(outputs)  # with the ints and Nones in place
        self._arguments: list[tuple[int, int]] = []  # each of these three starts with a position among the outputs
        self._argument_views: list[tuple[int, _ArgumentView]] = []
        self._repeats: list[tuple[int, int]] = []
        self._results: dict[int, torch.Tensor] = {}
        self._saved: dict[int, torch.Tensor] = {}
        self._sort_outputs(outputs, recorded, plan)

        del outputs  # from here on, any further use of a storage is a borrower's
        self._loans = _loans([*self._results.values(), *self._saved.values()])
        _all_loans.update(self._loans)
        of_results = {storage_id(tensor) for tensor in self._results.values()}
        self._loans_to_autograd = [loan for key, loan in self._loans.items() if key not in of_results]

    def _sort_outputs(self, outputs: list[Any], recorded: list[Any], plan: ReplayPlan) -> None:
        by_identity = {id(recorded[position]): position for position in plan.tensors}
        by_storage: dict[int, list[int]] = {}
        for position in plan.tensors:
            by_storage.setdefault(storage_id(recorded[position]), []).append(position)
        first_position: dict[tuple[int, bool], int] = {}

        for position, output in enumerate(outputs):
            if not isinstance(output, torch.Tensor):
                self._outputs[position] = output
                continue
            is_result = position < plan.results
            first = first_position.setdefault((id(output), is_result), position)
            sharers = by_storage.get(storage_id(output), [])
            if first != position:
                self._repeats.append((position, first))
            elif not sharers or (sharers[0] in self._copied and not is_result):
                # A saved argument is lent from its buffer, so that the backward finds it at a fixed address.
                (self._results if is_result else self._saved)[position] = output.detach()
            elif id(output) in by_identity:
                self._arguments.append((position, by_identity[id(output)]))
            else:
                argument = _nearest_before(output, sharers, recorded)
                distance = _byte_offset(output) - _byte_offset(recorded[argument])
                view = _ArgumentView(argument, output.dtype, output.shape, output.stride(), distance)
                self._argument_views.append((position, view))

    def finds_its_arguments(self, args: list[Any]) -> bool:
        return all(args[position].data_ptr() == address for position, address in self._borrowed)

    def is_held(self) -> bool:
        return any(map(_Loan.is_out, self._loans.values()))

    def awaits_backward(self) -> bool:
        return any(map(_Loan.is_out, self._loans_to_autograd))

    def replay(self, args: list[Any], lend_results: bool) -> list[Any]:
        """Only when nothing is held, and with the static and borrowed arguments at their recorded addresses."""
        if self._copied:
            copy_all(self._targets, [_as_copyable(args[position]) for position in self._copied])
        self._replay()

        outputs = list(self._outputs)
        for position, tensor in self._saved.items():
            outputs[position] = tensor.detach()
        copies: dict[int, torch.UntypedStorage] = {}
        for position, tensor in self._results.items():
            outputs[position] = tensor.detach() if lend_results else _copy_out(tensor, copies)
        for position, argument in self._arguments:
            outputs[position] = args[argument]
        for position, view in self._argument_views:
            outputs[position] = view.over(args[view.argument])
        for position, first in self._repeats:
            outputs[position] = outputs[first]
        args.clear()
        return outputs


def _loans(tensors: list[torch.Tensor]) -> dict[int, _Loan]:
    return {storage_id(tensor): _Loan(tensor.untyped_storage()) for tensor in tensors}


def _byte_offset(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _nearest_before(view: torch.Tensor, sharers: list[int], args: list[Any]) -> int:
    """Of the arguments in one storage, such as parameters in a flat buffer, the one that `view` was taken from."""
    before = [position for position in sharers if _byte_offset(args[position]) <= _byte_offset(view)]
    return max(before or sharers, key=lambda position: _byte_offset(args[position]))


def _span(tensor: torch.Tensor) -> int:
    """How many elements lie from the first to the last."""
    if tensor.numel() == 0:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))


def _buffer_like(tensor: torch.Tensor) -> torch.Tensor:
    """With the same misalignment too, so that the capture needs no kernel that the warm-up did not load."""
    offset = tensor.data_ptr() % ALIGNMENT // tensor.element_size()
    with torch.inference_mode(False):
        memory = torch.empty(offset + _span(tensor), dtype=tensor.dtype, device=tensor.device)
        return memory.as_strided(tensor.shape, tensor.stride(), offset).detach()


def _as_copyable(tensor: torch.Tensor) -> torch.Tensor:
    """Elements may overlap, as in an expanded tensor, and `copy_` refuses to write those."""
    return tensor if tensor.is_contiguous() else tensor.as_strided((_span(tensor),), (1,))


def _copy_out(tensor: torch.Tensor, copies: dict[int, torch.UntypedStorage]) -> torch.Tensor:
    """Whole storages are copied, each once, so that results keep their strides and share memory as they did."""
    key = storage_id(tensor)
    if key not in copies:
        copies[key] = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(copies[key], tensor.storage_offset(), tensor.shape, tensor.stride())
