"""What it means for a compiled result to match eager's."""

import torch
from functorch.compile import aot_function, nop
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only


def in_float64(tree):
    """The same arguments with every floating-point tensor and dtype widened, for a reference to judge both by."""

    def widened(value):
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.float64
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.detach().double().requires_grad_(value.requires_grad)
        return value

    return tree_map(widened, tree)


def significant_strides(tensor):
    """Those of dims of extent 1, and all those of an empty tensor, say nothing about where elements are."""
    if tensor.layout != torch.strided or tensor.numel() == 0:
        return []
    return [stride for stride, extent in zip(tensor.stride(), tensor.shape) if extent > 1]


def traced_results(function, *args):
    """The fake results that PyTorch's tracing predicts. For a few ops their strides are not those of the real ones."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    fakes = tree_map_only(torch.Tensor, lambda x: mode.from_tensor(x.detach(), static_shapes=True), args)
    leaves, structure = tree_flatten(fakes)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def of_tensors(*tensors):
        given = dict(zip(places, tensors))
        return tree_leaves(function(*structure.unflatten(given.get(place, leaf) for place, leaf in enumerate(leaves))))

    with mode, enable_python_dispatcher():
        return aot_function(of_tensors, nop)(*(leaves[place] for place in places))


def has_strides_of(tensor, traced):
    """Tracing takes a tensor whose size depends on data to be contiguous."""
    if all(isinstance(extent, int) for extent in traced.shape):
        return significant_strides(tensor) == significant_strides(traced)
    return tensor.is_contiguous()


def is_close(ours, eagers):
    try:
        torch.testing.assert_close(ours, eagers, equal_nan=True)
    except AssertionError:
        return False
    return True


def is_as_accurate(ours, eagers, precise):
    """Whether our largest error is within twice eager's, or within the dtype's usual tolerance of the truth."""
    if not ours.is_floating_point() or (ours.shape, ours.dtype) != (eagers.shape, eagers.dtype):
        return False
    if precise.shape != ours.shape:
        return False
    if is_close(ours, precise.to(ours.dtype)):
        return True
    agree = (ours == eagers) | (ours.isnan() & eagers.isnan())
    our_error = (ours - precise).abs().masked_fill(agree, 0).max()
    eagers_error = (eagers - precise).abs().nan_to_num(nan=0, posinf=0).max()
    return bool(our_error <= 2 * eagers_error)
