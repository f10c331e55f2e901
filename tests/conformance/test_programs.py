"""A quick seeded run of the program generator. `run_programs.py` is the long one."""

import ctypes
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import GPU, generating_for
from ranks import on_ranks

import meshfuse
from meshfuse.frontend.calling import warm_start

pytest.importorskip("hypothesis")

from conformance.decoding_programs import check_decoding_program, draw_decoding_programs
from conformance.differential import check_gradients, check_program, check_program_on_mesh
from conformance.guarded import GuardedMemory, Placement
from conformance.programs import draw_programs
from conformance.stateful_differential import check_stateful_program
from conformance.stateful_programs import draw_stateful_programs
from conformance.steps import STEPS_ON_A_MESH

PROGRAMS_ON_A_MESH = int(os.environ.get("PROGRAMS_ON_A_MESH", 12))


def _check_each(programs, check):
    compared, failures = 0, []
    for number, program in enumerate(programs):
        try:
            compared += check(number, program) > 0
        except Exception as error:
            failures.append(f"{program}\n{type(error).__name__}: {error}")
    assert not failures, "\n\n".join(failures)
    assert compared > len(programs) // 2


@pytest.mark.parametrize("target", ["cpu", "non-temporal", "portable", "shim", GPU])
def test_random_programs_match_eager(target):
    count = {"cpu": 30, "cuda": 40}.get(target, 8)
    _check_each(draw_programs(target, count), lambda _, program: check_program(program, target))


@pytest.mark.parametrize("target", ["cpu", "shim", GPU])
def test_random_decoding_programs_are_as_accurate_as_eager(target):
    count = {"cpu": 8, "shim": 3, "cuda": 20}[target]
    _check_each(draw_decoding_programs(target, count), lambda _, program: check_decoding_program(program, target))


@pytest.mark.parametrize("check, compiler", [(check_program, "torch.compile"), (check_gradients, "jit")])
def test_random_programs_match_eager_at_changing_sizes(check, compiler):
    _check_each(draw_programs(compiler, 6, call_counts=(3,)), lambda _, program: check(program, "cpu", compiler))


@pytest.mark.keeps_traces
@pytest.mark.parametrize("compiler", ["jit", "torch.compile"])
def test_random_stateful_programs_match_eager_call_after_call(compiler):
    with mock.patch.object(warm_start, "load", wraps=warm_start.load) as load:
        _check_each(draw_stateful_programs(compiler, 12), lambda _, program: check_stateful_program(program, compiler))
    assert load.called, "no graph came from the disk cache"


@on_ranks(least=3, most=3, backends=["meshfuse"], seconds=120 + 5 * PROGRAMS_ON_A_MESH)
def test_random_programs_match_eager_on_a_mesh(world):
    mesh, shared = world.mesh(), [draw_programs(0, PROGRAMS_ON_A_MESH, STEPS_ON_A_MESH) if world.rank == 0 else None]
    dist.broadcast_object_list(shared)
    _check_each(shared[0], lambda number, program: check_program_on_mesh(program, mesh, number))


@pytest.mark.parametrize("target", ["cpu", "portable", "shim"])
def test_lanes_past_the_end_of_a_row_do_not_unmask_a_load(target):
    def function(head, values, weight):
        repeated = values[:, None].expand(-1, 21).flatten()  # its mask varies along a row, and its offset does not
        return (torch.cat([head, repeated]).view(-1, 21) * weight).sum(1)

    memory, args = GuardedMemory(Placement.AT_START), (torch.ones(5 * 21), torch.arange(7.0), torch.ones(21))
    with generating_for(target), memory.serving_programs():
        assert torch.equal(meshfuse.jit(function)(*map(memory.copy_of, args)), function(*args))


def test_canaries_notice_a_write_past_the_end():
    memory = GuardedMemory(Placement.AT_START)
    buffer = memory.allocate(10)
    memory.assert_intact()
    ctypes.memset(buffer.data_ptr(), 0, 11)
    with pytest.raises(AssertionError, match="outside a buffer"):
        memory.assert_intact()
