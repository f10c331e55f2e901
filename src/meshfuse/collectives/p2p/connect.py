"""Sets up P2P and proves that it works, since drivers advertise peer access that then hangs or loses writes."""

import contextlib

import torch

from meshfuse.collectives.p2p.gpu import Gpu
from meshfuse.collectives.p2p.kernels import MOST_RANKS
from meshfuse.collectives.p2p.window import PeerWindow
from meshfuse.collectives.shm.segment import Segment
from meshfuse.collectives.team import Team, Unavailable
from meshfuse.collectives.transport import Transport

_SELF_TEST_SECONDS = 10
_SELF_TEST_ELEMENTS = 1 << 16


def connect(team: Team, device: torch.device, segment: Segment | None) -> Transport:
    """Raises `Unavailable` on every rank or on none."""
    if team.size > MOST_RANKS:
        raise Unavailable(f"P2P serves at most {MOST_RANKS} ranks")
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    is_old = torch.cuda.get_device_capability(device) < (8, 0)
    team.require("p2p/architecture", "the GPU is older than sm_80" if is_old else None)

    # The driver, NVRTC and our own kernels all raise RuntimeError.
    with contextlib.ExitStack() as undo:
        with team.together("allocating the window", RuntimeError):
            window = PeerWindow(team, Gpu(device))
            undo.callback(window.close)
            exported = window.export()
        exports = team.exchange("p2p/handle", exported.hex())
        with team.together("mapping the peers' windows", RuntimeError):
            window.attach([bytes.fromhex(theirs) for theirs in exports])
        transport = Transport(team, window)
        with team.together("the self-test", RuntimeError):
            window.timeout = _SELF_TEST_SECONDS
            _self_test(transport)
        undo.pop_all()

    window.timeout = None
    window.faults.watch(segment)
    return transport


def _self_test(transport: Transport) -> None:
    """Every rank writes to every other. It takes two rounds to show that a read does not come from a stale cache."""
    count = _SELF_TEST_ELEMENTS * transport.size
    for start in (1, 1 + count):
        expected = torch.arange(start, start + count, dtype=torch.int32, device="cpu")
        gathered = torch.zeros(count, dtype=torch.int32, device=transport.window.device)
        transport.all_gather(gathered, expected.chunk(transport.size)[transport.rank].to(gathered.device))
        transport.window.finish()
        if not torch.equal(gathered.cpu(), expected):
            raise RuntimeError("the bytes that arrived are not the ones that were sent")
