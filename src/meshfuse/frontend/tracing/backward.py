"""Tracing `Tensor.backward()` into the graph of the function that calls it.

It becomes one call, of `gradients`, which AOTAutograd takes apart into the ops of the backward, and then assignments to
`.grad`, which Dynamo replays. Where that would not mean what eager's call means, the graph is broken.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import fx
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, TensorVariable, UserFunctionVariable
from torch._dynamo.variables.builder import wrap_fx_proxy

from meshfuse.frontend.torch_internals import FakeTensor, plainly, uses_compiled_autograd

_MOST_BACKWARDS = 16  # in one graph: each is a copy of the model, and a longer loop is quicker to compile in pieces
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class NotOneStep(Exception):
    """A graph with `backward()` in it cannot be compiled, so its frame must be traced again, in pieces."""


@dataclass(frozen=True)
class _Leaf:
    variable: Any  # Dynamo's
    real: torch.Tensor


def gradients(
    loss: torch.Tensor,
    seed: torch.Tensor | None,
    leaves: Sequence[torch.Tensor],
    unreached: Sequence[torch.Tensor],
    retain_graph: bool,
) -> list[torch.Tensor]:
    """The gradient of each leaf, in the leaf's layout. Dynamo found no path from the loss to the `unreached`."""
    if isinstance(loss, FakeTensor):  # Dynamo needs only their shapes
        return [torch.empty_like(leaf) for leaf in leaves]
    found = torch.autograd.grad(loss, [*leaves, *unreached], seed, retain_graph, allow_unused=True)
    if [each is not None for each in found] != [True] * len(leaves) + [False] * len(unreached):
        raise NotOneStep("the gradients are not those that Dynamo expected")
    with torch.no_grad():
        return [torch.empty_like(leaf).copy_(gradient) for leaf, gradient in zip(leaves, found)]


def backward_calls(graph: fx.Graph) -> list[fx.Node]:
    return graph.find_nodes(op="call_function", target=gradients)


def freed_by(calls: Iterable[fx.Node]) -> set[Any]:
    """The nodes of autograd whose saved tensors these calls of `gradients` free."""
    return {node for call in calls for node in call.meta["freed"]}


def history(first: Any, stops: Iterable[Any] = ()) -> set[Any]:
    """A node of autograd and all that come before it, up to the `stops` and without them."""
    seen, pending = {None, *stops}, [first]
    found = set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            found.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return found


def is_accumulator(node: Any) -> bool:
    return node.name() == "torch::autograd::AccumulateGrad"


class TrainedLeaves:
    """The leaves that have got a gradient in one frame's trace.

    After `p -= step`, Dynamo has a new variable for `p`, which would know nothing of `p.grad`.
    """

    def __init__(self) -> None:
        self._variables: dict[int, Any] = {}  # by the identity of the example
        self._examples: list[torch.Tensor] = []  # kept, so that none of those identities is used again

    def add(self, variable: Any) -> None:
        self._examples.append(_example(variable))
        self._variables[id(self._examples[-1])] = variable

    def original_of(self, variable: Any) -> Any:
        if not self._variables or type(variable) is not TensorVariable:
            return variable
        return self._variables.get(id(variable.as_proxy().node.meta.get("example_value")), variable)


def trace_backward(
    tracer: Any,
    trained: TrainedLeaves,
    loss: Any,
    gradient: Any = None,
    retain_graph: Any = None,
    create_graph: Any = None,
    inputs: Any = None,
) -> Any:
    """The arguments and the result are Dynamo's variables."""
    seed, inputs = (None if _is_none(each) else each for each in (gradient, inputs))
    if inputs is not None or _flag(create_graph):
        refuse("backward() is given `inputs` or `create_graph`")
    _check_the_graph(tracer.output)
    nodes = history(_example(loss).grad_fn)
    leaves = _leaves(tracer.output, nodes)
    reached = {id(node.variable) for node in nodes if is_accumulator(node)}
    if not reached or not reached <= leaves.keys():
        refuse("the loss does not come from leaves that were made before the call")
    used = [leaf for key, leaf in leaves.items() if key in reached]
    for leaf in used:
        _require_plain_accumulation(leaf)

    retains = _flag(retain_graph)
    unreached = [leaf.variable.as_proxy() for key, leaf in leaves.items() if key not in reached]
    operands = (loss.as_proxy(), seed and seed.as_proxy(), [leaf.variable.as_proxy() for leaf in used], unreached)
    call = tracer.output.create_proxy("call_function", gradients, (*operands, retains), {})
    call.node.meta["freed"] = _Nodes(() if retains else (node for node in nodes if not is_accumulator(node)))
    for leaf, found in zip(used, wrap_fx_proxy(tracer, call).items):  # type: ignore[attr-defined]
        trained.add(leaf.variable)
        follow(tracer, _accumulate, [leaf.variable, found], {})
    return ConstantVariable.create(None)


class _Nodes(frozenset[Any]):
    def __deepcopy__(self, memo: Any) -> "_Nodes":
        """A graph may be copied with its notes, and a node of autograd cannot be."""
        return self


def _accumulate(leaf: torch.Tensor, gradient: torch.Tensor) -> None:
    if leaf.grad is None:
        leaf.grad = gradient
    else:
        leaf.grad.add_(gradient)


def follow(tracer: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Have Dynamo trace a call of a Python function."""
    return UserFunctionVariable(function).call_function(tracer, list(args), kwargs)


def refuse(explanation: str) -> NoReturn:
    """Break the graph here."""
    unimplemented(gb_type="Part of a training step", context="", explanation=explanation, hints=[])


def _check_the_graph(output: Any) -> None:
    if not output.is_root_tracer() or uses_compiled_autograd() or torch.is_anomaly_enabled():
        refuse("backward() is called inside another op, or autograd is being watched")
    if output.side_effects.tensor_hooks or output.backward_state:
        refuse("the function registers a hook")
    if len(backward_calls(output.graph)) >= _MOST_BACKWARDS:
        refuse("backward() is called too often")
    # Only cutting a graph into a forward and a backward makes values be computed again.
    if output.graph.find_nodes(op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint):
        refuse("the function has an activation checkpoint")


def _leaves(output: Any, nodes: set[Any]) -> dict[int, _Leaf]:
    """The graph's inputs that can get a `.grad`, by the identity of their examples. None may have one of the nodes."""
    effects, leaves = output.side_effects, {}
    for real in effects.keepalive:
        variable = effects.id_to_variable.get(id(real))
        if not (isinstance(real, torch.Tensor) and real.requires_grad) or isinstance(real, FakeTensor):
            continue
        if not isinstance(variable, TensorVariable) or variable.source is None:
            continue
        example = _example(variable)
        if example.grad_fn in nodes:
            refuse("the loss has a history from before the call")
        if real.is_leaf and example.is_leaf and example.requires_grad:
            leaves[id(example)] = _Leaf(variable, real)
    return leaves


def _require_plain_accumulation(leaf: _Leaf) -> None:
    """Now, and in every later call of the trace."""
    real, source = leaf.real, leaf.variable.source
    with plainly():
        if any(getattr(real, name) for name in _HOOKS) or _has_hooks_on_accumulator(real):
            refuse("a parameter has a hook")
        if type(_example(leaf.variable)) is not FakeTensor or getattr(real, "grad_dtype", real.dtype) != real.dtype:
            refuse("a parameter is of a subclass, or has a `grad_dtype`")
        if real.grad is not None and (real.grad.requires_grad or real.grad.layout != torch.strided):
            refuse("a parameter's gradient is sparse, or has a history")
    for name in _HOOKS:
        check = GuardBuilder.CONSTANT_MATCH if getattr(real, name) is None else GuardBuilder.SEQUENCE_LENGTH
        install_guard(AttrSource(source, name).make_guard(check))
    install_guard(AttrSource(source, "is_leaf").make_guard(GuardBuilder.CONSTANT_MATCH))


def _has_hooks_on_accumulator(leaf: torch.Tensor) -> bool:
    """A node shows its hooks only through the handle of another."""
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    handles: list[Any] = [register(lambda *_: None) for register in (node.register_hook, node.register_prehook)]
    has_others = any(len(handle.hooks_dict_ref()) > 1 for handle in handles)
    for handle in handles:
        handle.remove()
    return has_others


def _example(variable: Any) -> Any:
    return variable.as_proxy().node.meta["example_value"]


def _is_none(variable: Any) -> bool:
    return variable is None or (variable.is_python_constant() and variable.as_python_constant() is None)


def _flag(variable: Any) -> bool:
    if variable is not None and not variable.is_python_constant():
        refuse("an option of backward() is not a constant")
    return variable is not None and bool(variable.as_python_constant())
