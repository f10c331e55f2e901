"""Ops with side effects, such as the check that a matrix was invertible."""

import operator
from typing import Any

from torch import fx

from meshfuse.frontend.torch_internals import with_effects


def remove_effect_tokens(module: fx.GraphModule) -> None:
    """AOTAutograd threads a token through such ops to keep them alive and in order, as our calls stay anyway."""
    graph = module.graph
    wrapped = graph.find_nodes(op="call_function", target=with_effects)
    tokens: list[fx.Node] = []
    for node in wrapped:
        token, target, *args = node.args
        tokens.append(token)
        count = len(target._schema.returns)
        node.target, node.args = target, tuple(args)
        values = node.meta["val"][1:]
        node.meta["val"] = values if count > 1 else values[0]
        for element in list(node.users):
            assert element.target is operator.getitem
            if element.args[1] == 0:
                tokens.append(element)
            elif count > 1:
                element.update_arg(1, element.args[1] - 1)
            else:
                element.replace_all_uses_with(node)
                graph.erase_node(element)

    output: Any = graph.output_node()
    output.update_arg(0, [value for value in output.args[0] if value not in tokens])
    for token in dict.fromkeys(tokens):
        graph.erase_node(token)
    if wrapped:
        module.recompile()
