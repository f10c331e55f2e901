"""Says which compound op of the graph a call into PyTorch is."""

import re
from collections.abc import Sequence
from dataclasses import replace

from meshfuse.graph.ir import Compound, Node, Role
from meshfuse.graph.ops.attention import Attention
from meshfuse.graph.ops.call import Call, aten
from meshfuse.graph.ops.matmul import Matmul

_MATMULS = (aten.dot, aten.mv, aten.addmv, aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
ATTENTION_OPS = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: False,
    aten._scaled_dot_product_flash_attention.default: False,
    aten._scaled_dot_product_efficient_attention.default: False,
    aten._scaled_dot_product_cudnn_attention.default: False,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: True,
    aten._scaled_dot_product_flash_attention_backward.default: True,
    aten._scaled_dot_product_efficient_attention_backward.default: True,
    aten._scaled_dot_product_cudnn_attention_backward.default: True,
}  # with whether each is a gradient
_LIBRARY_OPS = re.compile(r"aten\.\w*(mm|mv|dot|convolution|attention|sort)(_\w*)?\.")


def compound_for(call: Call, operands: Sequence[Node]) -> Compound:
    """The call itself, if the compiler does not see into it."""
    if call.role is Role.OURS or not _LIBRARY_OPS.match(str(call.target)):
        return call
    call = replace(call, role=Role.LIBRARY)
    if call.target in ATTENTION_OPS:
        return Attention(call, is_backward=ATTENTION_OPS[call.target])
    return _matmul(call, operands) or call


def _matmul(call: Call, operands: Sequence[Node]) -> Matmul | None:
    if not all(operand.type for operand in operands):  # one is sparse, or a scale is known only at run time
        return None
    if call.target in (aten.mm.dtype, aten.bmm.dtype):
        return Matmul(result_dtype=call.arguments["out_dtype"])
    scales = [call.arguments.get(name, 1) for name in ("alpha", "beta")]
    is_plain = any(call.target is packet.default for packet in _MATMULS)
    return Matmul(*scales) if is_plain and all(isinstance(scale, int | float) for scale in scales) else None
