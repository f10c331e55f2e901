"""Each error has nvFuser's type, and names the operand."""

import pytest
import torch

from meshfuse import nvfuser
from meshfuse.nvfuser import DataType, FusionDefinition

# x is tv0, Float [-1, 3]. n is tv1, Int [-1, -1]. h is tv2, Half [4].
MALFORMED = [
    (lambda fd, x, n, h: fd.define_tensor([-1], [True, True]), RuntimeError, r"contiguity argument \(2\) must match"),
    (lambda fd, x, n, h: fd.define_tensor([-2]), RuntimeError, "The value -2 at index 0"),
    (lambda fd, x, n, h: fd.define_tensor([2**63]), TypeError, "incompatible function arguments.*`shape`"),
    (lambda fd, x, n, h: fd.define_tensor([1.0]), TypeError, "incompatible function arguments.*`shape`"),
    (lambda fd, x, n, h: fd.define_tensor([2], is_cpu=True), RuntimeError, "only for a tensor of rank 0"),
    (lambda fd, x, n, h: fd.define_tensor([2, 2], stride_order=[1, 1]), RuntimeError, "duplicated stride_order"),
    (lambda fd, x, n, h: fd.define_tensor([2], dtype=torch.half), TypeError, "must be a DataType"),
    (lambda fd, x, n, h: fd.define_scalar("1"), TypeError, "takes a number or None"),
    (lambda fd, x, n, h: fd.define_vector([-2]), RuntimeError, "The value -2 at index 0"),
    (lambda fd, x, n, h: fd.add_output(x.size(0)), RuntimeError, "c0 is a scalar"),
    (lambda fd, x, n, h: fd.add_output(x, fd.ops.neg(x)), RuntimeError, "must be a tensor input.*T3"),
    (lambda fd, x, n, h: fd.add_output(h, x), RuntimeError, "tv2 of rank 1 to tv0 of rank 2"),
    (lambda fd, x, n, h: [fd.add_output(x, n), fd.add_output(x, n)], RuntimeError, "tv1, which another output"),
    (lambda fd, x, n, h: fd.ops.add(x, torch.ones(3)), TypeError, r"add\(\): incompatible.*not a Tensor"),
    (lambda fd, x, n, h: fd.ops.add(x), TypeError, "It takes lhs, rhs"),
    (lambda fd, x, n, h: fd.ops.add(x, h), RuntimeError, "3 in tv0 and 4 in tv2"),
    (lambda fd, x, n, h: fd.ops.bitwise_and(x, n), RuntimeError, "not defined for DataType.Float.*tv0"),
    (lambda fd, x, n, h: fd.ops.where(x, x, x), RuntimeError, "Condition should be of DataType Bool, but tv0"),
    (lambda fd, x, n, h: fd.ops.size(x, 2), RuntimeError, "out of boundary index 2.*tv0"),
    (lambda fd, x, n, h: fd.ops.broadcast(x, [True, False]), RuntimeError, "expected to be 2, the rank of tv0"),
    (lambda fd, x, n, h: fd.ops.broadcast_in_dim(x, [2], [0]), RuntimeError, "greater-then-or-equal.*tv0"),
    (lambda fd, x, n, h: fd.ops.broadcast_in_dim(x, [2, 3], [0]), RuntimeError, "should match.*tv0"),
    (lambda fd, x, n, h: fd.ops.broadcast_in_dim(x, [2, 3], [0, 2]), RuntimeError, "Invalid broadcast_dims.*tv0"),
    (lambda fd, x, n, h: fd.ops.broadcast_in_dim(x, [3, 3], [1, 0]), RuntimeError, "not greater than.*tv0"),
    (lambda fd, x, n, h: fd.ops.expand(h, [5]), RuntimeError, "axis of tv2 from 4 to 5"),
    (lambda fd, x, n, h: fd.ops.reshape(x, [-1, -1]), RuntimeError, "maximum of one value of -1.*tv0"),
    (lambda fd, x, n, h: fd.ops.reshape(h, [3, -1]), RuntimeError, "Total element counts.*tv2 has 4"),
    (lambda fd, x, n, h: fd.ops.permute(x, [0.0, 1.0]), TypeError, r"permute\(\): incompatible function arguments"),
    (lambda fd, x, n, h: fd.ops.permute(x, [0]), RuntimeError, "same length as input.*tv0"),
    (lambda fd, x, n, h: fd.ops.permute(x, [0, -2]), RuntimeError, "duplicated dimension entries.*tv0"),
    (lambda fd, x, n, h: fd.ops.permute(x, [0, 2]), RuntimeError, "dims argument is out of range.*tv0"),
    (lambda fd, x, n, h: fd.ops.squeeze(x, [0]), RuntimeError, "non-broadcasting.*axis 0 of tv0"),
    (lambda fd, x, n, h: fd.ops.squeeze(x, [2]), RuntimeError, "outside of Tensor size.*tv0"),
    (lambda fd, x, n, h: fd.ops.squeeze(fd.ops.expand(h, [2, 4]), [0]), RuntimeError, "expanded axis 0 of tv3"),
    (lambda fd, x, n, h: fd.ops.slice(h, [-1], [2]), RuntimeError, "greater than or equal to 0. tv2"),
    (lambda fd, x, n, h: fd.ops.slice(h, [3], [2]), RuntimeError, "greater than or equal to start_indices. tv2"),
    (lambda fd, x, n, h: fd.ops.slice(h, [0], [2], [2]), RuntimeError, "strides must be of const size 1. tv2"),
    (lambda fd, x, n, h: fd.ops.slice(x, [0], [2]), RuntimeError, "does not match slice dimensions! tv0"),
    (lambda fd, x, n, h: fd.ops.pad(n, [1, 1], 0.5), RuntimeError, "same dtype. tv1"),
    (lambda fd, x, n, h: fd.ops.pad(h, [1]), RuntimeError, "number of padding widths for tv2"),
    (lambda fd, x, n, h: fd.ops.pad(h, [1] * 4), RuntimeError, "at most twice the input dimension.*tv2"),
    (lambda fd, x, n, h: fd.ops.cat([]), RuntimeError, "empty list of tensors"),
    (lambda fd, x, n, h: fd.ops.cat([x, x], 2), RuntimeError, "Invalid dimension to cat: 2, for tv0"),
    (lambda fd, x, n, h: fd.ops.cat([x, n]), RuntimeError, "tv0 is DataType.Float, tv1 is DataType.Int"),
    (lambda fd, x, n, h: fd.ops.triu(h), RuntimeError, "got 1 dims in tv2"),
    (lambda fd, x, n, h: fd.ops.sum(x, [0, -2]), RuntimeError, "not unique.*tv0"),
    (lambda fd, x, n, h: fd.ops.max(x, [2]), RuntimeError, "invalid axis.*tv0"),
    (lambda fd, x, n, h: fd.ops.var_mean(x, 1.0), TypeError, r"var_mean\(\): incompatible function arguments"),
    (lambda fd, x, n, h: fd.ops.var_mean(h, [0]), RuntimeError, "not supported for DataType.Half.*tv2"),
    (lambda fd, x, n, h: fd.ops.gather(n, x, 0), RuntimeError, "int or long dtype, but tv0"),
    (lambda fd, x, n, h: fd.ops.gather(x, n, 2), RuntimeError, "have dimension 2.*tv0"),
    (lambda fd, x, n, h: fd.ops.index_select(x, n, 0), RuntimeError, "1d tensor, but tv1"),
    (lambda fd, x, n, h: fd.ops.matmul(x, n), RuntimeError, "same dtype, but tv0"),
    (lambda fd, x, n, h: fd.ops.linear(x, fd.define_tensor([2, 4])), RuntimeError, "3 in tv0, but 4 in tv3"),
    (lambda fd, x, n, h: fd.ops.sdpfa_fwd(x, x, x), RuntimeError, "tv0 is DataType.Float of rank 2"),
    (lambda fd, x, n, h: fd.ops.full([2, -2], 0, DataType.Int), RuntimeError, "The value -2 at index 1"),
    (lambda fd, x, n, h: fd.ops.iota(2.5), RuntimeError, "length must be integer"),
    (lambda fd, x, n, h: fd.ops.iota(2, 0.5), RuntimeError, "start dtype does not match"),
    (lambda fd, x, n, h: fd.ops.iota(2, 0, 0), RuntimeError, "must not equal zero"),
    (lambda fd, x, n, h: fd.ops.normal(0, 1, [2], dtype=DataType.Int), RuntimeError, "only create floating point"),
    (lambda fd, x, n, h: fd.ops.uniform(0, 1, [2], rng_seed=1), RuntimeError, "provided together"),
    (lambda fd, x, n, h: fd.ops.cast(x, DataType.Float4_e2m1fn), NotImplementedError, "leaves out.*FP4"),
    (lambda fd, x, n, h: fd.ops.scaled_mm(x, n, h, h), NotImplementedError, "tv0 with block scales.*Blackwell"),
    (lambda fd, x, n, h: nvfuser.nvf_cutlass.nvfp4_scaled_mm(), NotImplementedError, "nvfp4_scaled_mm.*Blackwell"),
    (lambda fd, x, n, h: nvfuser.GemmTile(128, 128, 32), NotImplementedError, "GemmTile.*matmul scheduler"),
    (lambda fd, x, n, h: fd.ops.cumsum(fd.ops.sum(x), 0), RuntimeError, r"cumsum\(\) was given an axis that tv3"),
]


@pytest.mark.parametrize(("mistake", "kind", "message"), MALFORMED)
def test_a_malformed_definition(mistake, kind, message):
    with FusionDefinition() as fd:
        x, n = fd.define_tensor([-1, 3]), fd.define_tensor([-1, -1], dtype=DataType.Int)
        with pytest.raises(kind, match=message) as raised:
            mistake(fd, x, n, fd.define_tensor([4], dtype=DataType.Half))
    assert raised.type is kind


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([torch.ones(2, 3), torch.ones(2)], r"Expected 3 inputs \(tv0, tv1, c0\), but got 2"),
        ([2.0, torch.ones(2), 2], "input 0, tv0, to be an at::Tensor but got scalar 2"),
        ([None, torch.ones(2), 2], "input 0, tv0, to be an at::Tensor but got NoneType"),
        ([torch.ones(2, 3).half(), torch.ones(2), 2], "input 0, tv0, .* dtype float, but got a tensor of dtype __half"),
        ([torch.ones(3), torch.ones(2), 2], "input 0, tv0, .* rank 2, but got a tensor of rank 1"),
        ([torch.ones(2, 4), torch.ones(2), 2], r"input 0, tv0, to have extent 3 on axis 1, but got shape \[2, 4\]"),
        (
            [torch.ones(2, 3), torch.ones(2), torch.ones(1)],
            "input 2, c0, to be a scalar but got float tensor of rank 1",
        ),
        ([torch.ones(2, 3), torch.ones(2), 2.5], "2.5 is not compatible with the expected data type: int64_t.*c0"),
        (
            [torch.ones(2, 3), torch.ones(5), 2],
            r"ops.add\(tv2, tv1\)`, where tv2 has shape \[2\] and tv1 has shape \[5\]",
        ),
        ([torch.ones(2, 3), torch.ones(1), 2], "axis 0 of tv1 has extent 1 where 2 is needed"),
        ([torch.ones(2, 3), torch.ones(2), 5], r"ops.reshape\(tv3, new_shape=\[c0\]\)`, where tv3 has shape \[2\]"),
    ],
)
def test_inputs_that_do_not_fit(inputs, message):
    with FusionDefinition() as fd:
        x, y, size = fd.define_tensor([-1, 3]), fd.define_tensor([-1]), fd.define_scalar(DataType.Int)
        fd.add_output(fd.ops.reshape(fd.ops.add(fd.ops.sum(x, [1]), y), [size]))
    with pytest.raises(RuntimeError, match=message):
        fd.execute(inputs)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda ops, x: ops.topk(x, -1), "Invalid TopK K parameter"),
        (lambda ops, x: ops.topk(x, 4), "k out of range: 4 of the 3 elements of tv0"),
        (lambda ops, x: ops.pad(x, [-4, 0]), "Invalid resized domain extent: axis 1 of tv0"),
        (lambda ops, x: ops.cat([x, ops.permute(x, [1, 0])]), "2 different sizes of axis 1"),
        (lambda ops, x: ops.select(x, 7, 0), r"fd.ops.select\(tv0, 7, dim=0\)"),
        (lambda ops, x: ops.squeeze(ops.reshape(x, [-1]), [0]), "axis 0 of tv1 has extent 6"),
        (lambda ops, x: ops.matmul(x, x), r"fd.ops.matmul\(tv0, tv0\)`, where tv0 has shape \[2, 3\]"),
    ],
)
def test_sizes_that_do_not_fit(define, function, message):
    x = torch.ones(2, 3)
    with pytest.raises(RuntimeError, match=message):
        define(function, x).execute([x])


def test_a_checked_size_stays_checked_once_others_are_symbolic():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.add(fd.define_tensor([-1, 3]), fd.define_tensor([-1, 3])))
    for rows in (2, 4):
        fd.execute([torch.ones(rows, 3), torch.ones(rows, 3)])
    with pytest.raises(RuntimeError, match="tv0, to have extent 3"):
        fd.execute([torch.ones(5, 4), torch.ones(5, 4)])
    with pytest.raises(RuntimeError, match=r"tv0 has shape \[5, 3\] and tv1 has shape \[6, 3\]"):
        fd.execute([torch.ones(5, 3), torch.ones(6, 3)])


def test_the_life_of_a_definition():
    with pytest.raises(NotImplementedError, match="Fusion does not exist"):
        FusionDefinition().execute([])
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
    with pytest.raises(NotImplementedError, match="Fusion is empty"):
        fd.execute([torch.ones(1)])
    with pytest.raises(RuntimeError, match="No active fusion"):
        fd.ops.neg(x)
    with FusionDefinition() as other, pytest.raises(RuntimeError, match="tv0 belongs to another FusionDefinition"):
        other.ops.neg(x)

    fd.add_output(x)
    with pytest.raises(AssertionError, match="save_repro_inputs=True"):
        fd.last_repro_script()
    with pytest.raises(RuntimeError, match="Unrecognized enable_option: warp_speed"):
        fd.execute([torch.ones(1)], _enable_options=["warp_speed"])
    fd.execute([torch.ones(1)], _enable_options=["id_model(all)"], _disable_options=["kernel_reuse"])
    with pytest.raises(RuntimeError, match="has been compiled, and cannot change"):
        x.outer_split(0, 2)
