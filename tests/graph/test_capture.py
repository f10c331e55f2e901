"""Which graphs a CUDA graph can replay."""

import pytest
import torch

from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.ir import Input, Output, TensorType
from meshfuse.passes.capture import capture_obstacle


@pytest.mark.parametrize("gpus, obstacle", [((1, 1), None), ((0, 1), "it uses more than one GPU")])
def test_a_graph_is_captured_only_on_one_gpu(gpus, obstacle):
    builder, types = Builder(), [TensorType((4,), torch.float32, torch.device("cuda", index)) for index in gpus]
    operands = [Tensor(builder, builder.add(Input((1,), number), [], type)) for number, type in enumerate(types)]
    assert capture_obstacle(builder.finish([Output((x * 2).stored().node) for x in operands])) == obstacle
