"""Keeps the writes to a 0-dim float64 tensor on the CPU.

Dynamo passes a float argument as such a tensor, and so takes any other for a number too: it gives the value a symbol,
which outlives a write. AOTAutograd then has Dynamo trace again with the number as a constant, and drops the write.
"""

import torch
from torch import fx

from meshfuse.errors import MeshfuseError

_MESSAGE = """\
The 0-dim float64 tensor {name} is both updated in place and read as a Python number, and PyTorch's tracing would \
read the value from before the update. Give the tensor one dim, or keep it in tensor arithmetic.

{lines}"""


def keep_writes_to_scalars(module: fx.GraphModule) -> None:
    for argument in module.graph.find_nodes(op="placeholder"):
        tensor = argument.meta.get("example_value")
        number = getattr(tensor, "item_memo", None)
        if not isinstance(number, torch.SymFloat) or not number.node.has_hint() or tensor._version == 0:
            continue
        if _is_read(number, module.graph):
            lines = "".join(dict.fromkeys(user.stack_trace or "" for user in argument.users))
            raise MeshfuseError(_MESSAGE.format(name=argument.meta["grapharg"].source.name, lines=lines))
        # Only the symbols in this table are turned into constants.
        number.node.shape_env.backed_var_to_val.pop(number.node.expr, None)
        tensor.item_memo = None


def _is_read(number: torch.SymFloat, graph: fx.Graph) -> bool:
    symbol, shape_env = number.node._expr, number.node.shape_env
    examples = (node.meta.get("example_value") for node in graph.nodes)
    formulas = [example.node._expr for example in examples if isinstance(example, torch.SymFloat)]
    formulas += [guard.expr for guard in shape_env.guards]
    return symbol in shape_env.replacements or any(symbol in formula.free_symbols for formula in formulas)
