"""The compiled graph of a kept trace: its programs, what they depend on, and the function that calls them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import fx

from meshfuse.collectives.channel import find_group
from meshfuse.collectives.direct import one_step_limit
from meshfuse.frontend.calling import direct, warm_start
from meshfuse.frontend.calling.code_facts import callee_facts, digest
from meshfuse.frontend.calling.compiled_graph import CompiledGraph
from meshfuse.frontend.calling.compiler import Compilation
from meshfuse.frontend.calling.graph_key import can_be_keyed, device_facts, devices_of, nodes_of
from meshfuse.frontend.calling.overlap import check_of_overlap
from meshfuse.frontend.calling.program_files import Pickled, pickled
from meshfuse.frontend.jit.kept.plain_graph import PlainGraph, callee_named, name_of
from meshfuse.frontend.jit.kept.watching import NotKept
from meshfuse.frontend.jit.whole_step import with_spent_results
from meshfuse.frontend.mesh.compiler import MeshCompilation
from meshfuse.frontend.mesh.runner import mesh_runner
from meshfuse.frontend.switch import is_disabled
from meshfuse.frontend.tracing.convention import Runner

# Makes the function that stands for a graph, given the arguments of its first call.
Connect = Callable[[Sequence[Any]], Callable[..., Any]]


@dataclass(frozen=True)
class _Needs:
    """What a graph's programs depend on, beyond what its frame read."""

    callees: list[str]
    devices: set[torch.device]
    groups: Iterable[str]

    def digest(self) -> bytes | None:
        callees = callee_facts(map(callee_named, self.callees))
        if callees is None:
            return None
        return digest((callees, device_facts(self.devices), [*map(self._group_facts, self.groups)]))

    def _group_facts(self, name: str) -> Any:
        """An all-reduce is fused only where the ranks can read one another's memory."""
        group = find_group(name)
        limits = [one_step_limit(group, device) for device in sorted(self.devices, key=str)]
        return dist.get_process_group_ranks(group), limits


@dataclass(frozen=True)
class KeptGraph:
    programs: Pickled
    plain: Pickled | None  # a `PlainGraph`, unless the programs are for a mesh
    held: dict[str, torch.Tensor]  # the inputs that Dynamo stores in the graph, in AOTAutograd's order
    spent: list[int]
    needs: _Needs
    digest_of_needs: bytes

    @property
    def is_on_mesh(self) -> bool:
        return self.plain is None

    def load(self) -> Connect:
        if self.needs.digest() != self.digest_of_needs:
            raise NotKept("a device, a process group or one of torch's functions has changed")
        held = list(self.held.values())
        compilation: Any = self.programs.load() if self.is_on_mesh else warm_start.load(self.programs)

        def connect(first: Sequence[Any]) -> Callable[..., Any]:
            inputs = [*held, *first]
            run = mesh_runner(compilation, inputs) if self.is_on_mesh else self._runner(compilation, inputs)
            return with_spent_results(lambda *args: run([*held, *args]), self.spent)

        return connect

    def _runner(self, compilation: Compilation, inputs: Sequence[Any]) -> Runner:
        run = direct.fastest_runner(compilation, inputs)
        overlaps_as_traced = check_of_overlap(compilation.convention, inputs)
        plain, held = self.plain, self.held
        assert plain is not None
        module = functools.cache(lambda: plain.load().module(held))

        def call(arguments: list[Any]) -> list[Any]:
            if is_disabled() or (overlaps_as_traced and not overlaps_as_traced(arguments)):
                return module().forward(*arguments[len(held) :])
            return run(arguments)

        return call


def keep_for_device(module: fx.GraphModule, programs: Pickled, spent: list[int]) -> KeptGraph | None:
    names = _names_of_functions(module)
    if names is None or (plain := pickled(PlainGraph.of(module, names))) is None:
        return None
    return _kept(module, names.values(), programs, plain, spent)


def keep_for_mesh(module: fx.GraphModule, compilation: MeshCompilation, spent: list[int]) -> KeptGraph | None:
    graphs = filter(None, (compilation.forward, compilation.backward))
    if not can_be_keyed(module) or not all(isinstance(graph, CompiledGraph) for graph in graphs):
        return None
    names = _names_of_functions(module)
    if names is None or (programs := pickled(compilation)) is None:
        return None
    return _kept(module, names.values(), programs, None, spent)


def _kept(
    module: fx.GraphModule, functions: Iterable[str], programs: Pickled, plain: Pickled | None, spent: list[int]
) -> KeptGraph | None:
    methods = {f"torch.Tensor.{name}" for name in _targets(module, "call_method") if hasattr(torch.Tensor, name)}
    needs = _Needs(sorted({*functions, *methods}), devices_of(module), programs.groups)
    held = dict((*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)))
    digest_of_needs = needs.digest()
    return None if digest_of_needs is None else KeptGraph(programs, plain, held, spent, needs, digest_of_needs)


def _names_of_functions(module: fx.GraphModule) -> dict[Any, str] | None:
    """None unless another process can find each by its name."""
    names: dict[Any, Any] = {function: name_of(function) for function in _targets(module, "call_function")}
    return names if all(names.values()) else None


def _targets(module: fx.GraphModule, kind: str) -> set[Any]:
    return {node.target for node in nodes_of(module) if node.op == kind}
