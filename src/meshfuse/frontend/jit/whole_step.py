"""Completing a graph that holds `backward()`, so that it compiles as one graph with no autograd around it."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from meshfuse.frontend.aten import annotations
from meshfuse.frontend.mesh.recording import Recording
from meshfuse.frontend.torch_internals import failing_in_backward, was_written
from meshfuse.frontend.tracing.backward import NotOneStep, backward_calls, freed_by, history, is_accumulator

_INPUTS = ("placeholder", "get_attr")
_SECOND_BACKWARD = (
    "Trying to backward through the graph a second time: the jitted function has already called backward(). "
    "Specify retain_graph=True there."
)


def detach_spent_results(module: fx.GraphModule) -> list[int]:
    """Detach the results that `backward()` has gone through, such as the loss, and return their positions."""
    calls = backward_calls(module.graph)
    if not calls:
        return []
    examples = [node.meta.get("example_value") for node in module.graph.nodes if node.op in _INPUTS]
    if any(isinstance(x, torch.Tensor) and x.grad_fn and was_written(x) for x in examples):
        raise NotOneStep("the function gives an argument a history")
    freed, output = freed_by(calls), module.graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    spent = [n for n, node in enumerate(results) if getattr(node.meta.get("example_value"), "requires_grad", False)]
    for position in spent:
        example = results[position].meta["example_value"]
        if not _is_spent(example, freed):
            raise NotOneStep("a result can still be differentiated")
        with module.graph.inserting_before(output):
            results[position] = module.graph.call_method("detach", (results[position],))
        results[position].meta["example_value"] = example.detach()
    output.args = (tuple(results),)
    module.recompile()
    return spent


def _is_spent(result: torch.Tensor, freed: set[Any]) -> bool:
    """Whether every way from it to a leaf is through a freed node, and eager would miss what those had saved."""
    if result.grad_fn is None or any(map(is_accumulator, history(result.grad_fn, stops=freed))):
        return False
    kinds = {type(node) for node in history(result.grad_fn) & freed}
    return any(name.startswith("_raw_saved_") for kind in kinds for name in dir(kind))


def with_spent_results(run: Callable[..., Any], spent: list[int]) -> Callable[..., Any]:
    """As in eager, those results require grad, and differentiating one is an error."""

    def call(*args: Any) -> list[Any]:
        results = list(run(*args))
        for position in spent:
            results[position] = failing_in_backward(results[position], _SECOND_BACKWARD)
        return results

    return call if spent else run


def place_gradients(module: fx.GraphModule, inputs: Any, recording: Recording) -> None:
    """Annotate each gradient with its parameter's placement, where it is made and where it is returned."""
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    arguments = dict(zip(placeholders, inputs, strict=True))
    annotated: dict[int, int] = {}  # the number of the annotation, by the identity of the gradient's example
    for call in backward_calls(graph):
        leaves: Any = call.args[2]
        locations = [recording.location_of(arguments.get(leaf)) for leaf in leaves]
        for gradient in list(call.users):
            assert gradient.target is operator.getitem
            location = locations[gradient.args[1]]  # type: ignore[index]
            if location is None:
                raise NotOneStep("a plain parameter must get a plain gradient")
            recording.locations.append(location.reduced())
            number = annotated[id(gradient.meta["example_value"])] = len(recording.locations) - 1
            with graph.inserting_after(gradient):
                placed = _annotation(gradient, number)
            gradient.replace_all_uses_with(placed)
            placed.update_arg(0, gradient)
    output = graph.output_node()
    for result in output.all_input_nodes:
        if (key := id(result.meta.get("example_value"))) in annotated:
            with graph.inserting_before(output):
                output.replace_input_with(result, _annotation(result, annotated[key]))
    module.recompile()


def _annotation(node: fx.Node, number: int) -> fx.Node:
    placed = node.graph.call_function(annotations.shard, (node, number))
    placed.meta.update(node.meta)
    return placed
