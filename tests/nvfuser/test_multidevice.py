import re

import manual
import pytest
import torch
import torch.nn.functional as F
from on_mesh import kinds, place
from ranks import on_ranks
from torch.distributed import device_mesh
from torch.distributed.tensor import Replicate, Shard

import meshfuse as mf
from meshfuse import cli, nvfuser
from meshfuse.nvfuser import DataType, FusionDefinition, ParallelType
from meshfuse.nvfuser.multidevice import Communicator, DeviceMesh, shard_tensor

X, Y, STREAM = ParallelType.mesh_x, ParallelType.mesh_y, ParallelType.stream
on_two_ranks = on_ranks(2, 2, devices=["cpu", "cuda"])


def cut(tensor, mesh, axis):
    tensor.set_device_mesh(mesh)
    tensor.outer_split(axis, mesh.shape[-1])
    tensor.axis(axis).parallelize(X)


def whole_numbers(world, *shape):
    return torch.randint(-4, 5, shape).float().to(world.device)


def execute_on_shards(fd, *wholes):
    return fd.execute([shard_tensor(whole, tensor) for whole, tensor in zip(wholes, fd.fusion.inputs())])


def assert_same_program(ours, jits):
    assert [kernel.source for kernel in ours.kernels] == [kernel.source for kernel in jits.kernels]
    assert (ours.library_calls, ours.fallbacks) == (jits.library_calls, [])
    assert [(c.kind, c.team, c.root, c.nbytes) for c in ours.collectives] == [
        (c.kind, c.team, c.root, c.nbytes) for c in jits.collectives
    ]


@on_two_ranks
def test_a_streamed_row_parallel_linear_is_the_program_that_jit_makes(world, reprinted):
    mesh = DeviceMesh(range(2))
    with FusionDefinition() as fd:
        x, weight, bias = fd.define_tensor([-1, 8]), fd.define_tensor([5, 8]), fd.define_tensor([5])
        fd.add_output(fd.ops.relu(fd.ops.linear(x, weight, bias)))
        cut(weight, mesh, 1)
        cut(x, mesh, 1)
        x.outer_split(0, 3)
        x.axis(0).parallelize(STREAM)
    wholes = [whole_numbers(world, *shape) for shape in ((12, 8), (5, 8), (5,))]
    shards = [*map(shard_tensor, wholes, fd.fusion.inputs())]
    for options in ([], ["host_ir_lowering"]):
        assert torch.equal(fd.execute(shards, _enable_options=options)[0], F.linear(*wholes).relu())
    assert fd.fec.get_output_shardings()[0].axis_sharded_on(X) == -1
    assert reprinted(fd).fusion == fd.fusion

    placed = [place(whole, world.mesh(), [Shard(1)]) for whole in wholes[:2]]
    report = mf.explain(lambda x, weight, bias: F.linear(mf.stream(x, 0, 3), weight, bias).relu(), *placed, wholes[2])
    assert_same_program(fd.explain(shards), report)
    assert kinds(report) == ["all_reduce"] and report.collectives[0].nbytes == 4 * 5 * 4  # one chunk


@on_ranks(3, 3)
def test_a_gather_between_meshes_is_the_program_that_jit_makes(world):
    source, destination = [1, 2], [0, 2]
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        y = fd.ops.set(fd.ops.exp(x))
        fd.add_output(y)
        cut(x, DeviceMesh(source), 0)
        y.set_device_mesh(DeviceMesh(destination))
    whole = torch.randn(4, 3)
    (result,) = execute_on_shards(fd, whole)
    assert result.shape == whole.shape
    if world.rank in destination:
        torch.testing.assert_close(result, whole.exp())
    assert fd.fec.get_output_shardings()[0].mesh == DeviceMesh(destination)

    here, there = (device_mesh.DeviceMesh("cpu", ranks) for ranks in (source, destination))
    report = mf.explain(lambda x: mf.shard(x.exp(), there, [Replicate()]), place(whole, here, [Shard(0)]))
    assert_same_program(fd.explain([shard_tensor(whole, x)]), report)
    assert "gather" in kinds(report)


@on_two_ranks
def test_annotations_become_collectives(world):
    mesh = DeviceMesh(torch.arange(2))
    with FusionDefinition() as fd:
        x, scale = fd.define_tensor([-1, -1]), fd.define_scalar()
        scaled = fd.ops.mul(x, scale)
        gathered, turned = fd.ops.set(x), fd.ops.set(x)
        summed, scattered = fd.ops.sum(x, [0]), fd.ops.sum(scaled, [0])
        for output in (scaled, gathered, turned, summed, scattered):
            fd.add_output(output)
        cut(x, mesh, 0)
        gathered.set_device_mesh(mesh)
        cut(turned, mesh, 1)
        cut(scattered, mesh, 1)  # its reduced axis still counts
    whole = whole_numbers(world, 4, 6)
    inputs = [mesh.shard_tensor(whole, 0), 2.0]
    expected = [inputs[0] * 2, whole, mesh.shard_tensor(whole, 1), whole.sum(0), mesh.shard_tensor(whole.sum(0), 0) * 2]
    torch.testing.assert_close(fd.validate(inputs), expected)
    assert [sharding.axis_sharded_on(X) for sharding in fd.fec.get_output_shardings()] == [0, -1, 1, -1, 0]
    assert {"all_gather", "reduce_scatter"} <= set(kinds(fd.explain(inputs)))


@on_two_ranks
def test_inner_and_nested_splits(world):
    mesh = DeviceMesh([0, 1])
    with FusionDefinition() as fd:
        cyclic, x, merged = fd.define_tensor([-1]), fd.define_tensor([3, 4]), fd.define_tensor([12, 4])
        gate_and_up = fd.ops.linear(x, merged)
        gated = fd.ops.mul(gate_and_up[:, :6], gate_and_up[:, 6:])
        for output in (fd.ops.neg(cyclic), gate_and_up, gated, in_order := fd.ops.set(cyclic)):
            fd.add_output(output)
        for tensor in (cyclic, merged, in_order):
            tensor.set_device_mesh(mesh)
        cyclic.inner_split(0, 2).axis(1).parallelize(X)
        merged.outer_split(0, 2).outer_split(1, 2).axis(1).parallelize(X)
        cut(gated, mesh, 1)
    wholes = [whole_numbers(world, *shape) for shape in ((6,), (3, 4), (12, 4))]
    assert torch.equal(shard_tensor(wholes[0], cyclic), wholes[0][world.rank :: 2])
    product = F.linear(wholes[1], wholes[2])
    mine = product.view(3, 2, 2, 3)[:, :, world.rank]
    expected = [-wholes[0][world.rank :: 2], mine.flatten(1), mine[:, 0] * mine[:, 1], wholes[0]]
    torch.testing.assert_close(execute_on_shards(fd, *wholes), expected)
    assert [sharding.axis_sharded_on(X) for sharding in fd.fec.get_output_shardings()] == [0, 1, 1, -1]


@on_two_ranks
def test_outputs_without_a_mesh_are_placed_as_nvfuser_places_them(world):
    mesh = DeviceMesh([0, 1])
    with FusionDefinition() as fd:
        residual, hidden, weight = fd.define_tensor([2, 4, 6]), fd.define_tensor([2, 4, 8]), fd.define_tensor([6, 8])
        columns = fd.define_tensor([4, 6])
        product = fd.ops.linear(hidden, weight)
        block = fd.ops.add(residual, product)
        outputs = {
            "backward from the residual": product,
            "forward from the residual": block,
            "only forward from the product": fd.ops.neg(product),
            "the weight comes first": fd.ops.linear(block, columns),
            "inside a merged axis": fd.ops.reshape(block, [8, 6]),
            "outermost in a split axis": fd.ops.reshape(hidden, [2, 4, 4, 2]),
        }
        for output in outputs.values():
            fd.add_output(output)
        for tensor, axis in ((residual, 1), (hidden, 2), (weight, 1), (columns, 0)):
            cut(tensor, mesh, axis)
    wholes = [whole_numbers(world, *shape) for shape in ((2, 4, 6), (2, 4, 8), (6, 8), (4, 6))]
    product = F.linear(wholes[1], wholes[2])
    block, mine = wholes[0] + product, mesh.shard_tensor
    expected = [mine(product, 1), mine(block, 1), -product, mine(F.linear(block, wholes[3]), 2)]
    expected += [mine(block, 1).reshape(4, 6), mine(wholes[1].view(2, 4, 4, 2), 2)]
    results = execute_on_shards(fd, *wholes)
    torch.testing.assert_close(dict(zip(outputs, results)), dict(zip(outputs, expected)))
    assert [sharding.axis_sharded_on(X) for sharding in fd.fec.get_output_shardings()] == [1, 1, -1, 2, 0, 2]

    placed = [place(whole, world.mesh(), [Shard(dim)]) for whole, dim in zip(wholes, (1, 2, 1, 0))]
    assert torch.equal(nvfuser.execute_with_dtensors(fd, placed)[4].full_tensor(), block.view(8, 6))


@on_ranks(2, 2)
def test_a_kernel_is_scheduled_within_a_shard(world):
    mesh = DeviceMesh([0, 1])
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        y = fd.ops.neg(x)
        fd.add_output(y)
        for tensor in (x, y):
            cut(tensor, mesh, 0)
        y.split(1, 128).axis(2).parallelize(ParallelType.block_x)  # which does not divide the shard
    mine = mesh.shard_tensor(whole_numbers(world, 10), 0)
    with pytest.warns(UserWarning, match="the block size 128"):
        assert torch.equal(fd.manual_execute([mine])[0], -mine)
    assert fd.ke.get_output_shardings()[0].axis_sharded_on(X) == 0


@on_ranks(2, 2)
def test_an_inner_split_costs_no_communication(world):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.add(x, 1.0), alias_input=x)
        fd.add_output(fd.ops.sum(x, [0]))
        x.set_device_mesh(DeviceMesh([1, 0]))
        x.inner_split(1, 2).axis(2).parallelize(X)
    whole = whole_numbers(world, 3, 8)
    mine = whole[:, 1 - world.rank :: 2]
    local = shard_tensor(whole, x)
    assert not fd.explain([local]).collectives
    torch.testing.assert_close(fd.execute([local]), [mine.sum(0)])
    torch.testing.assert_close(local, mine + 1)


@on_ranks(1, 2)
def test_a_weight_with_an_axis_for_the_devices(world):
    with FusionDefinition() as fd:
        x, weight, rows = (
            fd.define_tensor([-1, 4]),
            fd.define_tensor([world.size, 3, 4]),
            fd.define_scalar(DataType.Int),
        )
        fd.add_output(fd.ops.linear(fd.ops.slice(x, [0, 0], [rows, 4]), weight))
        weight.set_device_mesh(DeviceMesh(range(world.size)))
        weight.axis(0).parallelize(X)
    x, mine = whole_numbers(world, 5, 4), whole_numbers(world, world.size, 3, 4)[world.rank]
    for rows in (2, 3, 4):
        torch.testing.assert_close(fd.execute([x, mine[None], rows]), [F.linear(x[:rows], mine)[None]])


@on_ranks(2, 2)
@pytest.mark.parametrize("is_row_parallel", [False, True])
def test_grouped_mm_is_cut_like_a_matmul(world, is_row_parallel):
    mesh = DeviceMesh([0, 1])
    with FusionDefinition() as fd:
        x, experts = (fd.define_tensor(shape, dtype=DataType.BFloat16) for shape in ([-1, 32], [2, 32, 32]))
        fd.add_output(fd.ops.grouped_mm(x, experts, fd.define_tensor([2], dtype=DataType.Int32)))
        cut(experts, mesh, 1 if is_row_parallel else 2)
        if is_row_parallel:
            cut(x, mesh, 1)
    x, experts = (whole_numbers(world, *shape).sign().bfloat16() for shape in ((16, 32), (2, 32, 32)))
    shards = [*map(shard_tensor, (x, experts, torch.tensor([8, 16]).int()), fd.fusion.inputs())]
    expected = torch.cat([x[:8] @ experts[0], x[8:] @ experts[1]])
    assert torch.equal(fd.execute(shards)[0], expected if is_row_parallel else mesh.shard_tensor(expected, 1))
    assert kinds(fd.explain(shards)) == (["all_reduce"] if is_row_parallel else [])


@on_ranks(4, 4)
def test_a_mesh_with_two_axes(world):
    mesh = DeviceMesh(torch.arange(4).view(2, 2))
    with FusionDefinition() as fd:
        x = fd.define_tensor([2, -1])
        fd.add_output(fd.ops.sum(x, [1]))
        cut(x, mesh, 1)
        x.axis(0).parallelize(Y)  # a logical axis as it is, of local extent 1
    whole = whole_numbers(world, 2, 6)
    row = world.rank // 2
    assert torch.equal(shard_tensor(whole, x)[0], whole[row].chunk(2)[world.rank % 2])
    torch.testing.assert_close(execute_on_shards(fd, whole), [whole.sum(1)[row : row + 1]])
    (sharding,) = fd.fec.get_output_shardings()
    assert (sharding.axis_sharded_on(Y), sharding.axis_sharded_on(X), sharding.mesh.shape) == (0, -1, [2, 2])


@on_two_ranks
def test_attention_is_local_to_its_heads(world):
    with FusionDefinition() as fd:
        q, k, v, grad = (fd.define_tensor([-1, 4, -1, 8], dtype=DataType.BFloat16) for _ in range(4))
        result, rows, seed, offset = fd.ops.sdpfa_fwd(q, k, v, is_causal=True)
        for output in (result, *fd.ops.sdpfa_bwd(grad, q, k, v, result, rows, None, True, seed, offset, None)):
            fd.add_output(output)
        for tensor in fd.fusion.inputs():
            cut(tensor, DeviceMesh([0, 1]), 1)
    wholes = torch.randn(4, 2, 6, 4, 8).to(world.device, torch.bfloat16).transpose(2, 3)
    shards = [whole.chunk(2, 1)[world.rank].clone().requires_grad_() for whole in wholes]
    expected = F.scaled_dot_product_attention(*shards[:3], is_causal=True)
    results = fd.execute(shards)
    gradients = torch.autograd.grad(expected, shards[:3], shards[3])
    torch.testing.assert_close(results, [expected, *gradients], rtol=2e-2, atol=2e-2)
    assert all(result.transpose(1, 2).is_contiguous() for result in results)
    assert not fd.explain(shards).collectives


@on_two_ranks
def test_dtensors_in_and_out(world):
    mesh = world.mesh(names=("tp",))
    with FusionDefinition() as fd:
        x, weight = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.linear(x, weight))
        x.set_device_mesh(DeviceMesh(mesh.mesh))
        weight.set_device_mesh(DeviceMesh(mesh.mesh))
        weight.split(0, 2, inner_split=False)
        weight.axis(0).parallelize(X)
        weight.set_allocation_domain(weight.get_loop_domain(), new_contiguity=True)
    a, b = whole_numbers(world, 3, 4), whole_numbers(world, 6, 4)
    (result,) = nvfuser.execute_with_dtensors(fd, [place(a, mesh, [Replicate()]), place(b, mesh, [Shard(0)])])
    assert (result.device_mesh, result.placements) == (mesh, (Shard(1),))
    assert torch.equal(result.full_tensor(), a @ b.T)
    with pytest.raises(RuntimeError, match=r"tv1 is defined as \[Shard\(dim=0\)\].* its DTensor is \[Shard\(dim=1\)\]"):
        nvfuser.execute_with_dtensors(fd, [place(a, mesh, [Replicate()]), place(b, mesh, [Shard(1)])])


@on_ranks(2, 2)
def test_the_older_interfaces(world):
    mesh = nvfuser.DeviceMesh(range(2))

    class RowParallel(FusionDefinition):
        def definition(self):
            self.x, self.weight = self.define_tensor([-1, 4]), self.define_tensor([4, 3])
            self.result = self.ops.matmul(self.x, self.weight)
            self.add_output(self.result)

        def multidevice_schedule(self):
            for tensor, dim in ((self.x, 1), (self.weight, 0), (self.result, 2)):
                self.sched._set_device_mesh(tensor, mesh)
                self.sched.split(tensor, dim, 2, False)
                self.sched.parallelize(tensor, dim, X)
                self.sched.set_allocation_as_loop(tensor)
            self.sched._set_device_mesh(self.sched.rfactor(self.result, dims=[-1]), mesh)

    x, weight = whole_numbers(world, 5, 4), whole_numbers(world, 4, 3)
    shards = [mesh.shard_tensor(x, -1, world.rank), mesh.shard_tensor(weight, 0)]
    fd = RowParallel()
    (result,), (sharding,) = fd.execute(shards)
    assert torch.equal(result, x @ weight) and sharding.axis_sharded_on(X) == -1
    executor = nvfuser.multidevice.MultiDeviceExecutor(fd.fusion, nvfuser.multidevice.MultiDeviceExecutorParams())
    assert torch.equal(executor.run(shards)[0], x @ weight)
    communicator = Communicator.instance()
    communicator.barrier()
    assert (communicator.size(), communicator.rank()) == (2, world.rank)
    assert 0 <= communicator.local_rank() < communicator.local_size()


@on_ranks(2, 2)
def test_a_chunk_is_gathered_for_each_step_of_a_stream(world):
    mesh = DeviceMesh([0, 1])
    with FusionDefinition() as fd:
        x, weight = fd.define_tensor([3, 2, 4, 5]), fd.define_tensor([6, 5])
        result = fd.ops.linear(x, weight)
        fd.add_output(result)
        for tensor in (x, weight, result):
            tensor.set_device_mesh(mesh)
        x.axis(1).parallelize(X)
        result.axis(0).parallelize(STREAM)
        result.swizzle1d(0, X)
    wholes = whole_numbers(world, 3, 2, 4, 5), whole_numbers(world, 6, 5)
    torch.testing.assert_close(execute_on_shards(fd, *wholes), [F.linear(*wholes)])


@on_ranks(2, 2)
def test_shards_that_do_not_fit(world):
    def definition(mesh, parts):
        with FusionDefinition() as fd:
            x = fd.define_tensor([8, -1])
            fd.add_output(fd.ops.neg(x))
            x.set_device_mesh(DeviceMesh(mesh))
            x.outer_split(0, parts).axis(0).parallelize(X)
        return fd

    for fd, given, message in [
        (
            definition([0, 1], 2),
            torch.ones(8, 3),
            "input 0, tv0, to have extent 8 on axis 0, but got shards that add up",
        ),
        (definition([0, 1], 2), torch.ones(4), "input 0, tv0, to be bound to a tensor of rank 2"),
        (definition([0, 1], 2), 4.0, "input 0, tv0, to be an at::Tensor"),
        (definition([0, 1], 4), torch.ones(4, 3), "axis 0 of tv0 is split into 4 parts for ParallelType.mesh_x"),
        (definition([0, 5], 2), torch.ones(4, 3), "DeviceMesh([0, 5]) names a rank that this job of 2 does not have"),
    ]:
        with pytest.raises(RuntimeError, match=re.escape(message)):
            fd.execute([given])


@pytest.mark.parametrize(
    ("annotate", "message"),
    [
        (lambda x: DeviceMesh([0, 1, 0]), "contains duplicates"),
        (lambda x: DeviceMesh([]), "takes a list or a tensor of ranks"),
        (lambda x: DeviceMesh([0, 1]).shard_tensor(torch.ones(3), 0), "extent 3 evenly over 2 devices"),
        (lambda x: x.axis(0).parallelize(X), "tv0 is parallelized on a mesh axis, but has no mesh"),
        (lambda x: (x.set_device_mesh(DeviceMesh([0])), x.axis(0).parallelize(Y)), "tv0 is parallelized on .*mesh_y"),
        (lambda x: (cut(x, DeviceMesh([0]), 0), x.axis(2).parallelize(X)), "tv0 has two axes"),
        (lambda x: x.outer_split(0, 0), "axis 0 of tv0 by 0"),
        (lambda x: x.outer_split(2, 2), "an axis that tv0 does not have"),
        (lambda x: x.set_allocation_domain([x.axis(0)], True), "of tv0 leaves out its axis"),
    ],
)
def test_malformed_annotations(annotate, message):
    with pytest.raises(RuntimeError, match=message):
        with FusionDefinition() as fd:
            x = fd.define_tensor([-1, -1])
            fd.add_output(fd.ops.neg(x))
            annotate(x)
        fd.execute([torch.ones(2, 2)])


@on_ranks(2, 2)
def test_the_examples_in_the_manual(world):
    namespace = manual.run("nvfuser.md")
    assert namespace["fd"].fec.get_output_shardings()[0].mesh.size == 2


@on_ranks(1, 1)
def test_the_benchmark_gives_a_ratio_for_each_kind_of_input(world, capsys):
    assert cli.main(["bench", "nvfuser", "--device", "cpu", "--samples", "1"]) == 0
    rows = re.findall(r"(?m)^(\D+?) +[\d.]+ +[\d.]+ +[\d.]+$", capsys.readouterr().out.partition("ratio\n")[2])
    assert rows == ["tensors", "changing scalar", "two shards", "eight shards"]
