"""Made-up arguments on which a kernel can be timed, without touching a tensor or a random state of the user's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from meshfuse.graph.symbolic import bounds, ceil_div, hint
from meshfuse.kernel.ir import Kernel, Launchable, extent_of
from meshfuse.kernel.scalars import FALSE, Buffer, Checked, Load, LookedUp, Rewriter, Scalar, looked_up_in, walk
from meshfuse.kernel.scopes import Kind
from meshfuse.kernel.specialize import with_sizes
from meshfuse.targets.target import Target, Variant

_FEWEST_ELEMENTS = 1 << 12  # a smaller kernel takes the time of a launch, whatever its schedule
_SPARSEST = 64  # elements of a buffer for each that a kernel visits; beyond it, making the data is not worth while
_PATTERN = 1 << 16  # random elements, which a longer buffer repeats
_MARGIN = 256  # elements on both sides of a buffer, which keep it aligned and cover a vector that overhangs it
_FILLED = 0.75  # of the longest axis, for an integer such as the position in a cache of keys


@dataclass(frozen=True)
class _Contents:
    """What one buffer must hold."""

    dtype: torch.dtype
    before: int  # elements, ahead of its address
    length: int
    integers: range  # that are drawn from, unless it holds floats

    @property
    def shape(self) -> tuple[int, int]:
        """Of its bytes, with one pattern to a row."""
        pattern = min(self.before + self.length, _PATTERN)
        return ceil_div(self.before + self.length, pattern), pattern * self.dtype.itemsize

    def pattern(self, generator: torch.Generator) -> torch.Tensor:
        """Floats are positive and near 1, so that few functions of them take a slow path."""
        count = self.shape[1] // self.dtype.itemsize
        if self.dtype.is_floating_point:
            values = torch.rand(count, generator=generator, dtype=torch.float32, device="cpu") + 0.25
        else:
            values = torch.randint(self.integers.start, self.integers.stop, (count,), generator=generator, device="cpu")
        return values.to(self.dtype).view(torch.uint8)


class ScratchData:
    """The arguments of one kernel, for one list of sizes."""

    def __init__(self, kernel: Launchable, sizes: Sequence[int]) -> None:
        self._buffers = kernel.buffers
        self._parts = [part.rewritten(with_sizes(part, dict(zip(kernel.symbols, sizes)))) for part in kernel.parts]
        self._accesses = [access for part in self._parts for access in part.accesses]
        self._lookups = [leaf for part in self._parts for index in part.indices for leaf in looked_up_in(index)]

    @property
    def is_meaningful(self) -> bool:
        """Whether made-up data is safe for the kernel, and says something about its speed."""
        if any(map(_follows_its_data, self._parts)) or not all(map(_is_safe, self._lookups)):
            return False
        if not all(isinstance(end, int) for access in self._accesses for end in bounds(access.offset)):
            return False
        elements = sum(hint(extent_of((*part.axes, *part.inner_axes))) for part in self._parts)
        longest = max(self._contents(buffer).length for buffer in self._buffers)
        return elements >= _FEWEST_ELEMENTS and longest <= _SPARSEST * elements

    @property
    def nbytes(self) -> int:
        return sum(rows * row_bytes for rows, row_bytes in (self._contents(buffer).shape for buffer in self._buffers))

    def make(self, target: Target) -> tuple[list[Any], list[torch.Tensor]]:
        """The arguments of a launch, and the tensors that own their memory."""
        generator = torch.Generator("cpu").manual_seed(0)
        arguments: list[Any] = []
        owners = []
        for buffer in self._buffers:
            contents = self._contents(buffer)
            if buffer.by_value:
                arguments.append(1.0 if buffer.dtype.is_floating_point else contents.integers[-1])
                continue
            rows, row_bytes = contents.shape
            owners.append(memory := target.allocate(rows * row_bytes))
            memory.view(rows, row_bytes).copy_(contents.pattern(generator).to(memory.device))
            arguments.append(memory.data_ptr() + contents.before * buffer.dtype.itemsize)
        return arguments, owners

    def _contents(self, buffer: Buffer) -> _Contents:
        offsets = [access.offset for access in self._accesses if access.buffer == buffer]
        ends = [0, *(end for offset in offsets for end in bounds(offset) if isinstance(end, int))]
        before = ceil_div(-min(ends), _MARGIN) * _MARGIN + _MARGIN
        return _Contents(buffer.dtype, before, max(ends) + _MARGIN, self._integers(buffer))

    def _integers(self, buffer: Buffer) -> range:
        """Zeros would flatter: every gather would hit one row, and attention would skip all tokens but one."""
        if buffer.dtype == torch.bool:
            return range(2)
        if extents := [hint(leaf.extent) for leaf in self._lookups if buffer in _buffers_in([leaf.value])]:
            return range(max(min(extents), 1))
        if buffer.dtype.itemsize < 4:  # such as quantised weights
            return range(128)
        position = int(_FILLED * max((hint(axis.extent) for part in self._parts for axis in part.axes), default=1))
        return range(position, position + 1)


def without_checks(variant: Variant) -> Variant:
    """The same launches, which go on where made-up data fails a check. On a GPU a failure would end the process."""

    def disarmed(scalar: Scalar) -> Scalar:
        if isinstance(scalar, Checked):
            return Checked(scalar.value, scalar.valid, scalar.instead, FALSE, scalar.message)
        return scalar

    def unchecked(kernel: Kernel) -> Kernel:
        has_checks = any(isinstance(scalar, Checked) for scalar in kernel.scalars)
        return kernel.rewritten(Rewriter(replace=disarmed)) if has_checks else kernel

    return replace(variant, launches=tuple((unchecked(kernel), schedule) for kernel, schedule in variant.launches))


def _follows_its_data(kernel: Kernel) -> bool:
    """Whether its data says how much work there is, and where."""
    return kernel.kind in (Kind.SEGMENTS, Kind.ACCUMULATION) or any(each.ends for each in kernel.contractions)


def _is_safe(lookup: LookedUp) -> bool:
    """Whether it is in range for any data. A checked index is replaced where it is not."""
    return hint(lookup.extent) > 0 and (isinstance(lookup.value, Checked) or not _buffers_in([lookup.value]))


def _buffers_in(scalars: Iterable[Scalar]) -> set[Buffer]:
    return {scalar.buffer for scalar in walk(scalars) if isinstance(scalar, Load)}
