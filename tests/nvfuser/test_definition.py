import inspect
import itertools
import json
import math

import numpy
import pytest
import torch
import torch.nn.functional as F

from meshfuse import nvfuser
from meshfuse.nvfuser import (
    DataType,
    FusionCache,
    FusionDefinition,
    LRUCache,
    LruFusionCache,
    PythonProfiler,
    pytorch_utils,
    validation,
)


def test_scalars_that_change_are_not_compiled_in(device, traces):
    with FusionDefinition() as fd:
        x, rate, count, flag = (
            fd.define_tensor([-1]),
            fd.define_scalar(),
            *map(fd.define_scalar, (DataType.Int, DataType.Bool)),
        )
        step = fd.ops.where(flag, fd.ops.sqrt(rate), fd.ops.neg(count))
        fd.add_output(fd.ops.pad(fd.ops.mul(x, step), [1, 0], rate))
        fd.add_output(fd.ops.full([2], count, DataType.Int32))
    x = torch.randn(5, device=device)
    for rate, count, flag in [(0.25, 3, True), (9, -4, False), (numpy.float32(4), numpy.int64(0), True)]:
        expected = F.pad(x * (math.sqrt(rate) if flag else -int(count)), [1, 0], value=float(rate))
        torch.testing.assert_close(fd.execute([x, rate, count, flag]), [expected, x.new_full([2], count).int()])
    assert len(traces) == 1
    assert not fd.explain([x, 1.0, 1, True]).fallbacks


def test_sizes_that_change_become_symbolic(device, traces):
    with FusionDefinition() as fd:
        x, (rows, start) = fd.define_tensor([-1]), fd.define_vector(2)
        grid = fd.ops.reshape(x, [rows, fd.ops.div(x.size(0), rows)])
        tail = fd.ops.slice(grid, [start, 0], [fd.ops.sub(rows, 1), grid.size(1)])
        fd.add_output(fd.ops.truediv(fd.ops.sum(tail, [1]), grid.size(1)))
    for rows, columns, start in [(6, 4, 2), (9, 5, 3), (12, 7, 5), (10, 6, 4)]:
        x = torch.randn(rows * columns, device=device)
        torch.testing.assert_close(fd.execute([x, (rows, start)]), [x.view(rows, -1)[start:-1].mean(1)])
    assert len(traces) == 2
    torch.testing.assert_close(fd.execute([x, 10, -4]), [x.view(10, -1)[-4:-1].mean(1)])


@pytest.mark.parametrize("rows", [3, 7, 49])
def test_a_size_may_be_computed_in_floating_point(rows):
    with FusionDefinition() as fd:
        x, count = fd.define_tensor([-1]), fd.define_scalar(DataType.Int)
        columns = fd.ops.round(fd.ops.mul(x.size(0), fd.ops.reciprocal(count)))
        fd.add_output(fd.ops.reshape(x, [count, fd.ops.where(fd.ops.gt(count, 0), columns, 0)]))
    assert fd.execute([torch.zeros(rows * 5), rows])[0].shape == (rows, 5)


def test_a_definition_with_no_tensor_inputs(device):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.full([2], fd.ops.add(fd.define_scalar(), 1), DataType.Float))
    torch.testing.assert_close(fd.execute([2.0], device=device), [torch.full([2], 3.0, device=device)])
    assert fd.execute([2.0])[0].is_cuda == torch.cuda.is_available()


def test_a_cpu_tensor_of_rank_0_goes_with_any_device(check, device):
    cases = {"scaled": (lambda ops, scale, x: ops.mul(ops.exp(scale), x), lambda scale, x: scale.exp() * x)}
    check(cases, torch.tensor(0.5, device="cpu"), torch.randn(7, device=device))


def test_empty_tensors(check, device):
    cases = {
        "sum": (lambda ops, x: ops.sum(ops.exp(x), [1]), lambda x: x.sum(1)),
        "pad": (lambda ops, x: ops.pad(x, [1, 1], 2.0), lambda x: x.new_full((3, 2), 2)),
        "reshape": (lambda ops, x: ops.reshape(x, [0, 5]), lambda x: x.reshape(0, 5)),
    }
    check(cases, torch.empty(3, 0, device=device), through_pytorch=None)


def test_writing_to_an_input(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        before, updated = fd.ops.permute(x, [1, 0]), fd.ops.relu(x)
        fd.add_output(updated, x)
        for output in (updated, x, before, fd.ops.neg(x)):
            fd.add_output(output)
    x = torch.randn(4, 6, device=device)[:, ::2]
    old = x.clone()
    results = fd.execute([x])
    torch.testing.assert_close([x, *results], [old.relu(), old.relu(), old.relu(), old.T, -old])
    assert results[0].data_ptr() == results[1].data_ptr() == x.data_ptr()


def test_two_inputs_are_swapped(device):
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output(fd.ops.set(a), alias_input=b)
        fd.add_output(fd.ops.set(b), alias_input=a)
    a, b = torch.zeros(9, device=device, requires_grad=True), torch.ones(9, device=device)
    assert fd.execute([a, b]) == []
    assert (a.tolist(), b.tolist()) == ([1] * 9, [0] * 9)


def test_an_update_in_place_is_one_kernel():
    with FusionDefinition() as fd:
        x, grad = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output(fd.ops.sub(x, fd.ops.mul(grad, 0.1)), x)
    report = fd.explain([torch.ones(99), torch.ones(99)])
    assert len(report.kernels) == 1 and not report.fallbacks and "empty" not in report.host_program


def test_views_of_inputs_need_no_kernel(define, device):
    x = torch.randn(2, 3, 4, device=device)
    fd = define(lambda ops, x: [ops.reshape(x, [6, 4]), ops.broadcast_in_dim(x, [5, 2, 3, 4], [1, 2, 3]), x], x)
    results = fd.execute([x])
    assert [result.data_ptr() for result in results] == [x.data_ptr()] * 3 and results[1].stride() == (0, 12, 4, 1)
    assert not fd.explain([x]).kernels


def test_every_stride_order(device):
    orders = list(itertools.permutations(range(3)))
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 1, -1])
        for order in orders:
            fd.add_output(fd.ops.neg(x), stride_order=order)
        allocated = fd.ops.abs(x)
        fd.add_output(allocated)
        allocated.set_allocation_domain(allocated.reorder({2: 0}).get_loop_domain(), True)
    x = torch.randn(2, 1, 3, device=device)
    *results, last = fd.execute([x])
    for order, result in zip(orders, results, strict=True):
        assert torch.equal(result, -x)
        assert result.stride() == tuple(math.prod(x.size(d) for d in range(3) if order[d] < place) for place in order)
    assert last.permute(2, 0, 1).is_contiguous()


def test_outputs_know_nothing_of_autograd_or_autocast(define):
    x = torch.randn(4, 4, requires_grad=True)
    with torch.autocast("cpu"):
        (result,) = define(lambda ops, x: ops.matmul(x, x), x).execute([x])
    assert result.dtype == torch.float32 and not result.requires_grad and torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("sizes", "strides", "contiguity", "stride_order"),
    [
        ([4, 5], [5, 1], [True, True], [1, 0]),
        ([2, 3, 4, 5], [60, 1, 15, 3], [True, True, True, True], [3, 0, 2, 1]),
        ([4, 5], [20, 2], [False, False], [1, 0]),
        ([3, 7, 2], [1, 0, 3], [True, None, True], [0, 1, 2]),
        ([1, 6], [99, 1], [None, True], [1, 0]),
        ([], [], [], []),
    ],
)
def test_tensor_descriptors(sizes, strides, contiguity, stride_order):
    assert nvfuser.compute_tensor_descriptor(sizes, strides) == (contiguity, stride_order)
    with FusionDefinition() as by_example:
        by_example.define_tensor(sizes=sizes, strides=strides, static_sizes=True)
    with FusionDefinition() as by_shape:
        by_shape.define_tensor(sizes, contiguity, stride_order=stride_order)
    assert repr(by_example) == repr(by_shape)


def test_repr_is_the_definition(reprinted):
    with FusionDefinition() as fd:
        x = fd.from_pytorch(torch.empty(3, 1, 2).permute(2, 1, 0))
        fd.ops.exp(x)
        bound = fd.define_scalar(DataType.Float)
        y = fd.ops.clamp(fd.ops.mul(x, fd.define_scalar(3.0)), -math.inf, bound)
        fd.add_output(fd.ops.sum(fd.ops.add(y, 1 / 3), -1, True))
        fd.add_output(fd.ops.mul(y, fd.define_scalar(2, DataType.Int32)), x)
    assert repr(fd).splitlines() == [
        "def nvfuser_fusion(fd : FusionDefinition) -> None :",
        "    tv0 = fd.define_tensor(shape=[-1, 1, -1], contiguity=[None, True, True], dtype=DataType.Float, "
        "is_cpu=False, stride_order=[0, 2, 1])",
        "    c0 = fd.define_scalar(value=None, dtype=DataType.Float)",
        "    tv2 = fd.ops.mul(tv0, 3.00000)",
        '    tv3 = fd.ops.clamp(tv2, float("-inf"), c0)',
        "    tv4 = fd.ops.add(tv3, 0.3333333333333333)",
        "    tv5 = fd.ops.sum(tv4, dims=[2], keepdim=True, dtype=DataType.Float)",
        "    tv6 = fd.ops.mul(tv3, fd.define_scalar(2, dtype=DataType.Int32))",
        "    fd.add_output(tv5)",
        "    fd.add_output(tv6, tv0)",
    ]
    assert reprinted(fd).fusion == fd.fusion
    assert "= clamp(T2_l_float" in fd.fusion.print_math() == fd.fusion_ir()


def test_a_deep_definition_needs_no_recursion():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        for _ in range(3000):
            x = fd.ops.add(x, x)
        fd.add_output(x)
    assert len(repr(fd).splitlines()) == 3003


def scaling(factor):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.mul(fd.define_tensor([-1]), factor))
    return fd


def test_equal_definitions_compile_once(traces, tmp_path):
    x = torch.ones(3)
    assert [scaling(factor).execute([x])[0][0].item() for factor in (2.0, 3.0, 2.0)] == [2, 3, 2]
    assert len(traces) == FusionCache.get().num_fusions() == 2
    assert FusionDefinition(scaling(3.0).id()).execute([x])[0][0] == 3
    assert scaling(0.0).fusion != scaling(-0.0).fusion and scaling(math.nan).fusion == scaling(math.nan).fusion

    FusionCache.get().serialize(tmp_path / "cache")
    FusionCache.reset()
    FusionCache.get().deserialize(tmp_path / "cache")
    assert FusionCache.get().num_fusions() == 2 and FusionDefinition(0).fusion == scaling(2.0).fusion


def test_a_file_of_the_first_version_opens_whole(tmp_path):
    """It holds each annotation as it was called, and some of those have no effect."""
    start = """def nvfuser_fusion(fd : FusionDefinition) -> None :
    tv0 = fd.define_tensor(shape=[-1, -1], contiguity=[False, False], dtype=DataType.Float, is_cpu=False)
    tv1 = fd.ops.sum(tv0, dims=[1], dtype=DataType.Float)
    fd.add_output(tv1)
    from meshfuse.nvfuser import DeviceMesh, ParallelType
"""
    endings = [
        "tv1.rfactor([1])",
        "tv1.inner_split(0, 3); tv1.reorder({0: 1}); tv1.swizzle1d(0, ParallelType.mesh_x)",
        "tv1.inner_split(0, 3); tv1.set_allocation_domain([tv1.axis(0), tv1.axis(1), tv1.axis(2)], True)",
    ]
    (tmp_path / "cache").write_text(json.dumps([f"{start}    {ending}\n" for ending in endings]))
    FusionCache.get().deserialize(tmp_path / "cache")
    assert FusionCache.get().num_fusions() == 3
    assert FusionDefinition(0).execute([torch.ones(2, 3)])[0].tolist() == [3, 3]
    assert [FusionDefinition(number).fusion.outputs()[0].num_dims() for number in range(3)] == [1, 3, 3]


def test_the_least_recently_used_definition_is_dropped():
    create = LruFusionCache(max_fusions=2)(scaling)
    first, second, again, _, first_again, second_again = (create(factor).fec for factor in (1, 2, 1, 3, 1, 2))
    assert first is again is first_again and second is not second_again
    assert create.num_fusions() == 2 and "Cache Lookups: 6\nCache Hits: 2\n" in create.stats()

    fd = scaling(5)
    fd.fec = LRUCache().cache_compile(fd.fusion)
    del fd._fusion
    assert fd.execute([torch.ones(1)])[0] == 5 and "fd.ops.mul(tv0, 5)" in repr(fd)


def test_validate(define, device):
    x = torch.randn(3, 5000, device=device)
    fd = define(lambda ops, x: [ops.sum(x, [1]), ops.neg(x)], x)
    sums, _ = fd.validate([x])
    fd.validate([x], [sums + 3e-4, -x])
    with pytest.raises(AssertionError, match="output tv2"):  # what a long sum is allowed, a negation is not
        fd.validate([x], [sums, -x + 3e-4])
    with pytest.raises(AssertionError, match="Expected 2 reference outputs"):
        fd.validate([x], [sums])
    with pytest.raises(RuntimeError, match="needs reference_outputs, since tv1 is random"):
        define(lambda ops, x: ops.rand_like(x), x).validate([x])


@pytest.mark.parametrize("dtype", [DataType.BFloat16, DataType.Float])
def test_validate_allows_for_terms_that_cancel(device, dtype):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        halves = (fd.ops.cast(fd.ops.sum(part, [1]), dtype) for part in (x[:, :64], x[:, 64:]))
        fd.add_output(fd.ops.sub(*halves))
    x = 1e5 + 1e3 * torch.randn(50, 128, device=device) * (1 if dtype is DataType.BFloat16 else 1e-3)
    exact = x[:, :64].double().sum(1) - x[:, 64:].double().sum(1)
    state = torch.get_rng_state()
    (result,) = fd.validate([x], [exact])
    assert not torch.allclose(result.double(), exact, rtol=0.02, atol=0.02)
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(AssertionError, match="Mismatch in reference and fusion output"):
        fd.validate([x], [exact + 100 * (result - exact).abs().max()])


def test_validate_rejects_a_wrong_result(define):
    x = torch.randn(20, 64)
    fusion = define(lambda ops, x: ops.sum(x, [1]), x).fusion
    with pytest.raises(AssertionError, match="output tv1"):
        validation.validate(fusion, lambda inputs: [x.sum(1) * 1.001], [x], None, None)


def test_validate_updates_an_input_once():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(fd.ops.add(x, 1), x)
    x = torch.zeros(3)
    assert fd.validate([x]) == [] and x.tolist() == [1, 1, 1]


def test_looking_inside(define, device, capsys):
    x = torch.randn(4, 4, device=device)
    fd = define(lambda ops, x: ops.tanh(ops.matmul(x, x)), x)
    assert not hasattr(fd, "fec") and not fd.executor().is_compiled([x])
    fd.execute([x], profile=True, print_repro=True, capture_debug_output=True)
    (kernel,) = fd.explain([x]).kernels
    assert fd.fec.is_compiled([x]) and fd.fec.get_output_shardings() == []
    assert fd.last_cuda_code() == fd.cuda_code_for([x]) == fd.fec.get_cuda_kernel([x]) == kernel.source
    assert kernel.name in fd.debug_output() and kernel.name in fd.fec.get_most_recent_scheduled_ir()
    assert fd.repro_script_for([x]) in capsys.readouterr().out
    with PythonProfiler() as profiler:
        fd.execute([x])
    for profile in (fd.profile(), profiler.profile):
        assert [each.name for each in profile.kernel_profiles] == ["aten.mm.default", kernel.name]
        assert profile.segments == fd.segment([x]) == 2 and profile.time_ms > 0


def test_a_report_names_the_lines_of_the_definition():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.exp(fd.define_tensor([-1])))
        line = inspect.currentframe().f_lineno - 1
    assert f"test_definition.py:{line}" in str(fd.explain([torch.ones(3)]))


def test_the_older_module_has_operators_and_subclasses():
    class Older(FusionDefinition):
        def __init__(self, shift):
            self.shift = shift

        def definition(self):
            x = self.define_tensor(symbolic_sizes=[-1, -1], contiguous=[True, True])
            flat = self.ops.reshape(x, original_shape=[3, 4], new_shape=self.define_vector([x.size(0) * 4]))
            self.add_output(abs(self.shift - x) ** 2 / 2 + (x > 0))
            flat = self.ops.squeeze(self.ops.reshape(flat, [12], [12, 1]), [12, 1], [1])
            self.add_output(-x[1, 1:-1])
            self.add_output(self.ops.broadcast_in_dim(flat, output_shape=[1, 12], broadcast_dims=[1]))

    x = torch.randn(3, 4)
    torch.testing.assert_close(Older(1).execute([x]), [(1 - x) ** 2 / 2 + (x > 0), -x[1, 1:-1], x.view(1, 12)])


def test_a_guard_makes_a_fusion_the_one_that_is_recorded():
    fusion = nvfuser.Fusion()
    guard = nvfuser.FusionGuard(fusion)
    fusion.add_input(x := nvfuser.define_tensor([-1]))
    fusion.add_output(nvfuser.ops.mul(x, 2.0))
    del guard
    assert nvfuser.translate_fusion(fusion) == repr(scaling(2.0))
    with pytest.raises(RuntimeError, match="No active fusion"):
        nvfuser.define_tensor([-1])


def test_the_older_modules_helpers():
    assert nvfuser.compute_contiguity([2, 1, 3, 4], [24, 99, 4, 1]) == [False, None, True, True]
    assert FusionDefinition().validate_definition()[0] is False and scaling(1).validate_definition() == (True, None)
    with FusionDefinition() as fd:
        fd.define_tensor([-1, 7])
        assert [extent.is_symbolic() for extent in fd.extents()] == [True, False]


def test_the_instance_norm_of_contrib(device):
    layers = nvfuser.contrib.nn.InstanceNorm1dNVFuser, torch.nn.InstanceNorm1d
    ours, torchs = (layer(3, affine=True, track_running_stats=True).to(device) for layer in layers)
    x = torch.randn(2, 3, 9, device=device)
    with torch.no_grad():
        torch.testing.assert_close((ours(x), ours.state_dict()), (torchs(x), torchs.state_dict()))


def test_pytorch_utils():
    assert pytorch_utils.torch_dtype_to_nvfuser_dtype(torch.int64) is DataType.Int
    assert [pytorch_utils.python_scalar_to_nvfuser_dtype(x).name for x in (True, 1, 1.0, 1j)] == [
        *("Bool", "Int", "Double", "ComplexDouble")
    ]
    with pytest.raises(KeyError, match=r"no DataType for torch\.int8"):
        pytorch_utils.torch_dtype_to_nvfuser_dtype(torch.int8)
    assert (pytorch_utils.DEVICE_PROPERTIES is None) != torch.cuda.is_available()
    assert nvfuser.version() >= "0.2.34" and nvfuser.version() > "0.2.9"

    outcomes = [torch.OutOfMemoryError(), "done"]

    @pytorch_utils.retry_on_oom_or_skip_test
    def short_of_memory():
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    assert short_of_memory() == "done"


@pytest.mark.gpu
def test_device_properties():
    properties = pytorch_utils.DEVICE_PROPERTIES
    assert properties["gpu_name"] == torch.cuda.get_device_name() and 100 < properties["gpu_peak_bandwidth_gbps"] < 1e5


@pytest.mark.gpu
def test_inputs_on_two_devices(define):
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="input 1, tv1, to be on cuda:0, but it is on cpu"):
        define(lambda ops, a, b: ops.add(a, b), x, x).execute([x, x.cpu()])
