"""Walks an FX graph of ATen ops, and applies each one's rule or makes it a call into PyTorch."""

import functools
import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from meshfuse.frontend.aten.rules import CPU, RULES, HostNumber, Site, aten
from meshfuse.frontend.aten.sizes import SizeConverter
from meshfuse.frontend.torch_internals import OpOverload
from meshfuse.graph import primitives as P
from meshfuse.graph.arithmetic import FLOAT8_DTYPES, HALF_DTYPES
from meshfuse.graph.builder import Builder, Tensor
from meshfuse.graph.ir import (
    Call,
    Constant,
    Graph,
    HostScalar,
    Input,
    Node,
    Operand,
    Origin,
    Output,
    Pointwise,
    Result,
    Shape,
    Store,
    TensorType,
    Update,
)
from meshfuse.targets import generates_for

_DTYPES = {
    *(torch.bool, torch.float32, torch.float64, *HALF_DTYPES, *FLOAT8_DTYPES),
    *(torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
}
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n?(.*)')
_SEEDS_PER_DRAW = 256


def to_graph(module: fx.GraphModule) -> Graph:
    return _Converter(module).convert()


def _example(argument: Any) -> Any:
    return fx.node.map_arg(argument, lambda node: node.meta.get("val"))


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for element in value:
            yield from _tensors_in(element)


def _is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def _kernels_can_take(node: fx.Node) -> bool:
    results = list(_tensors_in(node.meta.get("val")))
    operands = list(_tensors_in([operand.meta.get("val") for operand in node.all_input_nodes]))
    if not results or not all(_is_strided(t) and t.dtype in _DTYPES and not t.is_neg() for t in results + operands):
        return False
    device = results[0].device
    placed = results + [operand for operand in operands if operand.dim() > 0 or operand.device != CPU]
    return all(tensor.device == device for tensor in placed) and generates_for(device)


def _is_update(node: fx.Node) -> bool:
    """Functionalisation leaves one `copy_` for each input that the program changes."""
    if node.target is not aten.copy_.default or not _kernels_can_take(node):
        return False
    target, value = _example(node.args[:2])
    same_type = (target.dtype, target.device, str(target.shape)) == (value.dtype, value.device, str(value.shape))
    return same_type and node.args[0].op == "placeholder"  # type: ignore[union-attr]


@functools.lru_cache(maxsize=4096)
def _origin(stack_trace: str, op: str) -> Origin:
    frames = _FRAME.findall(stack_trace)
    users = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])] or frames
    return Origin(users[-1][0], int(users[-1][1]), users[-1][2].strip(), op) if users else Origin(op=op)


class _Converter:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.builder = Builder()
        self.sizes = SizeConverter()
        self.values: dict[fx.Node, Any] = {}
        self.updates: list[Update] = []
        self.input_count = 0
        self.seeds: dict[torch.device, list[Tensor]] = {}
        self.generated: set[fx.Node] = set()
        self.stored: dict[fx.Node, bool] = {}  # what PyTorch will see, and whether it must be distinct

    def convert(self) -> Graph:
        *body, output = self.module.graph.nodes
        results = list(output.args[0] or ())
        for node in body:
            self._classify(node)
        for result in results:
            if isinstance(result, fx.Node):
                self._expose(result, distinct=True)
        for node in body:
            self.builder.origin = _origin(node.meta.get("stack_trace") or "", str(node.target))
            try:
                self.values[node] = self._convert(node)
            except Exception as error:
                error.origin = self.builder.origin  # type: ignore[attr-defined]
                raise
        return self.builder.finish([self._output(result) for result in results], self.updates)

    def _classify(self, node: fx.Node) -> None:
        if node.op != "call_function":
            return
        rule = RULES.get(node.target) if isinstance(node.target, OpOverload) else None
        if node.target is operator.getitem:
            if node.args[0] in self.generated:
                self.generated.add(node)
        elif _is_update(node):
            self._expose(node.args[1], distinct=True)  # type: ignore[arg-type]
        elif (
            rule
            and _kernels_can_take(node)
            and (not rule.applies or rule.applies(*_example(node.args), **_example(node.kwargs)))
        ):
            self.generated.add(node)
        elif node.target not in (aten.sym_size.int, aten.sym_numel.default, aten._assert_tensor_metadata.default):
            mutates = isinstance(node.target, OpOverload) and node.target._schema.is_mutable
            for operand in node.all_input_nodes:
                self._expose(operand, distinct=mutates or self._may_alias(node))

    def _expose(self, node: fx.Node, distinct: bool) -> None:
        """Give the tensor that `node` is a view of the memory that it has in eager."""
        while node in self.generated:
            producer: Any = node.args[0] if node.target is operator.getitem else node
            if producer.target is operator.getitem or not RULES[producer.target].is_view:
                self.stored[node] = distinct or self.stored.get(node, False)
                return
            node = producer.args[0]

    @staticmethod
    def _may_alias(node: fx.Node) -> bool:
        if isinstance(node.target, OpOverload):
            declared = any(result.alias_info for result in node.target._schema.returns)
            return declared or node.target in (
                aten._unsafe_view.default,
                torch.ops._c10d_functional.wait_tensor.default,
            )
        return any(True for _ in _tensors_in(node.meta.get("val")))

    def _convert(self, node: fx.Node) -> Any:
        example = node.meta.get("val")
        if node.op == "placeholder":
            value = self.sizes.size(example) if isinstance(example, torch.SymInt) else None
            self.input_count += 1
            return self._in_memory(Input(self._strides(example), self.input_count - 1, value), [], example)
        if node.op == "get_attr":
            constant = operator.attrgetter(str(node.target))(self.module)
            return self._in_memory(Constant(self._strides(constant), constant), [], constant)
        if isinstance(example, torch.SymInt) and self.sizes.knows(example):
            return self.sizes.size(example)
        if node.target is aten._assert_tensor_metadata.default:
            return None
        if _is_update(node):
            target, source = (self.values[argument] for argument in node.args[:2])  # type: ignore[index]
            if not isinstance(source.node.op, Store):
                source = source.stored(distinct=True)
            self.updates.append(Update(target.node, source.node))
            return target
        if node.target is operator.getitem and isinstance(self.values[node.args[0]], list):  # type: ignore[index]
            value = self.values[node.args[0]][node.args[1]]  # type: ignore[index]
        elif node in self.generated:
            value = self._lower(node)
        else:
            return self._call(node)
        if node in self.stored and isinstance(value, Tensor):
            return value.stored(self._strides(example), self.stored[node])
        return value

    def _type(self, example: Any) -> TensorType | None:
        return (
            TensorType(self.sizes.shape(example.shape), example.dtype, example.device) if _is_strided(example) else None
        )

    def _strides(self, example: Any) -> Shape:
        return self.sizes.shape(example.stride()) if _is_strided(example) else ()

    def _in_memory(self, op: Input | Constant | Result, inputs: list[Node], example: Any) -> Any:
        node = self.builder.add(op, inputs, self._type(example))
        if node.type:
            return Tensor(self.builder, node)
        return (
            op.value if isinstance(example, torch.SymInt) else example if type(example) in (int, float, bool) else node
        )

    def _lower(self, node: fx.Node) -> Any:
        example = node.meta["val"]
        several = isinstance(example, list | tuple)
        types = [self._type(result) for result in (example if several else [example])]
        if not several and types[0] and 0 in types[0].shape and not RULES[node.target].is_view:  # type: ignore[index]
            return self.builder.full(0, types[0])
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._rule_operand)
        lowered = RULES[node.target].lower(Site(self.builder, types, self._draw_seed), *args, **kwargs)  # type: ignore[index]
        results = [type and self._conform(value, type) for value, type in zip(lowered if several else [lowered], types)]
        return results if several else results[0]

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
        operands: dict[Node, Operand] = {}

        def refer(value: Any) -> Any:
            if isinstance(value, list):
                return [refer(element) for element in value]
            if isinstance(value, Tensor | Node):
                return operands.setdefault(value.node if isinstance(value, Tensor) else value, Operand(len(operands)))
            return value

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda operand: refer(self.values[operand]))
        mutates = isinstance(node.target, OpOverload) and node.target._schema.is_mutable
        is_listed = any(operand.type for operand in operands) or any(True for _ in _tensors_in(node.meta.get("val")))
        op = Call(node.target, args, dict(kwargs), self._may_alias(node), mutates, is_listed)
        return self._results(self.builder.add(op, list(operands), None), node.meta.get("val"), ())

    def _results(self, call: Node, example: Any, path: tuple[int, ...]) -> Any:
        if isinstance(example, list | tuple):
            return [self._results(call, element, (*path, number)) for number, element in enumerate(example)]
        value = self.sizes.size(example) if isinstance(example, torch.SymInt) else None
        return self._in_memory(Result(self._strides(example), path, value), [call], example)

    def _draw_seed(self, device: torch.device) -> Tensor:
        """A fresh seed from torch's generator, as data, so that kernels stay pure and CUDA graphs advance it."""
        if not self.seeds.get(device):
            count = min(_SEEDS_PER_DRAW, sum(map(_count_seeds, self.generated)))
            arguments = (-(2**63), 2**63 - 1, [count])
            call = self.builder.add(Call(aten.randint.low, arguments, {"device": device}, is_listed=False), [], None)
            drawn = Tensor(
                self.builder, self.builder.add(Result((1,), ()), [call], TensorType((count,), torch.int64, device))
            )
            self.seeds[device] = [drawn.view((), [number]) for number in range(count)]
        return self.seeds[device].pop(0)

    def _output(self, result: Any) -> Output:
        if not isinstance(result, fx.Node):
            return Output(result)
        value = self.values[result]
        return Output(value.node, self._strides(result.meta["val"])) if isinstance(value, Tensor) else Output(value)


def _count_seeds(node: fx.Node) -> int:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
