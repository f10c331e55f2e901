"""Kernels compile whatever becomes of the threads that compile them."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import meshfuse
from meshfuse.graph.symbolic import Axis, Quotient
from meshfuse.targets.background import Job


def test_two_threads_can_be_inside_properties_that_read_each_other():
    both_are_inside, found = threading.Barrier(2, timeout=10), []

    def read_leaves(size):
        def pause_once(frame, event, argument):
            if frame.f_code.co_name == "leaves":
                sys.settrace(None)
                both_are_inside.wait()

        sys.settrace(pause_once)
        found.append({leaf.name for leaf in size.leaves})

    sizes = Axis("i", 64) + 1, Quotient(Axis("i", 64) + 1, 3)
    threads = [threading.Thread(target=read_leaves, args=(size,), daemon=True) for size in sizes]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(10)
    assert found == [{"i"}, {"i"}]


def test_no_property_of_the_compiler_takes_a_lock():
    layers = [Path(meshfuse.__file__).parent / layer for layer in ("graph", "kernel", "loops", "targets")]
    sources = {path: path.read_text() for layer in layers for path in layer.rglob("*.py")}
    spellings = "functools.cached_property", "from functools import cached_property"
    assert [path for path, text in sources.items() if any(spelling in text for spelling in spellings)] == []


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_finishes_the_job_that_its_parent_was_doing():
    parent, has_started, may_end = os.getpid(), threading.Event(), threading.Event()

    def work():
        if os.getpid() != parent:
            return 7
        has_started.set()
        return may_end.wait()

    job = Job(work)
    job.start()
    has_started.wait()
    if (child := os.fork()) == 0:
        threading.Timer(10, os._exit, [1]).start()
        os._exit(job.result())
    may_end.set()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert job.result() is True


OUTLIVING_MAIN = """
import atexit, threading, torch, meshfuse

def compile_and_print(function):
    print(meshfuse.jit(function)(torch.ones(())).item(), flush=True)

def after_main():
    threading.main_thread().join()
    compile_and_print(lambda x: x * 3)

compile_and_print(lambda x: x + 1)
atexit.register(compile_and_print, lambda x: x / 4)
threading.Thread(target=after_main).start()
"""


def test_a_first_call_may_come_after_the_main_thread_has_ended():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", OUTLIVING_MAIN], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["2.0", "3.0", "0.25"], result.stderr
