"""Hand schedules: how their axes are tracked, which mistakes are found, and what is followed."""

import re
import warnings

import pytest
import torch
from harness import device_of, generating_for, on_devices, on_targets

from meshfuse import nvfuser
from meshfuse.nvfuser import (
    DataType,
    FusionDefinition,
    IdMappingMode,
    KernelExecutor,
    LaunchParams,
    LoadStoreOpType,
    MemoryType,
    ParallelType,
    SchedulerType,
    schedule,
)

GRID, BLOCK, VECTOR = ParallelType.grid_x, ParallelType.block_x, ParallelType.vectorize


def loops(tensor):
    """Each loop's kind, parallel type and extent."""
    return " ".join(re.sub(r"\d+\{", "{", repr(axis)) for axis in tensor.get_loop_domain())


def parallelize(tensor, *types):
    for axis, parallel_type in zip(tensor.get_loop_domain(), types):
        axis.parallelize(parallel_type or ParallelType.serial)


def vectorized_map(width, threads):
    with FusionDefinition() as fd:
        x, bias = fd.define_tensor([-1, -1], contiguity=True), fd.define_tensor([-1], contiguity=True)
        y = fd.ops.relu(fd.ops.add(x, fd.ops.broadcast(bias, [True, False])))
        fd.add_output(y)
        loaded, _ = x.cache_after(), y.cache_before()
        y.merge(0, 1).split(0, width).split(0, threads)
        fd.sched.transform_like(y)
        parallelize(y, GRID, BLOCK)
        fd.sched.parallelize_like(y)
        for copy in (loaded, y):
            copy.axis(2).parallelize(VECTOR)
        fd.sched.inline_most()
    return fd


def warnings_of(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = run()
    return result, [warning for warning in caught if "did not follow" in str(warning.message)]


# What is followed


@on_targets
def test_a_vector_width_and_a_block_size_are_followed_where_a_plan_has_them(target):
    fd, device = vectorized_map(width=2, threads=128), device_of(target)
    inputs = [[torch.randn(rows, 256, device=device), torch.randn(256, device=device)] for rows in (5, 9)]
    with generating_for(target):
        results, warned = warnings_of(lambda: [fd.manual_execute(inputs[0]), fd.execute(inputs[1])])
        (kernel,) = fd.explain(inputs[0]).kernels
    assert all(torch.equal(result, (x + bias).relu()) for (result,), (x, bias) in zip(results, inputs))
    if target == "cpu":
        (warning,) = warned
        assert warning.filename == __file__
        for text in (str(warning.message), kernel.schedule):
            assert re.search(r"the vector width 2 \(\d+ instead\); the block size 128 \(.* no choice of blocks", text)
    else:
        assert not warned and kernel.schedule.endswith("x 2 elements") and "__launch_bounds__(128)" in kernel.source


def test_a_block_size_that_no_plan_has_leaves_the_width_followed():
    with generating_for("shim"):
        (kernel,) = vectorized_map(width=1, threads=96).explain([torch.ones(4, 96), torch.ones(96)]).kernels
    assert re.search(r"x 1 elements\. Not followed: the block size 96 \(\d+ instead\)$", kernel.schedule)


def test_a_schedule_does_not_reach_an_equal_definition_without_one():
    inputs = [torch.ones(4, 256), torch.ones(256)]
    scheduled, plain = vectorized_map(width=2, threads=128), FusionDefinition()
    nvfuser.clone(scheduled, plain)
    with generating_for("shim"):
        schedules = [fd.explain(inputs).kernels[0].schedule for fd in (scheduled, plain)]
    assert plain.fusion == scheduled.fusion and ["x 2 elements" in text for text in schedules] == [True, False]


@on_devices
def test_a_schedule_method_with_a_factored_reduction(target):
    class Centered(FusionDefinition):
        def definition(self):
            self.x = self.define_tensor([-1, 1024])
            self.y = self.ops.sub(self.x, self.ops.max(self.x, [1], keepdim=True))
            self.add_output(self.y)

        def schedule(self):
            sched = self.sched
            sched.set_memory_type(sched.cache_after(self.x), MemoryType.shared)
            sched.split(self.y, dim=1, factor=128)
            sched.transform_like(self.y)
            (self.peak,) = filter(sched.is_reduction, sched.tensors())
            self.partial = sched.rfactor(self.peak, dims=[1])
            sched.parallelize(self.y, 0, GRID)
            sched.parallelize(self.y, -1, BLOCK)
            sched.parallelize_like(tensor=self.y)
            sched.inline_at(self.y, pos=1)

    fd, x = Centered(), torch.randn(3, 1024, device=target)
    automatic = fd.execute([x], override_user_schedule=True)
    by_hand, (warning,) = warnings_of(lambda: fd.validate([x]))
    torch.testing.assert_close([*automatic, *by_hand], [x - x.amax(1, keepdim=True)] * 2)
    assert (loops(fd.partial), loops(fd.peak)) == ("igrid_x{?} rS{8} iblock_x{128}", "igrid_x{?} rblock_x{128}")
    assert re.search(r"shared memory for tv\d+$", str(warning.message))


@on_devices
def test_a_transpose_by_tma_runs_through_a_kernel_executor(target):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        y = fd.ops.permute(x, [1, 0])
        fd.add_output(y)
        loaded, turned = x.cache_after(LoadStoreOpType.tma), y.cache_before(LoadStoreOpType.tma)
        y.split(1, 16).split(0, 16).reorder({2: 1}).merge(0).axis(0).parallelize(GRID)
        schedule.bounded_transform_backward(y, -1, [x], propagate_parallel_type=True)
        for tile in (loaded, turned):
            tile.set_memory_type(MemoryType.shared)
        for tensor in (loaded.swizzle(1, 2), y):
            parallelize(tensor, GRID, ParallelType.tma, ParallelType.tma)
    assert (loops(x), loops(turned)) == ("iS{?} iS{?}", "igrid_x{?} iS{16} iS{16}")

    data, executor = torch.randn(40, 24, device=target), KernelExecutor()
    with pytest.raises(RuntimeError, match="call its `compile` first"):
        executor.run([data])
    executor.compile(fd.fusion, [data], compile_params=nvfuser.CompileParams(index_type=DataType.Int32))
    (result,), (warning,) = warnings_of(lambda: executor.run([data]))
    assert executor.is_compiled() and torch.equal(result, data.T) and result.is_contiguous()
    assert "LoadStoreOpType.tma for tv2, tv1; the swizzle for tv2" in str(warning.message)


def test_print_kernel_needs_no_inputs_and_leaves_the_definition_open():
    with FusionDefinition() as fd, generating_for("shim"):
        y = fd.ops.set(fd.ops.add(fd.define_tensor([-1, -1]), fd.define_tensor([-1, 96])))
        fd.add_output(y)
        assert "__launch_bounds__(256)" in fd.fusion.print_kernel()
        parallelize(y.merge(0, 1).split(0, 512), GRID, BLOCK)
        assert "__launch_bounds__(512)" in fd.fusion.print_kernel()


@on_targets
def test_the_parameters_of_a_heuristic_can_be_changed(target):
    x = torch.randn(64, 64, device=device_of(target))
    with FusionDefinition() as fd, generating_for(target):
        fd.add_output(fd.ops.neg(fd.from_pytorch(x)))
        params = schedule.compute_heuristics(fd.fusion, SchedulerType.pointwise, [x])
        assert target == "cpu" or (params.vectorization_factor, params.lparams.bdimx) == (4, 256)
        schedule.schedule(fd.fusion, SchedulerType.pointwise, params)
        assert "Not followed" not in str(fd.explain([x]))

        params.vectorization_factor, params.unroll_factor_outer = 1, 3
        (result,), (warning,) = warnings_of(lambda: fd.manual_execute([x], params))
    assert torch.equal(result, -x) and str(warning.message).endswith("unroll_factor_outer=3")
    assert ("the vector width 1" in str(warning.message)) == (target == "cpu")


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda ops, x: ops.exp(x), "pointwise"),
        (lambda ops, x: ops.exp(ops.permute(x, [1, 0])), "pointwise transpose"),
        (lambda ops, x: ops.neg(ops.pad(x, [1, 1])), "pointwise resize"),
        (lambda ops, x: ops.exp(ops.sum(x, [1])), "reduction"),
        (lambda ops, x: ops.sum(x, [1], keepdim=True), "reduction"),
        (lambda ops, x: ops.sub(x, ops.var_mean(x, [1], keepdim=True)[1]), "inner_persistent"),
        (lambda ops, x: ops.div(x, ops.max(x, [0])), "outer_persistent"),
        (lambda ops, x: [ops.div(x, ops.sum(x, [1], keepdim=True)), ops.sum(x, [0])], "inner_outer_persistent"),
        (lambda ops, x: ops.matmul(x, x), "expr_eval"),
        (lambda ops, x: ops.relu(ops.matmul(x, x)), ""),
    ],
)
def test_which_schedulers_take_a_fusion(define, function, expected):
    x = torch.ones(4, 4)
    fusion = define(function, x).fusion
    assert [each.name for each in schedule.find_compatible_schedulers(fusion, [x])] == expected.split()
    for scheduler, _ in getattr(SchedulerType, "__entries").values():
        is_accepted, message = schedule.can_schedule(fusion, scheduler, [x])
        assert is_accepted == (scheduler.name in expected.split()) == ("rejected" not in message)


def test_the_older_heuristics_take_the_inputs_of_execute():
    class Summed(FusionDefinition):
        def definition(self):
            self.add_output(self.ops.sum(self.define_tensor([-1, -1]), [0]))

        def schedule(self):
            assert "cannot find reference tensor" in self.sched.can_schedule(SchedulerType.pointwise)[1]
            self.params = self.sched.compute_reduction_heuristics()
            self.sched.schedule()

    fd, x = Summed(), torch.randn(7, 64)
    results, warned = warnings_of(lambda: fd.execute([x], profile=True))
    torch.testing.assert_close(results, [x.sum(0)])
    assert not warned and fd.params.vectorize_iter_dom and fd.profile().kernel_profiles[0].scheduler == "reduction"


# How axes are tracked


def test_caches_and_partial_results_change_the_schedule_but_not_the_definition(reprinted):
    with FusionDefinition() as fd:
        x = fd.define_tensor([6, 40])
        total = fd.ops.sum(x, [1])
        doubled = fd.ops.add(total, total)
        fd.add_output(total)
        fd.add_output(doubled)
        before = repr(fd)
        total.split(1, 8).split(1, 2, inner_split=False)
        first, loaded = total.rfactor([2]), x.cache_after()
        second, cached, stored = total.rfactor([1]), total.cache_before(), total.cache_fork()
    chain = [x, loaded, first, second, cached, total, stored]
    assert [tensor.definition().input(0) for tensor in chain[1:]] == chain[:-1]
    assert [*map(loops, chain[2:6])] == ["iS{6} iS{2} rS{3} iS{8}", "iS{6} rS{2} iS{8}", "iS{6} rS{8}", "iS{6}"]
    assert [use.output(0) for use in total.uses()] == [stored, doubled]
    assert [tensor.get_memory_type() for tensor in (total, stored)] == [MemoryType.local, MemoryType.global_]
    assert repr(fd) == before and reprinted(fd).fusion == fd.fusion and f"= sum({loaded!r}" in fd.fusion.print_math()


@pytest.mark.parametrize(
    ("shape", "new_shape", "transforms"),
    [
        ([4, 6], [24], "merge"),
        ([4, 6], [3, 8], "merge split"),
        ([5, 24], [5, 2, 3, 4], "split split"),
        ([2, 3, 4, 5], [6, 2, 10], "merge split merge"),
    ],
)
def test_a_reshape_is_made_of_merges_and_splits(shape, new_shape, transforms):
    with FusionDefinition() as fd:
        x = fd.define_tensor([1, *shape])
        y = fd.ops.reshape(fd.ops.neg(x), [*new_shape, 1])
        fd.add_output(y)
        core = y.definition().input(0)
        kinds = [type(tensor.definition()) for tensor in (y, core, core.definition().input(0))]
        assert kinds == [nvfuser.BroadcastOp, nvfuser.ReshapeOp, nvfuser.SqueezeOp] and core.has_root()
        assert [axis.size for axis in core.get_root_domain()] == shape
        assert [each.name for each in core.domains.all_transforms()] == transforms.split()
        fd.sched.transform_like(y.split(0, 2))
    assert loops(x) == loops(y) and not x.has_root()


def test_a_transform_reaches_a_reduction_by_the_path_that_keeps_its_axis():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        total = fd.ops.sum(x, [1])
        y = fd.ops.div(x, fd.ops.broadcast(total, [False, True]))
        fd.add_output(y)
        total.split(0, 7)
        fd.sched.transform_like(y.split(1, 32).reorder({0: 1}))
    assert (loops(total), loops(x)) == ("rS{?} iS{?} rS{32}", "iS{?} iS{?} iS{32}")


def test_the_id_model_maps_equal_transforms_of_mapped_axes():
    with FusionDefinition() as fd:
        a, b, row = fd.define_tensor([4, 6]), fd.define_tensor([4, 6]), fd.define_tensor([1, 6])
        left, right = fd.ops.reshape(fd.ops.add(a, row), [8, 3]), fd.ops.reshape(b, [8, 3])
        fd.add_output(left)
        fd.add_output(right)
    model = nvfuser.idm.IdModel(fd.fusion)
    exact, permissive = map(model.maybe_build_graph, (IdMappingMode.exact, IdMappingMode.permissive))
    are_mapped = exact.disjoint_val_sets().strict_are_mapped
    assert are_mapped(a.axis(1), row.axis(1)) and not are_mapped(a.axis(0), row.axis(0))
    assert permissive.disjoint_val_sets().strict_are_mapped(a.axis(0), row.axis(0))
    assert not are_mapped(left.axis(0), right.axis(0))
    for pair in zip(a.get_logical_domain(), b.get_logical_domain()):
        exact.map_vals(*pair)
    assert all(map(are_mapped, left.get_loop_domain(), right.get_loop_domain()))


# Mistakes. x is an input of 40 x 2050 floats, y = exp(x), z = set(y), and s = sum(y, [1]). z and s are outputs.


def inlined(tensor):
    schedule.inline_most()
    return tensor


MISTAKES = [
    (lambda x, y, z, s: s.merge(0, 1), "iteration types match"),
    (lambda x, y, z, s: y.merge(1), "out of boundary index 2"),
    (lambda x, y, z, s: y.merge(0, -2), "with itself"),
    (lambda x, y, z, s: y.split(0, -1), "Factor must be greater than 0"),
    (lambda x, y, z, s: (parallelize(y, GRID), y.split(0, 2)), "already on ParallelType.grid_x"),
    (lambda x, y, z, s: (parallelize(y, GRID, BLOCK), y.merge(0)), "merge axes before parallelizing"),
    (lambda x, y, z, s: y.reorder({0: 2}), "not within the number of dimensions"),
    (lambda x, y, z, s: y.reorder({0: 1, 1: 1}), "names a position twice"),
    (lambda x, y, z, s: y.swizzle(0, 1), "the same constant extent"),
    (lambda x, y, z, s: s.rfactor([0]), "Cannot rfactor axes that are not reduction axes"),
    (lambda x, y, z, s: s.split(1, 2).rfactor([1, 2]), "at least one reduction axis not marked as rfactor"),
    (lambda x, y, z, s: x.cache_before(), "it is an input"),
    (lambda x, y, z, s: z.cache_after(), "no further uses"),
    (lambda x, y, z, s: z.cache_fork(), "an output with subsequent uses"),
    (lambda x, y, z, s: z.set_memory_type(MemoryType.shared), "non-global memory type: tv2"),
    (lambda x, y, z, s: inlined(y).cache_before(), "before inlining tv1"),
    (lambda x, y, z, s: inlined(y).split(0, 2), "Cannot split axes within compute at position"),
    (lambda x, y, z, s: inlined(s).reorder({0: 1}), "Cannot reorder axes within compute at position"),
    (lambda x, y, z, s: s.inline_at(2), "Invalid inline position.*: 2. Maximum allowed value: 1"),
    (lambda x, y, z, s: y.reorder({0: 1}).inline_at(1), "Maximum allowed value: 0"),
    (lambda x, y, z, s: schedule.transform_like(z.merge(0)), "iteration types match"),
    (lambda x, y, z, s: z.merge(0).axis(0).parallelize(ParallelType.mesh_x), "not merged axes"),
    (lambda x, y, z, s: (x.split(0, 2).axis(0).parallelize(ParallelType.stream), schedule.transform_like(z)), "undo"),
    (lambda x, y, z, s: parallelize(z, BLOCK, BLOCK), "Multiple use of ParallelType.block_x"),
    (lambda x, y, z, s: parallelize(y, BLOCK), "Inconsistent parallelization.*tv1 in shared memory"),
    (lambda x, y, z, s: (y.set_memory_type(MemoryType.shared), parallelize(y, GRID)), "tv1 in global memory"),
    (lambda x, y, z, s: parallelize(z, None, VECTOR), "requires a constant size"),
    (lambda x, y, z, s: parallelize(z.split(1, 8), None, None, VECTOR), "word size of 32 bytes"),
    (lambda x, y, z, s: parallelize(y.split(1, 2), None, None, VECTOR), "is the result of `exp`"),
    (lambda x, y, z, s: parallelize(z.split(1, 4), None, None, VECTOR), "vectors of 4 elements.*extent 2050"),
    (lambda x, y, z, s: parallelize(z, None, ParallelType.tma), "not made by a LoadStoreOpType.tma"),
    (lambda x, y, z, s: x.cache_after(LoadStoreOpType.tma), "between global and shared memory"),
    (lambda x, y, z, s: parallelize(s.split(1, 32), ParallelType.block_y, None, BLOCK), r"block of \[32, 40, 1\]"),
    (lambda x, y, z, s: parallelize(z.merge(0), ParallelType.grid_y), "grid_y would have extent 82000"),
    (lambda x, y, z, s: schedule.schedule(z.fusion, SchedulerType.pointwise, []), "no support for reduction ops"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES)
def test_a_wrong_schedule(mistake, message):
    with pytest.raises(RuntimeError, match=message):
        with FusionDefinition() as fd:
            x = fd.define_tensor([-1, -1])
            y = fd.ops.exp(x)
            z, s = fd.ops.set(y), fd.ops.sum(y, [1])
            fd.add_output(z)
            fd.add_output(s)
            mistake(x, y, z, s)
        fd.manual_execute([torch.empty(40, 2050)])


def test_launch_constraints_must_leave_room_for_the_schedule():
    with pytest.raises(RuntimeError, match="block_x the extent 64, but the schedule needs 128"):
        fusion = vectorized_map(width=4, threads=128).fusion
        KernelExecutor().compile(fusion, [torch.ones(2, 8), torch.ones(8)], LaunchParams(bdimx=64))
