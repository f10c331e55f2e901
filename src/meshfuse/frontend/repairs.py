"""Changes to a graph from Dynamo, made before AOTAutograd traces it."""

from typing import Any

import torch
from torch import fx

from meshfuse.frontend.aten.checks import checked
from meshfuse.frontend.attention import densify_masks
from meshfuse.frontend.interpolation import keep_shortcuts_of_eager
from meshfuse.frontend.scalar_indices import look_up_scalar_indices
from meshfuse.frontend.windows import keep_memory_of_arguments
from meshfuse.frontend.written_scalars import keep_writes_to_scalars


def repair(module: fx.GraphModule) -> None:
    densify_masks(module)
    look_up_scalar_indices(module)
    keep_writes_to_scalars(module)
    keep_memory_of_arguments(module)
    for part in module.modules():
        if isinstance(part, fx.GraphModule):  # the bodies of checkpoints and of control flow too
            _repair_calls(part)


def _repair_calls(module: fx.GraphModule) -> None:
    count = len(module.graph.nodes)
    for call in module.graph.find_nodes(op="call_function", target=torch.nn.functional.one_hot):
        _check_classes(call)
    for call in module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.scan):
        _copy_results(module.get_submodule(call.all_input_nodes[0].target))  # type: ignore[arg-type]
    if keep_shortcuts_of_eager(module.graph) or len(module.graph.nodes) != count:
        module.recompile()


def _check_classes(one_hot: fx.Node) -> None:
    """Tracing turns `one_hot` into a comparison, which gives a row of zeros for a class that eager refuses."""
    given: dict[str, Any] = dict(zip(("input", "num_classes"), one_hot.args)) | one_hot.kwargs
    classes, count, graph = one_hot.all_input_nodes[0], given.get("num_classes", -1), one_hot.graph
    with graph.inserting_before(one_hot):
        is_valid = graph.call_function(torch.ge, (classes, 0))
        if count != -1:
            is_valid = graph.call_function(
                torch.logical_and, (is_valid, graph.call_function(torch.lt, (classes, count)))
            )
        message = "Class values must be non-negative and smaller than num_classes."
        one_hot.replace_input_with(classes, graph.call_function(checked, (classes, is_valid, message)))


def _copy_results(body: fx.GraphModule) -> None:
    """The gradient of a scan has its body also return what it saves, and then refuses any tensor returned twice."""
    output = body.graph.output_node()
    for result in output.all_input_nodes:
        if getattr(result.meta.get("example_value"), "requires_grad", False):
            with body.graph.inserting_before(output):
                output.replace_input_with(result, body.graph.call_method("clone", (result,)))
    body.recompile()
