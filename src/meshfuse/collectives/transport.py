"""The collective algorithms, written once for shared memory and for CUDA peer memory."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from meshfuse.collectives.call import NO_COUNT, Call, describe, encode
from meshfuse.collectives.reductions import FLOAT8S, reduction_for
from meshfuse.collectives.team import Team
from meshfuse.collectives.window import NOTHING, Piece, Window
from meshfuse.errors import CollectiveError
from meshfuse.support.log import TRACE, logger

_ALIGNMENT = 64
_MOST_CACHED_VIEWS = 1024


class Transport:
    """Collectives on contiguous tensors, of which only the dtype and the number of elements matter.

    Outputs come first, and may be the input, or on a gather or scatter this rank's part of the whole. Ranks and
    roots count within the group. On the CPU a call returns when it is done; on CUDA it is ordered on the current
    stream. `op` is one of sum, avg, product, min, max, band, bor and bxor.
    """

    def __init__(self, team: Team, window: Window) -> None:
        self.rank = team.rank
        self.size = team.size
        self.show_limit = window.show_limit
        self.one_step_limit = window.publish_limit if team.size <= 2 else window.one_shot_limit
        self.window = window
        self._team = team
        self._device_index = -1 if window.device.type == "cpu" else window.device.index
        self._is_traced = logger.isEnabledFor(TRACE)
        self._kernel = functools.cache(lambda dtype, op: window.compile(reduction_for(dtype, op)))
        self._sums: dict[torch.dtype, tuple[int, Any]] = {}  # the code of the call, and its kernel
        self._views: dict[tuple[int, torch.dtype, torch.Size], tuple[Tensor, ...]] = {}

    def all_reduce(self, output: Tensor, input: Tensor, op: str = "sum") -> None:
        call = self._begin("all_reduce", input, op)
        if output is not input:
            self._check_like(output, input, input.numel())
        _widening(self._all_reduce, call, output, input, op)

    def _all_reduce(self, call: Call, output: Tensor, input: Tensor, op: str) -> None:
        kernel = self._kernel(input.dtype, op)
        source, target = input.data_ptr(), output.data_ptr()
        total = input.nbytes

        with self.window as window:
            if total <= self.one_step_limit:
                window.publish(call, source, total)
                window.combine(kernel, target, source, total)
            elif self.size <= 2:  # where slicing would move no fewer bytes
                for offset, nbytes in _chunks(total, window.publish_limit):
                    window.publish(call, source + offset, nbytes)
                    window.combine(kernel, target + offset, source + offset, nbytes)
            else:
                self._all_reduce_in_slices(call, kernel, target, source, total)

    def sum_in_place(self, tensor: Tensor) -> None:
        """`all_reduce` for a tensor that the caller has checked. On a small one the checks are a third of the time."""
        nbytes, known = tensor.nbytes, self._sums.get(tensor.dtype)
        if known is None or nbytes > self.one_step_limit:
            self.all_reduce(tensor, tensor)
            if tensor.dtype not in FLOAT8S and not self._is_traced:
                self._sums[tensor.dtype] = encode("all_reduce", tensor.dtype, "sum"), self._kernel(tensor.dtype, "sum")
            return
        (code, kernel), address = known, tensor.data_ptr()
        with self.window as window:
            window.publish((code, tensor.numel()), address, nbytes)
            window.combine(kernel, address, address, nbytes)

    def reduce(self, output: Tensor, input: Tensor, op: str, root: int) -> None:
        """Only the root's output is written."""
        call = self._begin("reduce", input, op, root)
        self._check_like(output, input, input.numel())
        _widening(functools.partial(self._reduce, root=root), call, output, input, op)

    def _reduce(self, call: Call, output: Tensor, input: Tensor, op: str, root: int) -> None:
        kernel = self._kernel(input.dtype, op)
        source, target = input.data_ptr(), output.data_ptr()

        with self.window as window:
            for offset, nbytes in _chunks(input.nbytes, window.deal_limit):
                window.deal(call, self._only(root, NOTHING if self.rank == root else (source + offset, nbytes)))
                if self.rank == root:
                    window.combine(kernel, target + offset, source + offset, nbytes)

    def reduce_scatter(self, output: Tensor, input: Tensor, op: str = "sum") -> None:
        call = self._begin("reduce_scatter", input, op)
        self._check_addressable(output)
        self._check_like(input, output, output.numel() * self.size)
        _widening(self._reduce_scatter, call, output, input, op)

    def _reduce_scatter(self, call: Call, output: Tensor, input: Tensor, op: str) -> None:
        kernel = self._kernel(input.dtype, op)
        source, target, part = input.data_ptr(), output.data_ptr(), output.nbytes

        with self.window as window:
            for offset, nbytes in _chunks(part, window.deal_limit):
                window.deal(call, self._for_others(source, self._parts(offset, part, nbytes)))
                window.combine(kernel, target + offset, source + self.rank * part + offset, nbytes)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        call = self._begin("broadcast", tensor, root=root)
        address = tensor.data_ptr()

        with self.window as window:
            for offset, nbytes in _chunks(tensor.nbytes, window.publish_limit):
                if self.rank == root:
                    window.publish(call, address + offset, nbytes)
                else:
                    window.publish(call, *NOTHING)
                    window.collect(self._only(root, (address + offset, nbytes)))

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        call = self._begin("all_gather", input)
        self._check_like(output, input, input.numel() * self.size)
        with self.window:
            self._all_gather(call, output, input)

    def prepare_all_gather(self, output: Tensor, input: Tensor) -> Callable[[], None]:
        """An `all_gather` of one step, to repeat on tensors that the caller keeps. They are checked only now."""
        call = self._begin("all_gather", input)
        self._check_like(output, input, input.numel() * self.size)
        assert input.nbytes <= self.window.publish_limit
        window, source, nbytes = self.window, input.data_ptr(), input.nbytes
        parts = self._parts(output.data_ptr(), nbytes, nbytes)

        def run() -> None:
            with window:
                window.publish(call, source, nbytes)
                window.collect(parts)

        return run

    def gather(self, output: Tensor, input: Tensor, root: int) -> None:
        """Only the root's output is looked at."""
        call = self._begin("gather", input, root=root)
        arriving = [NOTHING] * self.size
        if self.rank == root:
            self._check_like(output, input, input.numel() * self.size)
            arriving = self._parts(output.data_ptr(), input.nbytes, input.nbytes)
        with self.window:
            self._exchange(call, arriving, self._only(root, (input.data_ptr(), input.nbytes)), input.nbytes)

    def scatter(self, output: Tensor, input: Tensor, root: int) -> None:
        """Only the root's input is looked at."""
        call = self._begin("scatter", output, root=root)
        leaving = [NOTHING] * self.size
        if self.rank == root:
            self._check_like(input, output, output.numel() * self.size)
            leaving = self._parts(input.data_ptr(), output.nbytes, output.nbytes)
        with self.window:
            self._exchange(call, self._only(root, (output.data_ptr(), output.nbytes)), leaving, output.nbytes)

    def all_to_all(self, output: Tensor, input: Tensor) -> None:
        """Part i of the input goes to rank i, and part i of the output comes from it."""
        call = self._begin("all_to_all", input)
        self._check_like(output, input, input.numel())
        if input.numel() % self.size:
            raise ValueError(f"all_to_all cannot split {input.numel()} elements evenly over {self.size} ranks")
        part = input.nbytes // self.size
        arriving, leaving = self._parts(output.data_ptr(), part, part), self._parts(input.data_ptr(), part, part)
        with self.window:
            self._exchange(call, arriving, leaving, part)

    def all_to_all_uneven(
        self, output: Tensor, input: Tensor, output_counts: Sequence[int], input_counts: Sequence[int]
    ) -> None:
        """The counts are in elements. Ranks first compare them, which on CUDA makes the host wait for the stream."""
        code, _ = self._begin("all_to_all", input)
        call = code, NO_COUNT
        for tensor, counts in ((output, output_counts), (input, input_counts)):
            if len(counts) != self.size or min(counts) < 0:
                raise ValueError(f"all_to_all needs {self.size} split sizes, none negative, but got {list(counts)}")
            self._check_like(tensor, input, sum(counts))
        if output.data_ptr() == input.data_ptr():
            input = input.clone()  # parts of different sizes would overwrite each other
        own_counts = input.new_tensor([input_counts, output_counts], dtype=torch.int64)
        all_counts = own_counts.new_empty(self.size, 2, self.size)

        with self.window:
            self._all_gather(call, all_counts, own_counts)
            sent, expected = all_counts.transpose(0, 1).tolist()
            self.window.check()
            self._compare_counts(sent, expected)
            longest = max(map(max, sent)) * input.itemsize
            self._exchange(call, _split(output, output_counts), _split(input, input_counts), longest)

    def barrier(self, timeout: float | None = None) -> None:
        """`timeout`, in seconds, replaces the group's."""
        with self.window as window:
            window.timeout = timeout
            window.publish((encode("barrier"), NO_COUNT), *NOTHING)
            window.timeout = None

    def show(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """Every rank's `tensor` in rank order, as views of the window, aligned to 64 bytes.

        They are for reading only, and are valid until this rank's next collective on the group. Up to
        `one_step_limit` bytes this is the first half of a summing `all_reduce`, which a peer may call instead.
        """
        nbytes = tensor.nbytes
        is_half_a_sum = nbytes <= self.one_step_limit and tensor.dtype not in FLOAT8S
        call = self._begin("all_reduce", tensor, "sum") if is_half_a_sum else self._begin("show", tensor)
        if nbytes > self.show_limit:
            raise ValueError(f"show takes at most {self.show_limit} bytes, but the tensor has {nbytes}")
        with self.window as window:
            window.publish(call, tensor.data_ptr(), nbytes)
            slots = window.published()
            if window.has_graphs:  # a collective on another stream would not wait for the caller to read the window
                slots = torch.stack([slot[: _round_up(nbytes, _ALIGNMENT)] for slot in slots]).unbind()
                return _viewed_like(tensor, slots)

        key = id(slots), tensor.dtype, tensor.shape
        views = self._views.get(key)
        if views is None:
            if len(self._views) >= _MOST_CACHED_VIEWS:
                self._views.clear()
            views = self._views[key] = _viewed_like(tensor, slots)
        return views

    def _all_reduce_in_slices(self, call: Call, kernel: Any, target: int, source: int, total: int) -> None:
        """Each rank reduces one slice and then collects the others. The bits are those of reducing everything."""
        window = self.window
        for offset, nbytes in _chunks(total, window.deal_limit * self.size):
            width = _round_up(nbytes, self.size * _ALIGNMENT) // self.size
            slices = [_clip((offset, nbytes), rank * width, width) for rank in range(self.size)]
            start, length = slices[self.rank]
            window.deal(call, self._for_others(source, slices))
            window.combine(kernel, target + start, source + start, length)
            window.publish(call, target + start, length)
            window.collect(self._for_others(target, slices))

    def _all_gather(self, call: Call, output: Tensor, input: Tensor) -> None:
        source, target, part = input.data_ptr(), output.data_ptr(), input.nbytes
        for offset, nbytes in _chunks(part, self.window.publish_limit):
            self.window.publish(call, source + offset, nbytes)
            self.window.collect(self._parts(target + offset, part, nbytes))

    def _exchange(self, call: Call, arriving: list[Piece], leaving: list[Piece], longest: int) -> None:
        """`longest` is the longest piece on any rank, so that all take the same number of steps."""
        for offset, nbytes in _chunks(longest, self.window.deal_limit):
            self.window.deal(call, [_clip(piece, offset, nbytes) for piece in leaving])
            self.window.collect([_clip(piece, offset, nbytes) for piece in arriving])

    def _begin(self, kind: str, tensor: Tensor, op: str | None = None, root: int | None = None) -> Call:
        self._check_addressable(tensor)
        if root is not None and not 0 <= root < self.size:
            raise ValueError(f"{kind} has root {root}, in a group of {self.size} ranks")
        call = encode(kind, tensor.dtype, op, root), tensor.numel()
        if self._is_traced:
            logger.log(TRACE, "group %s: %s on %s", self._team.name, describe(call), self.window.name)
        return call

    def _check_addressable(self, tensor: Tensor) -> None:
        if tensor.get_device() != self._device_index:
            raise ValueError(f"this group works on {self.window.device}, but got a tensor on {tensor.device}")
        if not tensor.is_contiguous():
            raise ValueError(f"expected a contiguous tensor, but got shape {tensor.shape}, strides {tensor.stride()}")

    def _check_like(self, tensor: Tensor, other: Tensor, count: int) -> None:
        self._check_addressable(tensor)
        if tensor.dtype != other.dtype or tensor.numel() != count:
            raise ValueError(
                f"expected a tensor with {count} elements of {other.dtype} for this collective of {self.size} ranks, "
                f"but got {tensor.numel()} of {tensor.dtype}"
            )

    def _compare_counts(self, sent: list[list[int]], expected: list[list[int]]) -> None:
        names = self._team.global_ranks
        conflicts = [
            f"  rank {names[sender]} sends {count} elements to rank {names[receiver]}, "
            f"which expects {expected[receiver][sender]}"
            for sender, counts in enumerate(sent)
            for receiver, count in enumerate(counts)
            if count != expected[receiver][sender]
        ]
        if conflicts:
            raise CollectiveError("\n".join(["ranks disagree about the split sizes of all_to_all:", *conflicts]))

    def _parts(self, start: int, stride: int, nbytes: int) -> list[Piece]:
        return [(start + rank * stride, nbytes) for rank in range(self.size)]

    def _only(self, chosen: int, piece: Piece) -> list[Piece]:
        return [piece if rank == chosen else NOTHING for rank in range(self.size)]

    def _for_others(self, base: int, slices: list[Piece]) -> list[Piece]:
        pieces = [(base + start, nbytes) for start, nbytes in slices]
        pieces[self.rank] = NOTHING
        return pieces


def _chunks(total: int, limit: int) -> list[Piece]:
    """Offsets and lengths. An empty tensor still takes one step, in which the ranks compare their calls."""
    return [(offset, min(limit, total - offset)) for offset in range(0, total or 1, limit)]


def _clip(piece: Piece, offset: int, limit: int) -> Piece:
    start, nbytes = piece
    return start + offset, max(0, min(limit, nbytes - offset))


def _split(tensor: Tensor, counts: Sequence[int]) -> list[Piece]:
    lengths = [count * tensor.itemsize for count in counts]
    return list(zip(accumulate(lengths, initial=tensor.data_ptr()), lengths))


def _viewed_like(tensor: Tensor, slots: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(slot[: tensor.nbytes].view(tensor.dtype).view(tensor.shape) for slot in slots)


def _round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def _widening(reduction: Callable[..., None], call: Call, output: Tensor, input: Tensor, op: str) -> None:
    """Run a reduction. Float8 travels as float32, while `call` still names the dtype that the ranks must compare."""
    if input.dtype not in FLOAT8S:
        reduction(call, output, input, op)
        return
    wide = output.float()
    reduction(call, wide, input.float(), op)
    output.copy_(wide)
