import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore


@pytest.fixture
def become():
    """Makes this process one rank of a job whose other ranks do not exist."""

    def leave():
        if dist.is_initialized():
            dist.destroy_process_group()

    def join(rank, size):
        leave()
        dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())

    yield join
    leave()
