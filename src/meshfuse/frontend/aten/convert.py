"""Walks an FX graph of ATen ops, and applies each one's rule or makes it a call into PyTorch."""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from meshfuse.frontend.aten import custom_ops, seeded
from meshfuse.frontend.aten.choose import (
    Choices,
    example_of,
    is_strided,
    is_writing_op,
    may_alias,
    mutates,
    reads_a_float_argument,
    results_of,
    reveals_a_size,
    tensors_in,
)
from meshfuse.frontend.aten.compounds import compound_for
from meshfuse.frontend.aten.control import bodies_of, driver_of
from meshfuse.frontend.aten.flex_attention import FlexAttention, is_fused_by_pytorch, operands_of
from meshfuse.frontend.aten.rules import CPU, RULES, HostNumber, Site, aten
from meshfuse.frontend.aten.sizes import SizeConverter
from meshfuse.frontend.lines import origin_in
from meshfuse.graph import primitives as P
from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.ir import (
    Compound,
    Constant,
    Graph,
    HostScalar,
    InMemory,
    Input,
    Node,
    Origin,
    Output,
    Pointwise,
    Result,
    Role,
    Shape,
    Store,
    TensorType,
    Update,
)
from meshfuse.graph.layout import dense_strides, layout_of
from meshfuse.graph.ops.call import Call, Operand
from meshfuse.graph.ops.control import ControlFlow
from meshfuse.graph.ops.matmul import Matmul
from meshfuse.graph.overwritten import overwritten
from meshfuse.runtime.control import scan

_SEEDS_PER_DRAW = 256


def to_graph(module: fx.GraphModule, on_mesh: bool = False) -> Graph:
    """Ops on a device that has no target stay calls into PyTorch, except on a mesh, which needs to see into them."""
    return _Converter(module, on_mesh, SizeConverter()).convert()


def _origins(nodes: Iterable[fx.Node]) -> Iterator[Origin]:
    calls, previous = 0, None
    for node in nodes:
        op = str(node.args[0] if is_writing_op(node) else node.meta.get("original_aten") or node.target)
        line = origin_in(node.stack_trace or "")
        source = (op, node.meta.get("seq_nr"), line)
        is_next_part = op != str(node.target) and source == previous
        calls, previous = calls + (not is_next_part), source
        yield replace(line, op=op, call=calls)


class _Operands(list[Node]):
    """The inputs of one call: one for each use of a value."""

    def refer(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.refer(element) for element in value]
        if isinstance(value, Tensor | Node):
            self.append(value.node if isinstance(value, Tensor) else value)
            return Operand(len(self) - 1)
        return value


class _Converter:
    def __init__(self, module: fx.GraphModule, on_mesh: bool, sizes: SizeConverter) -> None:
        self.module, self.on_mesh, self.sizes = module, on_mesh, sizes
        self.builder = Builder()
        self.values: dict[fx.Node, Any] = {}
        self.updates: list[Update] = []
        self.input_count = 0
        self.seeds: dict[torch.device, list[Tensor]] = {}
        self.choices = Choices(module.graph, on_mesh)
        self.seeds_to_draw = sum(seeded.is_random(node.target) for node in self.choices.generated)

    def convert(self) -> Graph:
        *body, output = self.module.graph.nodes
        for node, origin in zip(body, _origins(body)):
            self.builder.origin = origin
            try:
                self.values[node] = self._convert(node)
            except Exception as error:
                error.origin = self.builder.origin  # type: ignore[attr-defined]
                raise
        outputs = [self._output(result) for result in results_of(output)]
        for number, (update, views) in self.choices.views_of_updates.items():
            outputs[number] = self._in_updated_input(update, views)
        return _without_unused_products(self.builder.finish(outputs, self.updates))

    def _convert(self, node: fx.Node) -> Any:
        example = node.meta.get("val")
        if node.op == "placeholder":
            value = self.sizes.size(example) if isinstance(example, torch.SymInt) else None
            self.input_count += 1
            op = Input(self._strides(example), self.input_count - 1, value, node.meta.get("is_donated", False))
            return self._in_memory(op, [], example)
        if node.op == "get_attr":
            constant = operator.attrgetter(str(node.target))(self.module)
            if isinstance(constant, fx.GraphModule):
                return constant
            return self._in_memory(Constant(self._strides(constant), constant), [], constant)
        if isinstance(example, torch.SymInt) and self.sizes.knows(example):
            return self.sizes.size(example)
        if node.target is aten._assert_tensor_metadata.default:
            return None
        if node.target is seeded.seeds:
            return self._draw_seeds(*node.args)  # type: ignore[arg-type]
        if node in self.choices.updates:
            return self._update(*fx.node.map_arg(node.args[:2], self.values.__getitem__))
        if node in self.choices.writing_ops:
            return self._call_in_place(node)
        if node.target is operator.getitem and isinstance(elements := self.values[node.all_input_nodes[0]], list):
            value = operator.getitem(elements, node.args[1])
        elif node in self.choices.generated:
            value = self._lower(node)
        else:
            return self._call(node)
        if node in self.choices.true_views and isinstance(value, Tensor) and _has_unknown_strides(value.node):
            return self._call(node)  # its strides follow from a guard on the sizes, which only PyTorch knows
        if node in self.choices.stored and isinstance(value, Tensor):
            return value.stored(self._strides_to_store(example), self.choices.stored[node])
        return value

    def _strides_to_store(self, example: Any) -> Shape:
        """Some fake ops keep the zero strides of an expanded operand, where the real ones give a dense result."""
        shape, strides = self.sizes.shape(example), self._strides(example)
        overlaps = any(stride == 0 and extent != 1 for extent, stride in zip(shape, strides))
        return dense_strides(shape) if overlaps else strides

    def _update(self, target: Any, source: Any) -> Tensor:
        source = source.expand(target.shape)  # the extents are equal, but perhaps only by a guard
        if not isinstance(source.node.op, Store):
            source = source.stored(distinct=True)
        self.updates.append(Update(target.node, source.node))
        return target

    def _type(self, example: Any) -> TensorType | None:
        if not is_strided(example):
            return None
        return TensorType(self.sizes.shape(example), example.dtype, example.device)

    def _strides(self, example: Any) -> Shape:
        return self.sizes.strides(example) if is_strided(example) else ()

    def _in_memory(self, op: Input | Constant | Result, inputs: list[Node], example: Any) -> Any:
        node = self.builder.add(op, inputs, self._type(example))
        if node.type:
            return Tensor(self.builder, node)
        if isinstance(example, torch.SymInt):
            return op.value
        return example if type(example) in (int, float, bool) else node

    def _lower(self, node: fx.Node) -> Any:
        rule, example = RULES[node.target], node.meta["val"]  # type: ignore[index]
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._rule_operand)
        if isinstance(example, list | tuple):
            types = [self._type(result) for result in example]
            values = rule.lower(Site(self.builder, types, self._draw_seed, example_of(node.args)), *args, **kwargs)
            return [type and self._conform(value, type) for value, type in zip(values, types)]
        type = self._type(example)
        assert type is not None
        if 0 in type.shape and not rule.is_view:
            return self.builder.full(0, type)
        return self._conform(
            rule.lower(Site(self.builder, [type], self._draw_seed, example_of(node.args)), *args, **kwargs), type
        )

    def _rule_operand(self, node: fx.Node) -> Any:
        value = self.values[node]
        if isinstance(value, Node) and isinstance(node.meta.get("val"), torch.SymFloat | torch.SymBool):
            dtype = torch.float64 if isinstance(node.meta["val"], torch.SymFloat) else torch.bool
            return HostNumber(self.builder, self.builder.add(HostScalar(()), [value], TensorType((), dtype, CPU)))
        return value

    def _conform(self, value: Tensor, type: TensorType) -> Tensor:
        value = value.to(type.dtype).expand(type.shape)
        return value if value.device == type.device else self.builder.tensor(Pointwise(P.copy), [value], type)

    def _call(self, node: fx.Node) -> Any:
        return self._results(self._add_call(node), node.meta.get("val"), ())

    def _add_call(self, node: fx.Node) -> Node:
        operands = _Operands()
        if is_fused_by_pytorch(node):
            args = tuple(operands.refer(self.values[operand]) for operand in operands_of(node))
            return self.builder.add(Call(FlexAttention(node), args, {}, role=Role.LIBRARY), operands, None)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda operand: operands.refer(self.values[operand]))
        is_listed = any(operand.type for operand in operands) or bool(list(tensors_in(example_of(node))))
        is_listed = is_listed and not reads_a_float_argument(node)
        # A kernel may use the size without reading the result, so none may move up past this call either.
        is_barrier = mutates(node) or reveals_a_size(node)
        if driver := driver_of(node):
            bodies = tuple(_Converter(body, self.on_mesh, self.sizes.inside()).convert() for body in bodies_of(node))
            others = tuple(argument for argument in args if not isinstance(argument, fx.GraphModule))
            call = Call(driver, others, {}, mutates=is_barrier, role=Role.OURS)
            return self.builder.add(ControlFlow(call, bodies, driver is not scan, is_barrier), operands, None)
        role = Role.FALLBACK if is_listed else Role.OURS
        call = Call(node.target, args, dict(kwargs), may_alias(node), is_barrier, role)
        return self.builder.add(compound_for(call, operands), operands, None)

    def _call_in_place(self, node: fx.Node) -> list[Any]:
        """Returns the op's results, and then the new value of each base."""
        bases: Any = node.kwargs["_all_bases"]
        copies = [self.values[base].stored(self._strides_to_store(example_of(base)), distinct=True) for base in bases]
        operands = _Operands()
        operands.refer(copies)  # a call that mutates is taken to write its first operand

        def argument(value: Any) -> Any:
            if not isinstance(value, custom_ops.View):
                return operands.refer(self.values[value]) if isinstance(value, fx.Node) else value
            base = copies[value.base]
            if value.geometry is None:
                return operands.refer(base)
            view = Call(custom_ops.view_of, (Operand(0), *value.geometry), {}, aliases=True, role=Role.OURS)
            return operands.refer(self._results(self.builder.add(view, [base.node], None), None, ()))

        kwargs = fx.node.map_aggregate(custom_ops.arguments_of(node, self.sizes.size), argument)
        call = self.builder.add(Call(node.args[0], (), dict(kwargs), mutates=True), list(operands), None)
        examples = node.meta["val"][: -len(bases)]
        results = self._results(call, examples, ()) if len(examples) > 1 else [self._results(call, examples[0], ())]
        for copy in copies:
            mark = Call(overwritten, (Operand(0),), {}, aliases=True, mutates=True, role=Role.OURS)
            marked = self.builder.add(mark, [copy.node], None)
            results.append(
                Tensor(self.builder, self.builder.add(Result(copy.node.op.strides, ()), [marked], copy.type))
            )
        return results

    def _results(self, call: Node, example: Any, path: tuple[int, ...]) -> Any:
        if isinstance(example, list | tuple):
            return [self._results(call, element, (*path, number)) for number, element in enumerate(example)]
        value = self.sizes.size(example) if isinstance(example, torch.SymInt) else None
        return self._in_memory(Result(self._strides(example), path, value), [call], example)

    def _draw_seed(self, device: torch.device) -> Tensor:
        """A fresh seed from torch's generator, as data, so that kernels stay pure and CUDA graphs advance it."""
        if not self.seeds.get(device):
            count = min(_SEEDS_PER_DRAW, self.seeds_to_draw)
            drawn = self._draw_seeds(count, device)
            self.seeds[device] = [drawn.view((), [number]) for number in range(count)]
        return self.seeds[device].pop(0)

    def _draw_seeds(self, count: int, device: torch.device) -> Tensor:
        arguments = (seeded.LOWEST_SEED, seeded.HIGHEST_SEED, [count])
        draw = Call(aten.randint.low, arguments, {"device": device}, role=Role.OURS, has_dense_results=True)
        call = self.builder.add(draw, [], None)
        type = TensorType((count,), torch.int64, device)
        return Tensor(self.builder, self.builder.add(Result((1,), ()), [call], type))

    def _output(self, result: Any) -> Output:
        if not isinstance(result, fx.Node):
            return Output(result)
        value = self.values[result]
        return Output(value.node, self._strides(result.meta["val"])) if isinstance(value, Tensor) else Output(value)

    def _in_updated_input(self, update: fx.Node, views: list[fx.Node]) -> Output:
        """Take the views again, of the input itself: AOTAutograd remakes the result from the offset that we return."""
        target, new_value = update.all_input_nodes
        self.values[new_value] = self.values[target]
        for view in views:
            self.values[view] = self._convert(view)
        if self.values[views[-1]].node.base is not self.values[target].node:
            # PyTorch had to make one. It must not be held to the traced strides, which are not the input's.
            for view in views:
                self.values[view] = self._results(self._add_call(view), None, ())
        return self._output(views[-1])


def _has_unknown_strides(view: Node) -> bool:
    return isinstance(view.base.op, InMemory) and layout_of(view) is None


def _without_unused_products(graph: Graph) -> Graph:
    """A checkpoint repeats an op even for a later one that takes only its shape, as a dropout mask does."""
    needed = {*graph.results, *(update.value for update in graph.updates)}
    for node in reversed(graph.nodes):
        op = node.inputs[0].op if isinstance(node.op, Result) else node.op
        is_product = isinstance(op, Matmul) or (isinstance(op, Call) and op.target is aten.convolution.default)
        if node in needed or (isinstance(op, Input | Compound) and not is_product):
            needed.update((node, *node.inputs))
    return replace(graph, nodes=tuple(node for node in graph.nodes if node in needed))
