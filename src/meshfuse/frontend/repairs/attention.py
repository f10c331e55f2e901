"""Keeps attention on PyTorch's fused CUDA kernels.

They refuse a mask that is broadcast along its last dim, which Hugging Face models make when they are compiled.
PyTorch then writes out every score in float32.
"""

import torch
from torch import fx


def densify_masks(module: fx.GraphModule) -> None:
    dense: dict[fx.Node, fx.Node] = {}
    for call in module.graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention):
        mask = call.args[3] if len(call.args) > 3 else call.kwargs.get("attn_mask")
        if isinstance(mask, fx.Node) and _is_refused(mask.meta.get("example_value")):
            if mask not in dense:
                with module.graph.inserting_before(call):
                    dense[mask] = module.graph.call_method("contiguous", (mask,))
            call.replace_input_with(mask, dense[mask])
    if dense:
        module.recompile()


def _is_refused(mask: object) -> bool:
    if not isinstance(mask, torch.Tensor) or not mask.is_cuda or mask.dim() == 0:
        return False
    return isinstance(mask.stride(-1), int) and mask.stride(-1) != 1
