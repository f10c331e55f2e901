"""The names by which Hugging Face's `tp_plan` and `ep_plan` say how a layer is divided.

There a style also says what is communicated. Here it only places the parameters, and the rest is derived.
"""

from torch import nn
from torch.distributed.tensor import Placement, Replicate, Shard

from meshfuse.frontend.mesh.meshes import sharding_error

_BY_OUTPUTS = ("colwise", "colwise_gather_output", "colwise_rep", "embedding_colwise", "packed_colwise", "unit_colwise")
_BY_INPUTS = ("rowwise", "rowwise_split_input", "rowwise_rep", "embedding_rowwise", "packed_rowwise", "unit_rowwise")
_BY_EXPERTS = ("grouped_gemm",)
_WHOLE = (
    *("replicate", "replicated_with_grad_allreduce", "sequence_parallel", "mla_kv_a_proj", "all_reduce"),
    *("local_params", "keep_full_weight", "moe_tp_experts", "ep_dispatch_experts", "ep_router"),
)


def placement_in_style(style: str, module: nn.Module, name: str) -> Placement:
    """For the module's parameter of that name. A weight's last two dims are its outputs and its inputs."""
    if style not in (*_BY_OUTPUTS, *_BY_INPUTS, *_BY_EXPERTS, *_WHOLE):
        raise sharding_error(
            f"the parameter `{name}` has the style {style!r}, which meshfuse does not know: give it 'colwise', "
            "'rowwise', 'replicate', or placements such as [Shard(0)]"
        )
    owner, _, attribute = name.rpartition(".")
    dims = module.get_parameter(name).dim()
    if style in _WHOLE or dims == 0:
        return Replicate()
    if style in _BY_EXPERTS:
        return Shard(0)
    if isinstance(module.get_submodule(owner), nn.Embedding):
        return Shard(1 if style in _BY_OUTPUTS else 0)
    if dims == 1 or attribute.endswith("bias"):
        return Shard(dims - 1) if style in _BY_OUTPUTS else Replicate()
    return Shard(dims - 2 if style in _BY_OUTPUTS else dims - 1)
