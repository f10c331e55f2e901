"""Turns the steps that fusion leaves into a host program."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from meshfuse.fusion.steps import Fusion, Step
from meshfuse.graph import ir as graph
from meshfuse.graph.factors import operation_of
from meshfuse.graph.ir import Compound, Node, Origin, Role, Shape
from meshfuse.graph.layout import layout_of
from meshfuse.graph.ops import call as calls
from meshfuse.graph.ops import loop as loops
from meshfuse.graph.ops.collective import Collective
from meshfuse.graph.ops.control import ControlFlow
from meshfuse.graph.ops.matmul import is_matmul
from meshfuse.graph.symbolic import Expr
from meshfuse.host.ir import (
    Allocate,
    Call,
    Communicate,
    Function,
    HostProgram,
    Launch,
    Loop,
    NamedKernel,
    Number,
    Op,
    Pointer,
    Ref,
    Restride,
    Return,
    Statement,
    Take,
    Wait,
)
from meshfuse.host.sizes import SizeBinder
from meshfuse.kernel.canonical import canonicalize
from meshfuse.kernel.ir import Launchable, together
from meshfuse.kernel.scalars import Buffer
from meshfuse.kernel.verify import verify
from meshfuse.passes.destinations import find_destinations, is_all_of_its_base

_OPS_IN_A_NAME = 4
_UNREMARKABLE_OPS = ("to_copy", "clone", "convert_element_type", "getitem", "view", "unsafe_view")


def build_host_program(fusion: Fusion) -> HostProgram:
    """Each collective is followed at once by its wait."""
    return _HostBuilder(fusion).build()


def _kernel_name(origins: Sequence[Origin]) -> str:
    """From its ops, for profilers. Only letters, digits and underscores reach the generated code."""
    ops = (origin.op.split(".")[1].strip("_") for origin in origins if origin.op.count(".") == 2)
    words = list(dict.fromkeys(re.sub(r"\W", "", op.removeprefix("native_"), flags=re.ASCII) for op in ops))
    chosen = [word for word in words if word not in _UNREMARKABLE_OPS] or words or ["copy"]
    return "_".join(
        ["fused", *(chosen if len(chosen) <= _OPS_IN_A_NAME else [*chosen[:2], *chosen[2 - _OPS_IN_A_NAME :]])]
    )


class _HostBuilder:
    def __init__(self, fusion: Fusion, unfilled: Collection[Node] = ()) -> None:
        self.fusion, self.bodies = fusion, fusion.bodies
        in_kernels = {node for step in fusion.steps if step.kernel for node in step.nodes}
        self.destinations = find_destinations(fusion.graph, unfilled, in_kernels)
        self.prefix = ""  # of every name
        self.statements: list[Statement] = []
        self.sizes = SizeBinder(self.statements)
        self.names: dict[Node, str] = {}
        self.constants: dict[str, Any] = {}
        self.kernels: dict[tuple[Launchable, torch.device], tuple[int, NamedKernel]] = {}
        self.launch_numbers: dict[Step, int] = {}
        self.users = fusion.graph.users()
        self.returned = set(fusion.graph.results)
        # A copy to or from a call has that call's origin, but the kernel does none of its work.
        self.called = {
            node.origin
            for node in (step.nodes[0] for step in fusion.steps)
            if isinstance(node.op, Compound) and node.op.role is not Role.OURS
        }

    def build(self, checks_strides: bool = False) -> HostProgram:
        inputs = self.fusion.graph.inputs
        self.names.update({node: f"{self.prefix}arg{number}" for number, node in enumerate(inputs)})
        self.sizes.learn_from((node, self.names[node]) for node in inputs)
        for node in inputs if checks_strides else ():
            if isinstance(node.op, graph.Input) and node.op.strides and self.users[node]:
                self.sizes.require(node.op.strides)
                self.statements.append(Restride(self.names[node], node.op.strides))
        for step in self.fusion.steps:
            self._step(step)
        returned = [
            self._ref(o.value, o.strides) if isinstance(o.value, Node) else o.value for o in self.fusion.graph.outputs
        ]
        self.sizes.require(value for value in returned if isinstance(value, Expr))
        self.statements.append(Return(tuple(returned)))
        kernels = tuple(kernel for _, kernel in self.kernels.values())
        arguments = tuple(self.names[node] for node in inputs)
        donated = frozenset(self.names[x] for x in inputs if isinstance(x.op, graph.Input) and x.op.is_donated)
        return HostProgram(arguments, self.constants, kernels, tuple(self.statements), donated)

    def _step(self, step: Step) -> None:
        if step.kernel:
            # A value that was made in its destination needs no copy to get there.
            writes = (node for node in step.nodes if isinstance(node.op, graph.Write))
            done = {self.fusion.placed[write].buffer for write in writes if write in self.destinations}
            parts = [(part, [store for store in part.stores if store.buffer not in done]) for part in step.kernel.parts]
            if left := [part.with_stores(stores) if done else part for part, stores in parts if stores]:
                self._launch(step, together(left))
            return
        node = step.nodes[0]
        match node.op:
            case Collective() as collective:
                self._communicate(node, collective)
            case loops.Loop() as loop:
                self._loop(node, loop)
            case ControlFlow() as flow:
                functions = [Ref(self._function(body)) for body in flow.bodies]
                self._call(node, flow.with_functions(functions), functions)
            case calls.RunByPyTorch() as op:
                self._call(node, op.as_call(node.inputs))
            case _:
                self._name(node)

    def _fresh_name(self, node: Node) -> str:
        self.names[node] = f"{self.prefix}t{len(self.names)}"
        return self.names[node]

    def _name(self, node: Node) -> str:
        """The name of a node's memory, which is allocated when it is first named."""
        if node in self.fusion.placed:
            node = self.fusion.owners[self.fusion.placed[node].buffer]
        while node in self.destinations:
            node = self.destinations[node]
        if node not in self.names:
            if isinstance(node.op, graph.HostScalar):
                return self._name(node.inputs[0])
            if isinstance(node.op, graph.Constant):
                self.constants[self._fresh_name(node)] = node.op.value
            else:
                strides = self.fusion.placed[node].strides
                self.sizes.require((*node.shape, *strides))
                self.statements.append(Allocate(self._fresh_name(node), node.tensor_type, strides))
        return self.names[node]

    def _ref(self, node: Node, eager_strides: Shape | None = None) -> Ref:
        layout = layout_of(node) if node.type else None
        if layout is None:
            return Ref(self._name(node))
        strides = layout.strides
        if eager_strides is not None:
            is_free = [extent == 1 or node.numel == 0 for extent in node.shape]
            strides = tuple(eager if free else ours for free, eager, ours in zip(is_free, eager_strides, strides))
        if node is node.base and strides == layout.strides and node not in self.destinations:
            return Ref(self._name(node))
        self.sizes.require((*node.shape, *strides, layout.offset))
        return Ref(self._name(node.base), (node.shape, strides, layout.offset))

    def _launch(self, step: Step, kernel: Launchable) -> None:
        owners, device = self.fusion.owners, step.nodes[0].device

        def is_by_value(buffer: Buffer) -> bool:
            return isinstance(owners[buffer].op, graph.HostScalar) or owners[buffer].device != device

        canonical = canonicalize(kernel, owners.__getitem__, is_by_value)
        self.sizes.require([*canonical.sizes, *(start for _, start in canonical.arguments)])
        arguments: list[Pointer | Number] = []
        for buffer, start in canonical.arguments:
            name, is_python = self._name(owners[buffer]), isinstance(owners[buffer].op, graph.HostScalar)
            arguments.append(
                Number(name, None if is_python else start)
                if is_by_value(buffer)
                else Pointer(name, start, buffer.dtype)
            )
        origins = tuple(dict.fromkeys(origin for node in step.nodes for origin in self.fusion.origins[node]))
        generated = tuple(origin for origin in origins if origin not in self.called)
        key = canonical.kernel, device
        if key not in self.kernels:
            for part in canonical.kernel.parts:
                verify(part)
            self.kernels[key] = (
                len(self.kernels),
                NamedKernel(_kernel_name(generated), canonical.kernel, device),
            )
        launched = self.launch_numbers
        boundaries = {launched[other]: why for other, why in step.boundaries.items() if other in launched}
        self.launch_numbers[step] = len(self.launch_numbers)
        number, sizes = self.kernels[key][0], tuple(canonical.sizes)
        overwrites = any(isinstance(node.op, graph.Write) for node in step.nodes)
        self.statements.append(
            Launch(number, sizes, tuple(arguments), generated or origins, tuple(boundaries.items()), overwrites)
        )

    def _communicate(self, node: Node, collective: Collective) -> None:
        results = self.users[node]
        nbytes = collective.travelling_bytes(operation_of(node, results))
        if collective.is_fused:
            names, work = tuple(map(self._fresh_name, results)), None
        else:
            names, work = tuple(map(self._name, results)), self._fresh_name(node)
        # A collective ignores shapes, so all of a tensor's memory needs no view.
        operands = tuple(Ref(self._name(x.base)) if is_all_of_its_base(x) else self._ref(x) for x in node.inputs)
        self.statements.append(Communicate(collective, operands, names, work, nbytes, node.origin))
        if work:
            self.statements.append(Wait(work, tuple(operand.name for operand in operands), names))

    def _loop(self, node: Node, loop: loops.Loop) -> None:
        for kind, result in zip(loop.results, self.users[node]):
            if isinstance(kind, loops.Carried):
                self.names[result] = self._name(node.inputs[kind.initial])
        wholes = [self._name(whole) for whole in (*self.users[node], *node.inputs)]
        body = self.bodies[loop.body]
        chunks = body.graph.inputs
        arguments = tuple(
            Ref(whole) if offset is None else Ref(whole, (chunk.shape, body.placed[chunk].strides, offset))
            for whole, chunk, offset in zip(wholes, chunks, loop.offsets)
        )
        unfilled = [chunk for chunk, kind in zip(chunks, loop.results) if isinstance(kind, loops.Sliced)]
        in_views = [size for ref in arguments if ref.view for size in (*ref.view[0], *ref.view[1], ref.view[2])]
        self.sizes.bound |= set(loop.chunks.symbols)
        self.sizes.require([loop.chunks.extent, loop.chunks.most, *in_views])
        inner = self._inside(body, "chunk_", unfilled).build()
        self.statements.append(Loop(replace(inner, kernels=()), arguments, loop.chunks, loop.device, node.origin))

    def _function(self, body: graph.Graph) -> str:
        name = f"{self.prefix}body{len(self.statements)}"
        inner = self._inside(self.bodies[body], f"body{len(self.statements)}_").build(checks_strides=True)
        self.statements.append(Function(name, replace(inner, kernels=())))
        return name

    def _inside(self, body: Fusion, prefix: str, unfilled: Collection[Node] = ()) -> "_HostBuilder":
        inner = _HostBuilder(body, unfilled)
        inner.prefix, inner.kernels, inner.launch_numbers = self.prefix + prefix, self.kernels, self.launch_numbers
        inner.sizes.bound = set(self.sizes.bound)
        return inner

    def _call(self, node: Node, call: calls.Call, functions: Sequence[Ref] = ()) -> None:
        operands = tuple(self._ref(operand) for operand in node.inputs)

        def resolved(argument: Any) -> Any:
            self.sizes.require([argument] if isinstance(argument, Expr) else [])
            return operands[argument.position] if isinstance(argument, calls.Operand) else argument

        args, kwargs = fx.node.map_aggregate((call.args, call.kwargs), resolved)
        target = (
            Op((call.target.namespace, *call.target.__name__.split(".")))
            if hasattr(call.target, "_schema")
            else call.target
        )
        results = [(result, result.op) for result in self.users[node] if isinstance(result.op, graph.Result)]
        fresh = results[0][0].type if is_matmul(node) and results else None
        if results and (destination := self.destinations.get(product := results[0][0])):
            out = self._ref(destination if destination.shape == product.shape else product)
            kwargs, operands = {**kwargs, "out": out}, (*operands, out)
            fresh = None
        name, operands = self._fresh_name(node), (*operands, *functions)
        allocates = not call.aliases and "out" not in kwargs
        new = tuple((op.path, result.type) for result, op in results if result.type and allocates)
        self.statements.append(
            Call(name, target, args, dict(kwargs), operands, node.origin, call.role, call.mutates, fresh, new)
        )
        for result, op in results:
            if op.path:
                self.statements.append(Take(self._fresh_name(result), name, op.path))
            else:
                self.names[result] = name
        self.sizes.learn_from((result, self.names[result]) for result, _ in results)
        for result, op in results:
            is_used = self.users[result] or result in self.returned
            if op.strides and is_used and not call.has_dense_results:
                self.sizes.require(op.strides)
                self.statements.append(Restride(self.names[result], op.strides))
