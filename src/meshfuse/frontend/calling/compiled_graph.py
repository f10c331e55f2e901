"""One ATen graph, taken through the compiler."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from meshfuse.errors import InternalError, MeshfuseError
from meshfuse.frontend.aten import to_graph
from meshfuse.frontend.calling.by_size import BySize
from meshfuse.frontend.calling.cuda_graphs.plan import ReplayPlan
from meshfuse.frontend.calling.cuda_graphs.replay import Replayer, warn_not_captured
from meshfuse.frontend.calling.layouts import Contiguous, layout_of
from meshfuse.frontend.calling.tangents import with_values_in_memory
from meshfuse.frontend.diagnostics.bugs import BugReporter
from meshfuse.frontend.diagnostics.dump import open_dump
from meshfuse.frontend.torch_internals import autocast_disabled, is_any_autocast_enabled
from meshfuse.frontend.tracing.convention import Runner, is_tangent
from meshfuse.graph.gradients import without_tangents
from meshfuse.graph.ir import Graph
from meshfuse.passes.limits import Limits
from meshfuse.pipeline import compile_graph
from meshfuse.program import Program
from meshfuse.report import Report
from meshfuse.targets import installed_target


class CompiledGraph:
    """A program, with its failures reported as our bugs and, if there is a plan for that, replayed as CUDA graphs."""

    run: Runner
    graph: Graph  # what was compiled; a loaded program has it only if other sizes may need it

    def __init__(
        self,
        module: fx.GraphModule,
        role: str,
        replay: ReplayPlan | None,
        build: bool,
        local: Graph | None = None,
        autotune: bool = False,
    ) -> None:
        """On a mesh, what is compiled is `local`: this rank's part of the module."""
        self._bugs = BugReporter(module)
        self._replay, self._autotune = replay, autotune
        dump = open_dump(role, module)
        with self._bugs.watching():
            self.graph = local or to_graph(module)
            self._limits = Limits(self.graph)
            observe = dump.write_stage if dump else None
            self._program = compile_graph(self.graph, installed_target, build, observe, self._limits, autotune)
        if dump:
            dump.write_program(self._program)
        if build:
            self._connect()
        else:
            self.run = _never_built

    def _connect(self) -> None:
        self._program.on_bug = self._bugs.report
        self.run = self._program.run
        if self._limits.answers:
            self.run = BySize(self.graph, self._limits, self._program, self._compile_for)
        if self._replay and self._program.capture_obstacle:
            warn_not_captured(self._program.capture_obstacle)
        elif self._replay:
            self.run = Replayer(self.run, self._replay, self._program.mutated_inputs)

    def _compile_for(self, limits: Limits) -> Program:
        with self._bugs.watching():
            # Its kernels are built as they are launched, because the sizes that were traced will never reach them.
            program = compile_graph(self.graph, installed_target, build=False, limits=limits, autotune=self._autotune)
        program.on_bug = self._bugs.report
        return program

    def variant(self, graph: Graph, absent: Collection[int]) -> "CompiledGraph":
        """Compiles another form of the graph, which takes None for the `absent` arguments."""
        limits = Limits(graph)
        with self._bugs.watching():
            program = compile_graph(graph, installed_target, limits=limits, autotune=self._autotune)
        replay = self._replay
        if replay:
            replay = replace(replay, tensors=tuple(at for at in replay.tensors if at not in absent))
        variant = CompiledGraph.__new__(CompiledGraph)
        variant.__setstate__((program, self._bugs, replay, self._autotune, limits, graph))
        variant.wait()
        return variant

    @property
    def is_replayed(self) -> bool:
        return self._replay is not None and self._program.capture_obstacle is None

    def wait(self) -> None:
        """Until the kernels are built."""
        with self._bugs.watching():
            self._program.wait()

    def report(self) -> Report:
        with self._bugs.watching():
            return self._program.report()

    def __getstate__(self) -> tuple[Any, ...]:
        graph = self.graph if self._limits.answers else None
        return self._program, self._bugs, self._replay, self._autotune, self._limits, graph

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._program, self._bugs, self._replay, self._autotune, self._limits, self.graph = state
        self._connect()


def _never_built(_args: list[Any]) -> list[Any]:
    raise InternalError("this graph was compiled only to be explained")


def reject_double_backward() -> None:
    if torch.is_grad_enabled():
        raise MeshfuseError(
            "meshfuse does not support double backward (create_graph=True). "
            "Call the function under `with meshfuse.disabled():` where you need it."
        )


class CompiledBackward:
    """A backward graph. It may never be needed, so a failure to compile it is kept until it is."""

    def __init__(self, module: fx.GraphModule, replay: ReplayPlan | None, build: bool, autotune: bool) -> None:
        self._is_built = False
        self._graph: CompiledGraph | InternalError
        try:
            self._graph = CompiledGraph(module, "backward", replay, build, autotune=autotune)
        except InternalError as failure:
            self._graph = failure

        gradients = module.graph.output_node().args[0]
        self.inputs_without_gradient = [position for position, node in enumerate(gradients) if node is None]  # type: ignore[arg-type]

        placeholders = module.graph.find_nodes(op="placeholder")
        self._tangents = [position for position, node in enumerate(placeholders) if is_tangent(node)]
        self._primitives = None if self.has_failed else self.graph().graph
        self._variants: dict[tuple[int, ...], CompiledGraph] = {}  # by the tangents that are absent

        # Tangents come in any layout. Saved tensors keep theirs, unless a hook such as `save_on_cpu` packed them.
        self._layouts = []
        self.knows_tangent_layouts = True
        for position, node in enumerate(placeholders):
            traced = node.meta.get("val")
            if not isinstance(traced, torch.Tensor) or traced.layout != torch.strided:
                continue
            layout = layout_of(traced)
            if layout is None:
                self.knows_tangent_layouts &= not is_tangent(node)
            elif is_tangent(node) or not isinstance(layout, Contiguous):
                self._layouts.append((position, layout))

    @property
    def has_failed(self) -> bool:
        return isinstance(self._graph, InternalError)

    def graph(self) -> CompiledGraph:
        if isinstance(self._graph, InternalError):
            raise self._graph
        return self._graph

    def report(self) -> Report:
        return self.graph().report()

    def run(self, args: list[Any]) -> list[Any]:
        reject_double_backward()
        graph = self.graph()
        if not self._is_built:
            graph.wait()
            self._is_built = True
        absent: tuple[int, ...] = ()
        for position in self._tangents:
            if args[position] is None:
                absent += (position,)
            else:
                args[position] = with_values_in_memory(args[position])
        if absent:
            graph = self._variants.get(absent) or self._compile_variant(absent)
        for position, layout in self._layouts:
            if args[position] is not None:
                args[position] = layout.impose(args[position])
        if is_any_autocast_enabled():
            with autocast_disabled():
                return graph.run(args)
        return graph.run(args)

    def _compile_variant(self, absent: tuple[int, ...]) -> CompiledGraph:
        assert self._primitives is not None
        graph = without_tangents(self._primitives, self._tangents, absent)
        self._variants[absent] = self.graph().variant(graph, absent)
        return self._variants[absent]
