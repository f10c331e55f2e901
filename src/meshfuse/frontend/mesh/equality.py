"""The check, in every call, that all ranks run the same program on the same replicated values.

Each rank sends one short row of integers before the program's first collective, where a difference could only hang or
give a wrong sum. On the CPU a hash of the row goes first, and the row itself only if the hashes differ.
"""

import hashlib
import weakref
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from meshfuse.errors import ShardingError
from meshfuse.frontend.mesh.checksums import checksum
from meshfuse.frontend.mesh.exchange import Exchange
from meshfuse.frontend.mesh.meshes import sharding_error
from meshfuse.frontend.torch_internals import assert_on_device, default_store, version_of

# The columns of a row. Each value is added to one of the columns after these, so that an error can name it.
_RANK, _HAS_FAILED, _PROGRAM, _FIRST_VALUE = range(4)
_COLUMNS = 32
_MODULUS = 1 << 63
_MOST_LISTED = 64  # so few elements, such as a step's tokens, are read faster than a kernel is called

_REMEDY = (
    "A plain tensor or a number counts as replicated, so it must be equal on all ranks. To give each rank its own "
    "batch, pass DTensor.from_local(batch, mesh, [Shard(0)])."
)


def digest_of(texts: Iterable[str]) -> int:
    return int.from_bytes(hashlib.sha256("\n".join(texts).encode()).digest()) % _MODULUS


class _Watched:
    """One plain tensor among a program's arguments. It is read again only if it may have changed."""

    def __init__(self, position: int) -> None:
        self.position, self.column = position, _column(position)
        self._tensor: Any = lambda: None
        self._state: tuple[int, int] | None = None
        self._checksum: Any = None

    def checksum_of(self, tensor: torch.Tensor) -> Any:
        """A Python integer, or for a tensor on a GPU, a tensor there."""
        version = version_of(tensor)
        state = None if version is None else (version, tensor.data_ptr())
        if state is None or state != self._state or self._tensor() is not tensor:
            self._checksum = self._read(tensor)
            self._tensor, self._state = weakref.ref(tensor), state
        return self._checksum

    def _read(self, tensor: torch.Tensor) -> Any:
        if not tensor.is_cpu:
            return checksum(tensor, self.position)
        if tensor.numel() <= _MOST_LISTED:
            return _checksum_of_text(tensor.tolist(), self.position)
        return checksum(tensor, self.position).item()


class EqualityCheck:
    def __init__(self, exchange: Exchange, digest: int, labels: Mapping[int, str], inputs: Sequence[Any]) -> None:
        """`labels` names the arguments that must be equal, by position. `inputs` are those of the traced call."""
        self._exchange, self._labels = exchange, labels
        tensors = {position: inputs[position] for position in labels if isinstance(inputs[position], torch.Tensor)}
        self._numbers = [position for position in labels if position not in tensors]
        self._on_host = [_Watched(position) for position, x in tensors.items() if x.device.type == "cpu"]
        self._on_device = [_Watched(position) for position, x in tensors.items() if x.device.type != "cpu"]
        self._watched = self._on_host + self._on_device
        self._device_columns: torch.Tensor | None = None
        self._blank = [exchange.rank, 0, digest] + [0] * (_COLUMNS - _FIRST_VALUE)
        self._has_passed = False

    def check(self, args: Sequence[Any]) -> None:
        """Raises on every rank if they differ. A GPU is waited for only in the first call, and later asserts."""
        exchange = self._exchange
        is_on_gpu = exchange.is_on_gpu
        if not exchange.has_peers or (is_on_gpu and torch.cuda.is_current_stream_capturing()):
            return
        if not is_on_gpu and exchange.is_same_everywhere(self._hash(args)):
            return
        row = self._row(args)
        rows = exchange.gather(row)
        if is_on_gpu and self._has_passed:
            are_equal = (rows[:, _HAS_FAILED:] == row[_HAS_FAILED:]).all()
            assert_on_device(are_equal, f"meshfuse: the ranks made different calls. {_REMEDY}")
            return
        listed = rows.tolist()
        if any(other[_HAS_FAILED:] != listed[0][_HAS_FAILED:] for other in listed):
            raise self._error(sorted(listed))
        self._has_passed = True

    def excuse(self, error: ShardingError) -> None:
        """In place of `check`: tell the others why this rank cannot make the call."""
        if self._exchange.has_peers:
            default_store().set(_failure_key(self._exchange.rank), str(error))
            if not self._exchange.is_on_gpu:
                self._exchange.is_same_everywhere(self._exchange.rank)  # which no other rank sends
            row = [*self._blank]
            row[_HAS_FAILED] = 1
            self._exchange.gather(torch.tensor(row, device=self._exchange.device))

    def _hash(self, args: Sequence[Any]) -> int:
        """The hash of a tuple of integers is the same in every process."""
        tensors = [int(watched.checksum_of(args[watched.position])) for watched in self._watched]
        numbers = [_checksum_of_text(args[position], position) for position in self._numbers]
        return hash((self._blank[_PROGRAM], *tensors, *numbers))

    def _row(self, args: Sequence[Any]) -> torch.Tensor:
        sums = [*self._blank]
        for position in self._numbers:
            sums[_column(position)] += _checksum_of_text(args[position], position)
        for watched in self._on_host:
            sums[watched.column] += watched.checksum_of(args[watched.position])
        row = torch.tensor([each % _MODULUS for each in sums], device="cpu")
        row = row.to(self._exchange.device, non_blocking=True)
        if self._on_device:
            if self._device_columns is None:
                self._device_columns = torch.tensor([each.column for each in self._on_device], device=row.device)
            checksums = [watched.checksum_of(args[watched.position]) for watched in self._on_device]
            row.index_add_(0, self._device_columns, torch.cat(checksums).to(row.device))
        return row

    def _error(self, rows: list[list[int]]) -> ShardingError:
        if failed := [row[_RANK] for row in rows if row[_HAS_FAILED]]:
            cause = default_store().get(_failure_key(failed[0])).decode()
            return ShardingError(f"ranks {failed} cannot make this call: {cause}")
        column = next(column for column in range(_PROGRAM, _COLUMNS) if len({row[column] for row in rows}) > 1)
        groups: dict[int, list[int]] = {}
        for row in rows:
            groups.setdefault(row[column], []).append(row[_RANK])
        sides = " against ".join(f"ranks {ranks}" for ranks in groups.values())
        if column == _PROGRAM:
            return sharding_error(
                f"the ranks compiled different programs: {sides}. Shapes, dtypes, placements, `requires_grad`, "
                "constants and Python values must be the same on all. MESHFUSE_DUMP=folder writes out each rank's."
            )
        names = " or ".join(label for position, label in self._labels.items() if _column(position) == column)
        return sharding_error(f"the ranks hold different values of {names}: {sides}. {_REMEDY}")


def _checksum_of_text(value: Any, salt: int) -> int:
    return zlib.crc32(repr(value).encode(), salt)


def _column(position: int) -> int:
    return _FIRST_VALUE + position % (_COLUMNS - _FIRST_VALUE)


def _failure_key(rank: int) -> str:
    return f"meshfuse/failed call/{rank}"
