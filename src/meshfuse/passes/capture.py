"""Whether a graph can be captured in a CUDA graph, which replays launches but none of the host's work."""

import torch

from meshfuse.graph.ir import Compound, Graph, Input, Node, Result, Role, Write
from meshfuse.graph.ops.call import Call
from meshfuse.graph.ops.control import ControlFlow, control_flow_of
from meshfuse.graph.ops.loop import loop_of
from meshfuse.graph.symbolic import leaves_of

_SYNCHRONIZING_TAGS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe)


def capture_obstacle(graph: Graph) -> str | None:
    if len({node.device for node in graph.nodes if node.type and node.device.type == "cuda"}) > 1:
        return "it uses more than one GPU"  # a capture would record the work of only one
    users, known_sizes = graph.users(), set()
    for node in graph.nodes:
        symbols = {leaf for extent in (node.shape if node.type else ()) for leaf in leaves_of(extent)}
        if isinstance(node.op, Input):
            known_sizes |= symbols | leaves_of(node.op.value or 0)
        if isinstance(node.op, Result) and not symbols <= known_sizes:
            return f"the size of the result of {node.origin.op} depends on data"
        if (loop := loop_of(node)) and (obstacle := capture_obstacle(loop.body)):
            return obstacle
        if (flow := control_flow_of(node)) and (obstacle := _obstacle_in(flow, node)):
            return obstacle
        if isinstance(node.op, Call) and node.op.role is not Role.OURS:
            tags = getattr(node.op.target, "tags", _SYNCHRONIZING_TAGS)
            if any(tag in tags for tag in _SYNCHRONIZING_TAGS) and node.origin.op != "aten.index.Tensor":
                return f"{node.origin.op} may wait for the device"
            if (
                any(operand.type and operand.dtype == torch.bool for operand in node.inputs)
                and "aten.index" in node.origin.op
            ):
                return f"{node.origin.op} with a mask waits for the device"
        # Attention keeps its random state in small CPU tensors, which it reads only when there is dropout.
        is_plumbing = all(isinstance(user.op, Compound) and user.op.role is Role.LIBRARY for user in users[node])
        if node.type and node.device.type != "cuda" and not (is_plumbing and isinstance(node.op, Input | Result)):
            return f"it uses a tensor on the {node.device.type.upper()}"
    return None


def _obstacle_in(flow: ControlFlow, node: Node) -> str | None:
    if flow.waits_for_device:
        return f"{node.origin.op} may wait for the device"
    return next(filter(None, map(capture_obstacle, flow.bodies)), None)


def mutated_inputs(graph: Graph) -> list[int]:
    targets = [node.inputs[0] for node in graph.nodes if isinstance(node.op, Write)]
    for node in graph.nodes:
        if isinstance(node.op, Compound) and node.op.mutates:
            targets += [operand.base for operand in node.inputs[:1]]
    return sorted({target.op.position for target in targets if isinstance(target.op, Input)})
