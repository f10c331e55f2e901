"""Cutting AOTAutograd's joint graph into a forward and a backward, which decides what is saved."""

from typing import Any

from torch import fx

from meshfuse.frontend.torch_internals import min_cut_rematerialization_partition


def partition(joint: fx.GraphModule, inputs: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    _give_gradients_their_lines(joint.graph)
    return min_cut_rematerialization_partition(joint, inputs, **options)


def _give_gradients_their_lines(joint: fx.Graph) -> None:
    """A backward op has the sequence number of the forward op that it differentiates."""
    lines: dict[int, str] = {}
    for node in joint.nodes:
        number = node.meta.get("seq_nr")
        if number is None:
            continue
        if 'File "' in (node.stack_trace or ""):
            lines.setdefault(number, node.stack_trace)
        elif number in lines:
            node.stack_trace = lines[number]
