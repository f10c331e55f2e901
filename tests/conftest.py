import gc
import os
import tempfile
from unittest import mock

import pytest
import torch

from meshfuse.frontend.jit.kept import store

pytest.register_assert_rewrite("ranks")

from ranks import controller, worker  # noqa: E402
from ranks.world import world  # noqa: E402, F401
from traces import forget_traces  # noqa: E402


def pytest_configure(config):
    gc.set_threshold(50_000)  # at the default, rescanning torch's objects takes a tenth of the run
    if worker.is_rank(config):
        return  # it has its controller's environment
    config.pluginmanager.register(controller.Controller(), "ranks")

    if not hasattr(config, "workerinput"):  # xdist's workers inherit the folder, and so share their kernels
        cache = tempfile.TemporaryDirectory(prefix="meshfuse-cache-")
        os.environ["MESHFUSE_CACHE_DIR"] = cache.name
        config.add_cleanup(cache.cleanup)


@pytest.fixture(autouse=True, scope="module")
def traces_of_one_module():
    yield
    forget_traces()


@pytest.fixture(autouse=True)
def traces_are_not_kept(request):
    """Tests share a cache folder, and one that loaded another's trace would miss what it has patched."""
    if request.node.get_closest_marker("keeps_traces"):
        yield
        return
    with mock.patch.object(store, "frame_key", lambda *_: None):
        yield


@pytest.fixture
def library_products(monkeypatch):
    """For a test that counts the library's matmuls, which a Hopper would generate."""
    monkeypatch.setattr("meshfuse.targets.cuda.target.CudaTarget.product_costs", None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
