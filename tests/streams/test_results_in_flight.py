"""No statement of a host program may read what a collective is still to fill."""

import pytest
import torch

from meshfuse.graph.ir import Origin, Role
from meshfuse.graph.ops.collective import Collective, Team
from meshfuse.host import ir as host
from meshfuse.host.library_waits import wait_for_library_collectives

X, Y = host.Ref("x"), host.Ref("y")
OURS = host.Communicate(Collective("all_reduce", Team((0, 1), 0), "sum"), (X,), ("y",), "work", 4, Origin())
COALESCED = host.Op(("_c10d_functional", "all_reduce_coalesced", "default"))
PYTORCHS = host.Call("list", COALESCED, ([X],), {}, (X,), Origin(), Role.FALLBACK), host.Take("y", "list", (0,))
KERNEL = host.Launch(0, (), (host.Pointer("y", 0, torch.float32),), (), ())
COPY = host.Restride("y", (1,))
CALL = host.Call("z", host.Op(("aten", "neg", "default")), (Y,), {}, (Y,), Origin(), Role.FALLBACK)


def program_of(*statements):
    return host.HostProgram(("x", "y"), {}, (), statements)


@pytest.mark.parametrize("reader", [KERNEL, COPY, CALL, host.Return((Y,))], ids=lambda reader: type(reader).__name__)
def test_our_collective_must_be_waited_for(reader):
    wait = host.Wait("work", ("x",), ("y",))
    host.verify(program_of(OURS, wait, reader))
    with pytest.raises(AssertionError, match="still to fill"):
        host.verify(program_of(OURS, reader, wait))


@pytest.mark.parametrize("reader", [KERNEL, COPY], ids=lambda reader: type(reader).__name__)
def test_pytorchs_collective_is_waited_for(reader):
    with pytest.raises(AssertionError, match="still to fill"):
        host.verify(program_of(*PYTORCHS, reader))
    host.verify(wait_for_library_collectives(program_of(*PYTORCHS, reader)))
