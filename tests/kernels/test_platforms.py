"""Installations that differ from PyPI's."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

from meshfuse import targets
from meshfuse.cli import doctor
from meshfuse.targets.cuda import nvrtc

KNOWN_TO_CUDA_12_8 = [70, 75, 80, 86, 87, 89, 90, 100, 101, 120]


@pytest.fixture
def gpus_without_bindings(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.version, "cuda", "12.9")
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    targets._warn_once.cache_clear()


def test_gpus_without_bindings_get_one_warning_that_names_the_package(gpus_without_bindings):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert not any(targets.generates_for.__wrapped__(torch.device("cuda", index)) for index in range(2))
    (warning,) = caught
    assert '"cuda-bindings==12.*"' in str(warning.message)


def test_doctor_names_the_missing_package(gpus_without_bindings):
    assert '"cuda-bindings==12.*"' in doctor._try_a_kernel("cuda:0")


@pytest.mark.parametrize(
    "architecture, name", [(90, "sm_90"), (87, "sm_87"), (103, "sm_100"), (110, "compute_100"), (121, "sm_120")]
)
def test_an_unknown_gpu_gets_the_nearest_architecture(architecture, name):
    assert nvrtc.nearest_architecture(architecture, KNOWN_TO_CUDA_12_8) == name


def test_nvrtc_compiles_for_gpus_that_it_does_not_know():
    source = 'extern "C" __global__ void clear(int* x) { *x = 0; }'
    assert nvrtc.compile_cubin(source, 99).startswith(b"\x7fELF")
    ptx = nvrtc.compile_cubin(source, 990)
    assert b".entry clear" in ptx and ptx.endswith(b"\0")


ONE_THREAD_RUNTIME = """
#include <stdio.h>
void GOMP_parallel(void (*work)(void*), void* data, unsigned threads, unsigned flags) { puts("preloaded"); work(data); }
int omp_get_thread_num(void) { return 0; }
int omp_get_num_threads(void) { return 1; }
"""
PARALLEL_KERNEL = """
import numpy, torch
from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.ir import Input, Output, TensorType
from meshfuse.pipeline import compile_graph
from meshfuse.targets import installed_target

torch.set_num_threads(2)
builder, x = Builder(), torch.from_numpy(numpy.ones(1 << 20))
doubled = Tensor(builder, builder.add(Input((1,), 0), [], TensorType((1 << 20,), x.dtype, x.device))) * 2
assert (compile_graph(builder.finish([Output(doubled.stored().node)]), installed_target).run([x])[0].numpy() == 2).all()
"""


def test_kernels_run_on_a_preloaded_openmp_runtime(tmp_path):
    library = tmp_path / "libpreloaded.so"
    command = ["g++", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=ONE_THREAD_RUNTIME, text=True, check=True)
    environment = os.environ | {"LD_PRELOAD": str(library), "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", PARALLEL_KERNEL], env=environment) == b"preloaded\n"
