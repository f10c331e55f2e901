import pytest
import torch
import torch.nn.functional as F
from harness import check, device_of, generating_for, on_devices, on_targets
from ops.tables import FLOAT8, ORDINARY, check_table, over_dtypes, sample

import meshfuse

VIEWS = (
    *("x.permute(2, 0, 1)", "x.mT", "x[1:, ::2, -9:]", "x[:, -1]", "x[:, None].expand(-1, 2, -1, -1)"),
    *("x.view(6, 4, 5, 4)", "x.unfold(2, 5, 3)", "x.diagonal(1, 1, 2)", "x.split([3, 17], 2)[1]", "x.unbind(1)[2]"),
)
COPIES = (
    *("x.mT.reshape(10, -1)", "x.flip(0, 2)", "x.roll(3, 2)", "x.repeat(1, 2, 1)", "x.repeat_interleave(2, 1)"),
    *("torch.cat([x, y, x[..., :3]], 2)", "torch.stack([x, y], 1)", "torch.cat([x.new_empty(0), x, y], 1)"),
    *("F.pad(x, (2, 1, 0, 3))", "F.pad(x, (-2, 1), value=1)", "x.slice_scatter(y[..., :6], 2, 1, 19, 3)"),
    *("x.select_scatter(y[0], 0, 2)", "x.diagonal_scatter(y[..., 0], 0, 1, 2)", "x.tril(1)"),
)


def _operands(dtype):
    return {"x": sample(4, 6, 20, dtype=dtype), "y": sample(4, 6, 20, dtype=dtype, seed=1)}


@on_devices
@over_dtypes(*ORDINARY, *FLOAT8)
def test_elements_keep_their_bits(target, dtype):
    check_table(target, [*COPIES, *(f"{view}.clone()" for view in VIEWS)], **_operands(dtype))


@over_dtypes(torch.bfloat16, torch.float8_e4m3fn)
def test_elements_keep_their_bits_in_cuda_source(dtype):
    check_table("shim", COPIES[::2], **_operands(dtype))


@on_devices
def test_views_of_an_input_need_no_kernel(target):
    assert check_table(target, VIEWS, x=sample(4, 6, 20)).kernels == []


@on_devices
def test_gradients(target):
    doubled = ", ".join(f"({expression}) * 2" for expression in VIEWS[:6] + VIEWS[7:] + COPIES)
    move = eval(f"lambda x, y: [{doubled}]", {"torch": torch, "F": F})
    check(target, move, *(x.requires_grad_() for x in _operands(torch.float64).values()))


@on_targets
def test_cat_keeps_negative_zero_and_promotes(target):
    table = ("torch.cat([zeros, whole])", "F.pad(zeros, (1, 1), value=-0.0)", "torch.cat([zeros, whole] * 10)")
    check_table(target, table, zeros=-torch.zeros(5), whole=torch.arange(7))


@on_devices
@pytest.mark.parametrize(
    "scatter",
    [
        lambda base, patch: base.slice_scatter(patch[:, None], 1, 2, 3),
        lambda base, patch: base.select_scatter(patch, 1, 2),
        lambda base, patch: base.diagonal_scatter(patch),
    ],
    ids=["slice", "select", "diagonal"],
)
def test_a_scatter_into_an_expanded_tensor_is_dense(target, scatter):
    def function(row, patch):
        scattered = scatter(row.expand(4, 4), patch)
        return scattered, scattered[1:].T, (scattered @ scattered).sum(1)

    check(target, function, sample(4).requires_grad_(), sample(4, seed=1).requires_grad_())


@on_devices
def test_padding_a_channels_last_batch_gives_eagers_layout(target):
    modes = [f"mode='{mode}'" for mode in ("constant", "reflect", "replicate")]
    table = [
        f"F.pad({operands}, {mode})" for operands in ("images, (0, 3, 2, 0)", "volumes, (1,) * 6") for mode in modes
    ]
    check_table(target, table, images=sample(3, 6, 7, 5).movedim(-1, 1), volumes=sample(2, 3, 4, 5, 6).movedim(-1, 1))


def test_a_symbolic_size_that_is_one_broadcasts():
    def function(x, y):
        return x[1::3] - y

    compiled = meshfuse.jit(function)
    for lengths in ((2, 5), (3, 6), (4, 7), (9, 3), (3, 3)):
        x, y = (sample(length, seed=seed) for seed, length in enumerate(lengths))
        assert torch.equal(compiled(x, y), function(x, y))


@on_targets
@pytest.mark.parametrize("length", [67, 256])
def test_any_byte_but_zero_is_true(target, length):
    flags = torch.tensor([0, 1, 2, 4, 128, 255], dtype=torch.uint8).repeat(43)[:length].clone()

    def function(x):
        bools = x.view(torch.bool)
        return bools.logical_not(), torch.where(bools, 1.0, 2.0), bools[::2] & bools[:1].logical_not(), bools.sum()

    with generating_for(target):
        actual = meshfuse.jit(function)(flags.to(device_of(target)))
    torch.testing.assert_close(actual, function((flags != 0).to(device_of(target), torch.uint8)))
