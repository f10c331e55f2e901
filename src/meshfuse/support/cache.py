"""The disk cache of compiled kernels, graphs and traces.

An entry is a checksum followed by its payload, written to a temporary file and renamed into place. So a reader
sees a whole entry or none, and one that is damaged all the same is rebuilt. The cache is only ever an optimisation:
if the folder cannot be read or written, kernels are compiled as if it were empty.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from meshfuse.support.version import VERSION

SIZE_LIMIT = 1 << 30
ENTRIES_PER_SHELF = 8
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_BYTES_BETWEEN_TRIMS = SIZE_LIMIT // 128
# The folder may be one that holds the user's files too.
_OUR_FILE = re.compile(r"[0-9a-f]{64}\.kernel(\.\w+\.partial)?")


def directory() -> Path:
    if chosen := os.environ.get("MESHFUSE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "meshfuse"


def fetch_or_build(source: str, target: str, build: Callable[[], bytes]) -> bytes:
    """The binary of `source` for `target`, which names the device and the compiler with its version and flags."""
    payload = fetch(source, target)
    if payload is None:
        payload = build()
        put(source, target, payload)
    return payload


def fetch(source: str, target: str) -> bytes | None:
    path = _path(source, target)
    payload = _read(path)
    if payload is not None:
        _mark_used(path)
    return payload


def put(source: str, target: str, payload: bytes) -> None:
    _keep(_path(source, target), payload)


def keep_first(source: str, target: str, payload: bytes) -> bytes:
    """Stores `payload`, unless another process has stored one first. Returns the one that is kept."""
    with _locked():
        if (earlier := fetch(source, target)) is not None:
            return earlier
        put(source, target, payload)
    return payload


@contextlib.contextmanager
def _locked() -> Iterator[None]:
    """Keeps other processes out of such a block, if the folder's file system has locks."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            directory().mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(directory(), os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


class Shelf:
    """Several entries under one key, of which only their reader can tell which fits."""

    def __init__(self, key: str) -> None:
        self._paths = [_path(f"entry {number}", key) for number in range(ENTRIES_PER_SHELF)]
        self._free: list[Path] = []  # found empty or damaged

    def __iter__(self) -> Iterator[tuple[Path, bytes]]:
        """Each entry with its place, most recently used first."""
        for path in sorted(self._paths, key=_last_use, reverse=True):
            if (payload := _read(path)) is not None:
                yield path, payload
            else:
                self._free.append(path)

    def mark_used(self, place: Path) -> None:
        _mark_used(place)

    def add(self, payload: bytes) -> None:
        """On a full shelf, it takes the place of the least recently used."""
        _keep(self._free.pop(0) if self._free else min(self._paths, key=_last_use), payload)


def entries() -> list[tuple[Path, os.stat_result]]:
    """Our files in the cache folder, least recently used first."""
    found = []
    for path in directory().glob("*"):
        if _OUR_FILE.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # another process removed it
                found.append((path, path.stat()))
    return sorted(found, key=lambda entry: entry[1].st_mtime)


def trim(limit: int) -> None:
    """Remove the least recently used entries until the rest fit in `limit` bytes."""
    kept = 0
    for path, status in reversed(entries()):
        kept += status.st_size
        if kept >= limit:
            path.unlink(missing_ok=True)


def _path(source: str, target: str) -> Path:
    key = hashlib.sha256("\0".join((VERSION, target, source)).encode()).hexdigest()
    return directory() / f"{key}.kernel"


def _last_use(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0


def _mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return payload if checksum == _checksum(path, payload) else None


def _keep(path: Path, payload: bytes) -> None:
    with contextlib.suppress(OSError):
        _write(path, payload)
        # Listing the folder is slow, and processes share no count of what they wrote. So each write draws a lot,
        # with a chance that grows with its size.
        if int(path.stem, 16) % _BYTES_BETWEEN_TRIMS < len(payload):
            trim(SIZE_LIMIT)


def _write(path: Path, payload: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(prefix=f"{path.name}.", suffix=".partial", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(_checksum(path, payload) + payload)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)  # on a full disk, say
