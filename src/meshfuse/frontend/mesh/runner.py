"""Calling a program on a mesh: unwrap the DTensors, run this rank's part, wrap the results."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from meshfuse.errors import ShardingError
from meshfuse.frontend.calling.compiled_graph import CompiledGraph, reject_double_backward
from meshfuse.frontend.calling.direct import applying, counting_writes, without_autocast, without_grad
from meshfuse.frontend.calling.overlap import any_overlap
from meshfuse.frontend.mesh.compiler import MeshCompilation
from meshfuse.frontend.mesh.equality import EqualityCheck
from meshfuse.frontend.mesh.meshes import sharding_error
from meshfuse.frontend.torch_internals import is_any_autocast_enabled, local_tensor
from meshfuse.frontend.tracing.convention import Runner
from meshfuse.frontend.tracing.guards import recompile_unless
from meshfuse.graph.ir import Input, Node
from meshfuse.graph.symbolic import Size


def mesh_runner(compilation: MeshCompilation, inputs: Sequence[Any]) -> Runner:
    """For calls with the present grad mode and autocast state, and arguments like `inputs`."""
    for graph in (compilation.forward, compilation.backward):
        if isinstance(graph, CompiledGraph):
            graph.wait()

    call = _LocalCall(compilation, inputs)
    run: Runner = call.results
    requires_grad = [isinstance(value, torch.Tensor) and value.requires_grad for value in inputs]
    if compilation.backward:
        run = _with_autograd(call, compilation, requires_grad)
    elif torch.is_grad_enabled():
        run = without_grad(run)
    if is_any_autocast_enabled():
        run = without_autocast(run)
    written = compilation.convention.versioned_inputs
    return counting_writes(run, written) if written else run


def recompile_in_another_job() -> None:
    """Reuse the frame only until the default process group is replaced, since its program names its groups."""
    world = dist.group.WORLD
    recompile_unless(lambda: dist.group.WORLD is world)


def _reject_overlap(args: Sequence[Any], written: Sequence[int]) -> None:
    pieces = (local_tensor(x) if isinstance(x, DTensor) else x for x in args)
    if any_overlap({position: x for position, x in enumerate(pieces) if isinstance(x, torch.Tensor)}, written):
        raise sharding_error("on a mesh, a function cannot update an argument that shares memory with another")


class _LocalCall:
    def __init__(self, compilation: MeshCompilation, inputs: Sequence[Any]) -> None:
        self._compilation = compilation
        self._equality = EqualityCheck(compilation.exchange, compilation.digest, compilation.replicated, inputs)
        self._count = compilation.convention.results
        self._written = [n for n in compilation.convention.mutated_inputs if n in compilation.arguments]

    def results(self, args: Sequence[Any]) -> list[Any]:
        return self.forward(args)[0]

    def forward(self, args: Sequence[Any]) -> tuple[list[Any], list[Any], dict[Size, int]]:
        """The results, what is saved for the backward, and the value of each symbolic size."""
        compilation, pieces = self._compilation, list(args)
        try:
            for position, crossing in compilation.arguments.items():
                pieces[position] = crossing.unwrap(args[position])
            if compilation.convention.mutated_inputs:
                _reject_overlap(args, compilation.convention.mutated_inputs)
        except ShardingError as error:
            self._equality.excuse(error)
            raise
        self._equality.check(args)
        written = [(local_tensor(args[position]), pieces[position]) for position in self._written]
        outputs = compilation.forward.run(pieces)
        for original, piece in written:
            if piece is not None and piece is not original:  # it was copied into the program's layout
                original.copy_(piece)

        sizes_start = len(outputs) - len(compilation.sizes)
        results, sizes = outputs[: self._count], dict(zip(compilation.sizes, outputs[sizes_start:]))
        for position, crossing in compilation.results.items():
            results[position] = crossing.wrap(results[position], sizes)
        return results, outputs[self._count : sizes_start], sizes

    def backward(self, args: list[Any], tangents: Sequence[Any], sizes: dict[Size, int]) -> list[Any]:
        """`args` are the sizes and the saved values."""
        compilation = self._compilation
        assert compilation.backward is not None
        args += [crossing.unwrap_gradient(tangents[n], sizes) for n, crossing in compilation.tangents.items()]
        run, reached = compilation.backward.run, compilation.inputs_with_gradient
        if absent := self._absent_everywhere(tangents):
            assert compilation.partial_backwards is not None
            run, reached = compilation.partial_backwards.without(absent)
        gradients = without_autocast(run)(args)
        for position, crossing in compilation.gradients.items():
            if position in reached:
                gradients[position] = crossing.wrap(gradients[position], sizes)
        return [gradient if position in reached else None for position, gradient in enumerate(gradients)]

    def _absent_everywhere(self, tangents: Sequence[Any]) -> tuple[int, ...]:
        """The results that got no gradient on any rank. The stages of a pipeline may each use another."""
        results, exchange = list(self._compilation.tangents), self._compilation.exchange
        if len(results) < 2:
            return ()
        is_absent = [tangents[number] is None for number in results]
        if exchange.has_peers:
            rows = exchange.gather(torch.tensor(is_absent, device="cpu").to(exchange.device, non_blocking=True))
            if any(is_absent):  # else the host need not wait for a GPU
                is_absent = rows.all(0).tolist()
        return tuple(itertools.compress(results, is_absent))


def _with_autograd(call: _LocalCall, compilation: MeshCompilation, requires_grad: list[bool]) -> Runner:
    convention, with_gradient = compilation.convention, compilation.inputs_with_gradient
    constant = [position for position in compilation.results if position not in convention.differentiable]
    # Autograd would otherwise walk into the history of an argument that gets no gradient, which may be freed.
    detached = [position for position, wants in enumerate(requires_grad) if wants and position not in with_gradient]
    watched_arguments, watched_results = _owners_of_saved_memory(compilation)

    class OnMesh(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *args: Any) -> tuple[Any, ...]:
            results, saved, context.sizes = call.forward(args)
            context.numbers = {n: value for n, value in enumerate(saved) if not isinstance(value, torch.Tensor)}
            tensors = [None if n in context.numbers else value for n, value in enumerate(saved)]
            watched = [args[n] for n in watched_arguments] + [results[n] for n in watched_results]
            context.save_for_backward(*tensors, *watched)
            context.count = len(saved)
            if constant:
                context.mark_non_differentiable(*[results[position] for position in constant])
            context.set_materialize_grads(False)  # autograd's zeros would have the size of the whole tensor
            return tuple(results)

        @staticmethod
        @torch.compiler.disable  # `loss.backward()` may be called where Dynamo is watching
        def backward(context: Any, *tangents: Any) -> tuple[Any, ...]:
            reject_double_backward()
            args = [*context.sizes.values()]
            args += [context.numbers.get(n, value) for n, value in enumerate(context.saved_tensors[: context.count])]
            context.maybe_clear_saved_tensors()  # so that the program frees each after its last use
            return tuple(call.backward(args, tangents, context.sizes))

    return applying(OnMesh, detached)


def _owners_of_saved_memory(compilation: MeshCompilation) -> tuple[list[int], list[int]]:
    """The arguments and the results whose pieces are saved.

    A write to a DTensor does not count as one to its piece, so autograd must watch the DTensors as well.
    """
    outputs, count = compilation.graphs.forward.outputs, compilation.convention.results
    saved = {output.value.base for output in outputs[count:] if isinstance(output.value, Node) and output.value.type}
    arguments = sorted(node.op.position for node in saved if isinstance(node.op, Input))
    results = [n for n, o in enumerate(outputs[:count]) if isinstance(o.value, Node) and o.value.base in saved]
    return arguments, results
