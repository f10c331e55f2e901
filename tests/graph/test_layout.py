"""Chains of views, against the elements and the strides that PyTorch gives them."""

import itertools
import math
import random

import torch

from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.ir import Input, TensorType, positions
from meshfuse.graph.layout import address, index_in_input, layout_of
from meshfuse.graph.symbolic import evaluate


def _random_shape(rng, count):
    shape = []
    for _ in range(rng.randrange(3)):
        shape.append(rng.choice([n for n in range(1, count + 1) if count // math.prod(shape) % n == 0]))
    return (*shape, count // math.prod(shape))


def _take_a_view(rng, ours, eagers):
    match rng.randrange(4):
        case 0:
            dims = rng.sample(range(ours.rank), ours.rank)
            return ours.permute(dims), eagers.permute(dims)
        case 1:
            dim = rng.randrange(ours.rank)
            start, step = rng.randrange(ours.shape[dim] // 2 + 1), rng.randint(1, 2)
            sliced = eagers[(slice(None),) * dim + (slice(start, None, step),)]
            return ours.slice(dim, start, sliced.shape[dim], step), sliced
        case 2:
            return ours.expand((2, *ours.shape)), eagers.expand(2, *eagers.shape)
    shape = _random_shape(rng, eagers.numel())
    return ours.reshape(shape), eagers.reshape(shape)


def _addresses(node):
    index, view = positions(node.shape), node
    while view.is_view:
        index, view = index_in_input(view, index), view.inputs[0]
    offset = address(index, view.op.strides)
    places = itertools.product(*map(range, node.shape))
    return [evaluate(offset, dict(zip(positions(node.shape), place)).get) for place in places]


def test_views_find_the_elements_that_pytorchs_do():
    rng, memory = random.Random(0), torch.arange(48)
    for _ in range(300):
        builder, eagers = Builder(), memory.view(2, 4, 6)
        type = TensorType(tuple(eagers.shape), eagers.dtype, eagers.device)
        ours = Tensor(builder, builder.add(Input(eagers.stride(), 0), [], type))
        for _ in range(rng.randint(1, 5)):
            ours, eagers = _take_a_view(rng, ours, eagers)
        assert _addresses(ours.node) == eagers.flatten().tolist()
        if layout := layout_of(ours.node):
            assert torch.equal(memory.as_strided(ours.shape, layout.strides, layout.offset), eagers)
        else:
            assert eagers._base is not memory, "PyTorch has strides for this view, so we must not copy it"
