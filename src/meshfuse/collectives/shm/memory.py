"""How a group's ranks come to map one file.

It is a `memfd`: it has no name to leave behind, and takes nothing from /dev/shm. Peers open it through /proc, which
only the same user may do.
"""

import contextlib
import ctypes
import io
import mmap
import os
import platform
from typing import NamedTuple

from meshfuse.collectives.shm.native import PROCESSORS
from meshfuse.collectives.team import Team, Unavailable

_NAME = "meshfuse"
_MFD_CLOEXEC = 1
# Some builds of Python, conda-forge's for one, lack `os.memfd_create`.
_libc = ctypes.CDLL(None, use_errno=True)


class Offer(NamedTuple):
    """Where a file is, and how to know it. The path names another file once its descriptor has been closed."""

    path: str
    device: int
    inode: int


def map_together(team: Team, nbytes: int) -> tuple[io.FileIO, mmap.mmap]:
    """Rank 0 makes the file, and every rank maps it. Raises `Unavailable` on all or on none."""
    machine = platform.machine()
    team.require("shm/processor", None if machine in PROCESSORS else f"the processor is {machine}")
    # In another namespace or under another user, rank 0's path would name some other file, or be closed to us.
    identities = team.exchange("shm/identity", [os.stat("/proc/self/ns/pid").st_ino, os.geteuid()])
    if any(identity != identities[0] for identity in identities):
        raise Unavailable("the ranks belong to different users or containers")

    with contextlib.ExitStack() as originals:
        with team.together("making the shared memory", OSError):
            offer = _offer(originals.enter_context(_create(nbytes))) if team.rank == 0 else None
        offer = Offer(*team.exchange("shm/offer", offer)[0])
        with team.together("mapping the shared memory", OSError):
            file = _open(offer)
            memory = mmap.mmap(file.fileno(), nbytes)
    return file, memory


def _create(nbytes: int) -> io.FileIO:
    descriptor = _libc.memfd_create(_NAME.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    file = io.FileIO(descriptor, "r+")
    os.fchmod(descriptor, 0o600)
    file.truncate(nbytes)
    return file


def _offer(file: io.FileIO) -> Offer:
    status = os.fstat(file.fileno())
    return Offer(f"/proc/{os.readlink('/proc/self')}/fd/{file.fileno()}", status.st_dev, status.st_ino)


def _open(offer: Offer) -> io.FileIO:
    """Open the file for writing, once it is known to be the one that was offered."""
    # O_PATH holds on to a file without opening it, so the file that is checked is the one that is opened.
    handle = os.open(offer.path, os.O_PATH)
    try:
        held, status = f"/proc/self/fd/{handle}", os.fstat(handle)
        is_ours = os.readlink(held).startswith(f"/memfd:{_NAME}")
        if not is_ours or (status.st_dev, status.st_ino) != (offer.device, offer.inode):
            raise OSError(f"{offer.path} is not the memory that the group's first rank made")
        return io.FileIO(held, "r+")
    finally:
        os.close(handle)
