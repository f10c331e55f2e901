"""Decides, before anything is lowered, which ops we generate and which of their results PyTorch gets to see."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2

from meshfuse.frontend.aten.dtypes import ORDINARY, STORABLE, Dtypes, overflows
from meshfuse.frontend.aten.rules import CPU, RULES, aten, known_equal
from meshfuse.frontend.torch_internals import HigherOrderOperator, OpOverload
from meshfuse.targets import generates_for

_READ_NO_ELEMENTS = (aten.sym_size.int, aten.sym_numel.default, aten._assert_tensor_metadata.default)
# Their schemas do not say that the result shares the operand's memory.
_UNDECLARED_ALIASES = (aten._unsafe_view.default, torch.ops._c10d_functional.wait_tensor.default)


def example_of(argument: Any) -> Any:
    """An argument with each node replaced by the fake value that it had when traced, or by the graph that it names."""
    return fx.node.map_arg(argument, _example_of_node)


def _example_of_node(node: fx.Node) -> Any:
    if node.op == "get_attr":
        attribute = operator.attrgetter(str(node.target))(node.graph.owning_module)
        if isinstance(attribute, fx.GraphModule):
            return attribute
    return node.meta.get("val")


def results_of(output: fx.Node) -> Any:
    """The condition of a loop returns its one result bare."""
    results = output.args[0]
    return results if isinstance(results, list | tuple) else () if results is None else (results,)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for element in value:
            yield from tensors_in(element)


def device_of(node: fx.Node) -> torch.device:
    return next(tensors_in(example_of(node))).device


def is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def _is_update(node: fx.Node) -> bool:
    """Functionalisation leaves one `copy_` for each input that the program changes."""
    if node.target is not aten.copy_.default or not _kernels_can_take(node, STORABLE):
        return False
    target, value = example_of(node.args[:2])
    same_type = (target.dtype, target.device) == (value.dtype, value.device) and known_equal(target.shape, value.shape)
    return same_type and node.all_input_nodes[0].op == "placeholder"


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def is_writing_op(node: fx.Node) -> bool:
    """Whether it wraps a custom op that writes to its arguments."""
    if node.target is not auto_functionalized_v2 or not isinstance(op := node.args[0], OpOverload):
        return False
    bases = example_of(node.kwargs["_all_bases"])
    return bool(bases) and all(map(is_strided, bases)) and not any(result.alias_info for result in op._schema.returns)


def reveals_a_size(node: fx.Node) -> bool:
    """Whether only running it tells a size or an integer that later ops may use."""
    return any(symbol.is_integer for symbol in node.meta.get("unbacked_bindings") or ())


def reads_a_float_argument(node: fx.Node) -> bool:
    """Dynamo passes a Python float that changes as a 0-dim tensor, and reads it back. That is no op of the user."""
    if node.target is not aten._local_scalar_dense.default or node.all_input_nodes[0].op != "placeholder":
        return False
    argument = example_of(node.args[0])
    return (argument.dim(), argument.dtype, argument.device) == (0, torch.float64, CPU)


def may_alias(node: fx.Node) -> bool:
    if isinstance(node.target, OpOverload):
        return node.target in _UNDECLARED_ALIASES or any(result.alias_info for result in node.target._schema.returns)
    return bool(list(tensors_in(example_of(node))))


def _kernels_can_take(node: fx.Node, dtypes: Dtypes) -> bool:
    results, operands = list(tensors_in(example_of(node))), list(tensors_in(example_of(node.all_input_nodes)))
    if not results or results[0].dtype not in dtypes:
        return False
    allowed = dtypes | ORDINARY
    if not all(is_strided(x) and x.dtype in allowed and not x.is_neg() for x in results + operands):
        return False
    device = results[0].device
    placed = results + [operand for operand in operands if operand.dim() > 0 or operand.device != CPU]
    return all(tensor.device == device for tensor in placed)


def _has_overflowing_number(node: fx.Node) -> bool:
    assert isinstance(node.target, OpOverload)
    parameters = node.target._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), node.args)) | node.kwargs
    scalars = [given.get(parameter.name) for parameter in parameters if "number" in str(parameter.type)]
    return any(isinstance(scalar, int | float) and overflows(scalar, example_of(node).dtype) for scalar in scalars)


def has_rule(node: fx.Node) -> bool:
    rule = RULES.get(node.target) if isinstance(node.target, OpOverload | HigherOrderOperator) else None
    if rule is None or not _kernels_can_take(node, rule.dtypes):
        return False
    if node.meta.get("unbacked_bindings") and not rule.reveals_its_size:
        return False
    if rule.converts_numbers and _has_overflowing_number(node):
        return False
    return rule.applies is None or rule.applies(*example_of(node.args), **example_of(node.kwargs))


class Choices:
    def __init__(self, graph: fx.Graph, on_mesh: bool) -> None:
        self._on_mesh = on_mesh
        self.updates: set[fx.Node] = set()
        self.writing_ops: set[fx.Node] = set()  # that we call ourselves, without their wrapper
        self.generated: set[fx.Node] = set()
        self.stored: dict[fx.Node, bool] = {}  # what PyTorch will see, and whether it must be distinct
        self.true_views: set[fx.Node] = set()  # for which a copy will not do
        for node in graph.nodes:
            if node.op == "call_function":
                self._classify(node)
        for result in graph.output_node().all_input_nodes:
            self._expose(result, distinct=True)
        self.views_of_updates = dict(self._views_of_updates(graph.output_node()))  # by position among the results

    def _views_of_updates(self, output: fx.Node) -> Iterator[tuple[int, tuple[fx.Node, list[fx.Node]]]]:
        """The results that are views of an input's new value, each with that update and the views that lead to it."""
        updates = {update.args[1]: update for update in self.updates}
        for number, (node, role) in enumerate(zip(results_of(output), output.meta.get("desc", ()))):
            views: list[fx.Node] = []
            while node not in updates and self._is_our_view(node):
                views.insert(0, node)
                node = node.args[0]
            # What is saved for backward has to keep its value, whatever happens to the input later.
            if views and node in updates and "saved" not in role.expr():
                yield number, (updates[node], views)

    def _is_our_view(self, node: fx.Node) -> bool:
        return node in self.generated and (node.target is operator.getitem or may_alias(node))

    def _classify(self, node: fx.Node) -> None:
        if node.target is operator.getitem:
            if node.args[0] in self.generated:
                self.generated.add(node)
        elif _is_update(node) and self._has_target(node):
            self.updates.add(node)
            self._expose(node.all_input_nodes[-1], distinct=True)
        elif has_rule(node) and self._has_target(node):
            self.generated.add(node)
        elif is_writing_op(node) and not self._on_mesh and self._can_copy_bases(node):
            self.writing_ops.add(node)
            fx.node.map_arg(
                [value for name, value in node.kwargs.items() if name != "_all_bases"],
                lambda operand: self._expose(operand, distinct=False),
            )
        elif node.target not in _READ_NO_ELEMENTS:
            for operand in node.all_input_nodes:
                self._expose(operand, distinct=mutates(node) or may_alias(node))

    def _can_copy_bases(self, node: fx.Node) -> bool:
        bases = example_of(node.kwargs["_all_bases"])
        return all(base.dtype in STORABLE and not base.is_neg() and generates_for(base.device) for base in bases)

    def _has_target(self, node: fx.Node) -> bool:
        return self._on_mesh or generates_for(device_of(node))

    def _expose(self, node: fx.Node, distinct: bool) -> None:
        """Give the tensor that `node` is a view of the memory that it has in eager."""
        while node in self.generated:
            producer: Any = node.args[0] if node.target is operator.getitem else node
            if producer.target is operator.getitem or not RULES[producer.target].is_view:
                self.stored[node] = distinct or self.stored.get(node, False)
                return
            if node.target is aten.view.dtype:  # our views keep their dtype, so PyTorch has to make this one
                self.generated.remove(node)
                distinct = True
            elif distinct and not self._on_mesh:  # a rank's piece has a layout of its own
                self.true_views.add(node)
            node = producer.args[0]
