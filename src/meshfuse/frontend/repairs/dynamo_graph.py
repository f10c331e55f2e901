"""Changes to a graph from Dynamo, made before AOTAutograd traces it."""

import torch
from torch import fx

from meshfuse.frontend.diagnostics.bugs import BugReporter
from meshfuse.frontend.repairs.attention import densify_masks
from meshfuse.frontend.repairs.scalar_indices import look_up_scalar_indices
from meshfuse.frontend.repairs.stand_ins import stand_in_for
from meshfuse.frontend.repairs.windows import keep_memory_of_arguments
from meshfuse.frontend.repairs.written_scalars import keep_writes_to_scalars


def repair(module: fx.GraphModule) -> None:
    with BugReporter(module).watching():
        _repair(module)


def _repair(module: fx.GraphModule) -> None:
    densify_masks(module)
    look_up_scalar_indices(module)
    keep_writes_to_scalars(module)
    keep_memory_of_arguments(module)
    for part in module.modules():
        if isinstance(part, fx.GraphModule):  # the bodies of checkpoints and of control flow too
            _repair_calls(part)


def _repair_calls(module: fx.GraphModule) -> None:
    replaced = [call for call in module.graph.nodes if call.op == "call_function" and stand_in_for(call.target)]
    for call in replaced:
        call.target = stand_in_for(call.target)
    for call in module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.scan):
        _copy_results(module.get_submodule(call.all_input_nodes[0].target))  # type: ignore[arg-type]
    if replaced:
        module.recompile()


def _copy_results(body: fx.GraphModule) -> None:
    """The gradient of a scan has its body also return what it saves, and then refuses any tensor returned twice."""
    output = body.graph.output_node()
    for result in output.all_input_nodes:
        if getattr(result.meta.get("example_value"), "requires_grad", False):
            with body.graph.inserting_before(output):
                output.replace_input_with(result, body.graph.call_method("clone", (result,)))
    body.recompile()
