import logging
from unittest import mock

import pytest
import torch.distributed as dist

from meshfuse.collectives.direct import transport_for
from meshfuse.support.log import logger


@pytest.fixture
def transport(world):
    """The default group's own transport. A test that has it fails if a call goes to Gloo or NCCL by mistake."""
    group = dist.group.WORLD
    with mock.patch.object(logger, "isEnabledFor", lambda level: level >= logging.INFO):  # to log why it falls back
        transport = transport_for(group, world.device)
    assert transport is not None, "the group fell back to NET"

    backends = [group._get_backend(device) for device in group._device_types]
    yield transport
    # This counts the calls that a backend has served, so it catches a method that we failed to override too.
    assert [backend._get_sequence_number_for_group() for backend in backends] == [0] * len(backends)
