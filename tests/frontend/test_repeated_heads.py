"""Keys and values that are repeated for grouped query heads are saved, and given to attention, just once."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, device_of, on_devices

import meshfuse

REPEATS = {
    "expanded": lambda x: x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2),
    "interleaved": lambda x: x.repeat_interleave(3, 1),
    "tiled": lambda x: x[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2),
}


def operands(target):
    torch.manual_seed(0)
    dtype = torch.float16 if target == "cuda" else torch.float32
    shapes = [(2, 32, heads, 64) for heads in (6, 2, 2)]
    return [torch.randn(shape, dtype=dtype, device=device_of(target)).requires_grad_() for shape in shapes]


def tolerances(target):
    return {"atol": 0.01, "rtol": 0.01} if target == "cuda" else {}


@on_devices
@pytest.mark.parametrize("name", REPEATS)
def test_only_copies_that_lie_side_by_side_are_shared(target, name):
    def function(*tensors):
        query, key, value = (x.transpose(1, 2) for x in tensors)
        return F.scaled_dot_product_attention(query, REPEATS[name](key), REPEATS[name](value), is_causal=True)

    check(target, function, *operands(target), **tolerances(target))
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
        meshfuse.jit(function)(*operands(target))
    assert shapes.count((2, 2, 32, 64)) == (0 if name == "tiled" else 2)


@on_devices
def test_copies_that_something_else_reads_keep_their_gradients(target):
    def function(*tensors):
        query, key, value = (x.transpose(1, 2) for x in tensors)
        key, value = REPEATS["expanded"](key), REPEATS["expanded"](value)
        return F.scaled_dot_product_attention(query, key, value) + value

    check(target, function, *operands(target), **tolerances(target))
