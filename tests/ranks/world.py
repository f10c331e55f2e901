"""What a multi-rank test declares, and the world that it is given."""

import contextlib
import os
from dataclasses import dataclass
from datetime import timedelta

import pytest
import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from meshfuse import collectives
from meshfuse.support import log

USUAL_MOST_RANKS = 4
RANKS_ON_GPU = 2


@dataclass(frozen=True)
class Needs:
    size: int
    backend: str
    device_type: str
    least_machines: int
    most_machines: int | None
    seconds: float
    killed_rank: int | None


@dataclass(frozen=True)
class Seat:
    """Where one rank sits for one test."""

    rank: int
    local_rank: int
    store: dist.Store


SEAT = pytest.StashKey[Seat]()


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    backend: str
    device: torch.device
    store: dist.Store  # empty at the start of each test

    def mesh(self, *shape, names=None):
        """A mesh of all ranks, 1-D unless a shape is given."""
        return init_device_mesh(self.device.type, shape or (self.size,), mesh_dim_names=names)


def on_ranks(
    least=2,
    most=None,
    *,
    backends=("gloo",),
    devices=("cpu",),
    least_machines=1,
    most_machines=None,
    seconds=120,
    killed_rank=None,
):
    """Run the test once for each backend, device type and number of ranks from `least` to `most` (by default 4).

    On "cuda" it runs on two ranks, which share the GPU if there is only one; it is marked `gpu`, and "gloo" stands
    for NCCL. A test that lasts over `seconds` fails with every rank's stack. `killed_rank` is expected to die.
    """
    sizes = range(least, (most or max(least, USUAL_MOST_RANKS)) + 1)
    if not sizes:
        raise ValueError(f"no number of ranks is at least {least} and at most {most}")
    cases = [
        pytest.param(
            Needs(size, backend, device_type, least_machines, most_machines, seconds, killed_rank),
            id=f"{'nccl' if (backend, device_type) == ('gloo', 'cuda') else backend}-{device_type}-{size}",
            marks=[pytest.mark.gpu] if device_type == "cuda" else [],
        )
        for device_type in devices
        for backend in backends
        for size in sizes
        if device_type == "cpu" or size == RANKS_ON_GPU
    ]

    def decorate(test):
        test = pytest.mark.usefixtures("world")(test)
        return pytest.mark.parametrize("world", cases, indirect=True)(test)

    return decorate


def needs_of(item):
    """None for an ordinary test."""
    needs = item.callspec.params.get("world") if hasattr(item, "callspec") else None
    return needs if isinstance(needs, Needs) else None


@pytest.fixture
def world(request):
    needs, seat = request.param, request.node.stash[SEAT]
    backend, device = needs.backend, torch.device("cpu")
    if needs.device_type == "cuda":
        device = _take_gpu(seat, needs.size)
        backend = "cpu:gloo,cuda:nccl" if backend == "gloo" else backend

    collectives.register()
    dist.init_process_group(
        backend,
        store=dist.PrefixStore("group", seat.store),
        rank=seat.rank,
        world_size=needs.size,
        timeout=timedelta(seconds=needs.seconds),
    )
    # Gloo fails on a rank that is still connecting when a quicker one has finished the test and hung up.
    seat.store.set(f"joined/{seat.rank}", "")
    seat.store.wait([f"joined/{rank}" for rank in range(needs.size)])

    yield World(seat.rank, needs.size, needs.backend, device, dist.PrefixStore("test", seat.store))
    if dist.is_initialized():
        dist.destroy_process_group()


def _take_gpu(seat, size):
    if torch.cuda.device_count() < size:
        # NCCL refuses two ranks on one GPU, unless it believes that they are on different machines.
        os.environ.update(NCCL_HOSTID=f"rank{seat.rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    device = torch.device("cuda", seat.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


_SWITCHES = [
    (os.getcwd, os.chdir),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
]
_CONFIGS = [torch._dynamo.config, torch._functorch.config, torch._inductor.config]


@contextlib.contextmanager
def isolated():
    """Undo what a test does to the process, since the next test runs in the same one."""
    environment = dict(os.environ)
    switches = [read() for read, _ in _SWITCHES]
    configs = [config.get_config_copy() for config in _CONFIGS]
    torch.manual_seed(0)
    yield
    os.environ.clear()
    os.environ.update(environment)
    log.configure()
    for (read, write), value in zip(_SWITCHES, switches):
        if read() != value:
            write(value)
    for config, saved in zip(_CONFIGS, configs):
        current = config.get_config_copy()
        config.load_config({name: value for name, value in saved.items() if current[name] != value})
    torch.set_default_device(None)
    # Both hold meshes, whose groups are gone.
    torch._dynamo.reset()
    _clear_sharding_prop_cache()
