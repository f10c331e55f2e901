"""The bits of a reduction do not depend on what was compiled or called before."""

import pytest
import torch
from harness import device_of, generating_for, on_targets

import meshfuse
from meshfuse.graph.symbolic import Formula, Symbol
from meshfuse.kernel.scalars import Position


def rows(length, device="cpu"):
    return torch.randn(2, 5, length, generator=torch.Generator().manual_seed(length)).to(device).unbind()


@on_targets
def test_the_size_that_was_traced_does_not_change_a_sum(target):
    device, sums = device_of(target), []
    for traced_length in (33, 1001):
        torch.compiler.reset()
        with generating_for(target):
            compiled = torch.compile(lambda x, y: (x * y).sum(1), backend=meshfuse.backend, dynamic=True)
            compiled(*map(torch.clone, rows(traced_length, device)))
            sums.append([compiled(*map(torch.clone, rows(length, device))) for length in (33, 1001)])
    torch.testing.assert_close(*sums, rtol=0, atol=0)


def test_a_scalar_keeps_its_own_sizes_while_those_of_another_program_are_alive():
    hints = [Position(Symbol("s0", hint=hint)) for hint in (33, 1001)]
    assert [position.index.hint for position in hints] == [33, 1001]
    formulas = [Position(Formula("e1", 0, 4, source, ())) for source in ("2 ** s0", "s0 ** s0")]
    assert [position.index.source for position in formulas] == ["2 ** s0", "s0 ** s0"]


@pytest.mark.parametrize("tensors", [1, 3], ids=["alone", "in a batch"])
def test_a_sum_follows_the_number_of_threads_of_its_own_call(tensors):
    generator, threads = torch.Generator().manual_seed(0), torch.get_num_threads()
    operands, sums = [torch.randn(300_000, generator=generator, dtype=torch.float64) for _ in range(tensors)], []
    try:
        for threads_at_first in (1, 2):
            torch.compiler.reset()
            compiled = meshfuse.jit(lambda xs: [x.sum() for x in xs])
            for count in (threads_at_first, 2):
                torch.set_num_threads(count)
                result = compiled(operands)
            sums.append(result)
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*sums, rtol=0, atol=0)
