"""The disk cache of compiled kernels.

An entry is a checksum followed by its payload, written to a temporary file and renamed into place. So a reader
sees a whole entry or none, and one that is damaged all the same is rebuilt. The cache is only ever an optimisation:
if the folder cannot be read or written, kernels are compiled as if it were empty.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from meshfuse.version import VERSION

SIZE_LIMIT = 1 << 30
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_SUFFIX = ".kernel"
_PARTIAL_SUFFIX = ".partial"


def directory() -> Path:
    if chosen := os.environ.get("MESHFUSE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "meshfuse"


def fetch_or_build(source: str, target: str, build: Callable[[], bytes]) -> bytes:
    """The binary of `source` for `target`, which names the device and the compiler with its version and flags."""
    key = hashlib.sha256("\0".join((VERSION, target, source)).encode()).hexdigest()
    path = directory() / (key + _SUFFIX)
    payload = _read(path)
    if payload is None:
        payload = build()
        with contextlib.suppress(OSError):
            _write(path, payload)
            # Listing the folder is slow, so only one write in 256 does it.
            if key.startswith("00"):
                trim(SIZE_LIMIT)
    return payload


def entries() -> list[tuple[Path, os.stat_result]]:
    """Our files in the cache folder, least recently used first."""
    found = []
    for suffix in (_SUFFIX, _PARTIAL_SUFFIX):
        for path in directory().glob("*" + suffix):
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


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    if checksum != _checksum(path, payload):
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return payload


def _write(path: Path, payload: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=_PARTIAL_SUFFIX, delete=False) as partial:
        partial.write(_checksum(path, payload) + payload)
    os.replace(partial.name, path)
