"""A seeded slice of the OpInfo database. `run_opinfo.py` runs it all."""

import random

import pytest

pytest.importorskip("expecttest")  # the database needs it

from conformance.opinfo import ENTRIES, check_entry

_SHUFFLED = sorted(ENTRIES, key=lambda name: random.Random(name).random())


def _assert_passes(name, device):
    outcome = check_entry(name, device, samples=1)
    assert outcome.failures == []
    return outcome


@pytest.mark.parametrize("name", _SHUFFLED[:25])
def test_on_the_cpu(name):
    _assert_passes(name, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", _SHUFFLED[:40])
def test_on_the_gpu(name):
    _assert_passes(name, "cuda")


def test_fallbacks_are_told_from_generated_ops():
    generated, called = _assert_passes("add", "cpu"), _assert_passes("fft.fft", "cpu")
    assert (generated.counts["passed"], generated.fallbacks) == (6, set())
    assert "aten._fft_r2c.default" in called.fallbacks


@pytest.mark.parametrize("name", ["interpolate.bicubic", "upsample_bilinear", "unfold", "max_unpool2d"])
def test_no_op_is_taken_apart_into_fallbacks(name):
    assert _assert_passes(f"nn.functional.{name}", "cpu").introduced == set()
