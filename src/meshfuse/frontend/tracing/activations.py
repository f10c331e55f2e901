"""Has a backward compute a layer's input again, where a kernel of it reads what that is made from anyway.

The partitioner saves `silu(gate) * up` beside `gate` and `up`, because the next layer's weight gradient multiplies it.
The kernel of the activation's gradient can write it instead, if that matmul waits until then.
"""

import itertools
import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from meshfuse.frontend.aten.choose import device_of, has_rule, may_alias, mutates
from meshfuse.frontend.aten.rules import aten
from meshfuse.frontend.aten.seeded import is_random
from meshfuse.frontend.torch_internals import OpOverload
from meshfuse.frontend.tracing.convention import is_tangent
from meshfuse.frontend.tracing.joint import (
    MATMULS,
    bytes_of,
    elements_of,
    reached,
    splice_outputs,
    with_descendants,
)
from meshfuse.streams import heights
from meshfuse.targets import generates_for

_FEWEST_BYTES = 4 << 20  # that are worth a second write
_MOST_STEPS = 40  # of a recipe
_MOST_MATMULS_PASSED = 2  # by a weight's gradient, whose other operand lives that much longer


def recompute_layer_inputs(forward: fx.GraphModule, backward: fx.GraphModule, results: int) -> None:
    """The forward returns that many results, and then what it saves."""
    if any(map(mutates, backward.graph.nodes)):
        return
    arguments = _arguments_by_source(_outputs(forward)[results:], backward.graph)
    views: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for output in forward.graph.output_node().all_input_nodes:
        views[_base(output)].append(output)
    for base, saved in views.items():
        is_only_saved = all(view in arguments and view not in _outputs(forward)[:results] for view in saved)
        if is_only_saved and bytes_of(base) >= _FEWEST_BYTES and _recompute(saved, arguments):
            for view in saved:
                place = _outputs(forward).index(view)
                splice_outputs(forward, slice(place, place + 1), [])
                backward.graph.erase_node(arguments.pop(view))
            backward.recompile()


def _outputs(module: fx.GraphModule) -> list[Any]:
    return list(module.graph.output_node().args[0])  # type: ignore[arg-type]


def _arguments_by_source(saved: list[fx.Node], backward: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Each saved node of the forward with the backward's argument for it, which has its name and its fake value."""
    by_name = {node.name: node for node in backward.find_nodes(op="placeholder")}
    pairs = ((node, by_name[node.name]) for node in saved if node.name in by_name)
    return {node: argument for node, argument in pairs if node.meta.get("val") is argument.meta.get("val")}


def _recompute(saved: list[fx.Node], arguments: dict[fx.Node, fx.Node]) -> bool:
    """Whether the backward now does without these views of one tensor."""
    recipe = _recipe(saved, arguments.keys() - saved)
    given = {arguments[view] for view in saved}
    uses = reached(given, lambda node: node.users if node in given or _is_view(node) else ()) - given
    if not recipe or not uses or not all(_is_view(use) or use.target in MATMULS for use in uses):
        return False
    copies = {node: arguments[node] for step in recipe for node in step.all_input_nodes if node not in recipe}
    wide = [node for node in copies.values() if heights.is_as_large(elements_of(node), elements_of(saved[0]))]
    anchor = _after_the_kernel_that_reads(wide, uses) if wide else None
    if anchor is None or not _move_before(anchor, uses):
        return False
    backward = anchor.graph
    with backward.inserting_before(next(node for node in backward.nodes if node in uses)):
        for step in recipe:
            copies[step] = backward.node_copy(step, copies.__getitem__)
    for view in saved:
        arguments[view].replace_all_uses_with(copies[view])
    return True


def _base(node: fx.Node) -> fx.Node:
    return _base(node.all_input_nodes[0]) if _is_view(node) else node


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and may_alias(node) and not mutates(node) and has_rule(node)


def _is_map(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload) or is_random(node.target) or not has_rule(node):
        return _is_view(node)
    is_pointwise = torch.Tag.pointwise in node.target.tags or node.target is aten._to_copy.default
    return _is_view(node) or (is_pointwise and generates_for(device_of(node)))


def _recipe(saved: list[fx.Node], known: set[fx.Node]) -> list[fx.Node]:
    """The maps and views that make them from the `known` values, in order. It is empty if that takes any other op."""

    def is_plain(node: fx.Node) -> bool:
        return _is_map(node) or node.target in (operator.mul, operator.add, operator.sub)  # the latter are of sizes

    steps = reached(saved, lambda node: set(node.all_input_nodes) - known if is_plain(node) else ())
    is_cheap = len(steps) <= _MOST_STEPS and all(map(is_plain, steps))
    return [node for node in saved[0].graph.nodes if node in steps] if is_cheap else []


def _after_the_kernel_that_reads(ingredients: list[fx.Node], uses: set[fx.Node]) -> fx.Node | None:
    """The first step, other than a kernel, to need the gradient that is made from the ingredients soon after `uses`."""
    graph = ingredients[0].graph
    from_tangents = with_descendants(filter(is_tangent, graph.find_nodes(op="placeholder")))

    def readers_of(ingredient: fx.Node) -> set[fx.Node]:
        maps = reached([ingredient], lambda node: () if node in from_tangents else filter(_is_map, node.users))
        return maps & from_tangents

    nodes = list(graph.nodes)
    later = nodes[max(map(nodes.index, uses)) + 1 :]
    readers = [readers_of(ingredient).intersection(later) for ingredient in ingredients]
    gradients = with_descendants(set().union(*readers))
    anchor = next((node for node in later if node in gradients and _is_a_call(node)), None)
    passed = list(itertools.takewhile(lambda node: node is not anchor, later))
    is_near = sum(node.target in MATMULS for node in passed) <= _MOST_MATMULS_PASSED
    return anchor if is_near and not any(each.isdisjoint(passed) for each in readers) else None


def _is_a_call(node: fx.Node) -> bool:
    return node.op == "output" or (bytes_of(node) > 0 and node.target is not operator.getitem and not has_rule(node))


def _move_before(anchor: fx.Node, uses: set[fx.Node]) -> bool:
    """Moves the uses and what needs them, unless that would change the order of other calls."""
    dependent = with_descendants(uses)
    earlier = itertools.takewhile(lambda node: node is not anchor, anchor.graph.nodes)
    moved = [node for node in earlier if node in dependent]
    if not all(node in uses or _is_map(node) for node in moved):
        return False
    for node in moved:
        anchor.prepend(node)
    return True
