"""One ATen graph, taken through the compiler."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from meshfuse.errors import InternalError, MeshfuseError
from meshfuse.frontend.absent_gradients import tangents_that_may_be_absent
from meshfuse.frontend.aten import to_graph
from meshfuse.frontend.bugs import BugReporter
from meshfuse.frontend.convention import is_tangent
from meshfuse.frontend.cuda_graphs.plan import ReplayPlan
from meshfuse.frontend.cuda_graphs.replay import Replayer, warn_not_captured
from meshfuse.frontend.dump import open_dump
from meshfuse.frontend.layouts import Contiguous, layout_of
from meshfuse.frontend.torch_internals import autocast_disabled, is_any_autocast_enabled
from meshfuse.graph.ir import Graph
from meshfuse.host.zeros import can_omit, omitting
from meshfuse.pipeline import compile_graph
from meshfuse.program import Program
from meshfuse.report import Report

# Takes the arguments as one list, and empties it.
Runner = Callable[[list[Any]], list[Any]]


class CompiledGraph:
    """A program, with its failures reported as our bugs and, if there is a plan for that, replayed as CUDA graphs."""

    run: Runner

    def __init__(
        self, module: fx.GraphModule, role: str, replay: ReplayPlan | None, build: bool, local: Graph | None = None
    ) -> None:
        """On a mesh, what is compiled is `local`: this rank's part of the module."""
        self._bugs = BugReporter(module)
        self._replay = replay
        dump = open_dump(role, module)
        with self._bugs.watching():
            self._program = compile_graph(local or to_graph(module), build=build)
        if dump:
            dump.write_program(self._program)
        if build:
            self._connect()
        else:
            self.run = _never_built

    def _connect(self) -> None:
        self._program.on_bug = self._bugs.report
        self.run = self._program.run
        if self._replay and self._program.capture_obstacle:
            warn_not_captured(self._program.capture_obstacle)
        elif self._replay:
            self.run = Replayer(self._program.run, self._replay, self._program.mutated_inputs)

    def can_omit(self, position: int) -> bool:
        return can_omit(self._program.host, position)

    def omitting(self, positions: tuple[int, ...]) -> "CompiledGraph":
        """A variant that takes None for these arguments, and computes as if they were zeros."""
        program, replay = self._program, self._replay
        with self._bugs.watching():
            program = Program(
                omitting(program.host, positions), program.capture_obstacle, program.mutated_inputs, False
            )
        if replay:
            replay = replace(replay, tensors=tuple(at for at in replay.tensors if at not in positions))
        variant = CompiledGraph.__new__(CompiledGraph)
        variant.__setstate__((program, self._bugs, replay))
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
        return self._program, self._bugs, self._replay

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._program, self._bugs, self._replay = state
        self._connect()


def _never_built(_args: list[Any]) -> list[Any]:
    raise InternalError("this graph was compiled only to be explained")


def reject_double_backward() -> None:
    if torch.is_grad_enabled():
        raise MeshfuseError(
            "meshfuse.jit does not support double backward (create_graph=True). "
            "Call the function under `with meshfuse.disabled():` where you need it."
        )


class CompiledBackward:
    """A backward graph. It may never be needed, so a failure to compile it is kept until it is."""

    def __init__(self, module: fx.GraphModule, replay: ReplayPlan | None, build: bool, reject_double: bool) -> None:
        self._reject_double = reject_double
        self._is_built = False
        self._graph: CompiledGraph | InternalError
        try:
            self._graph = CompiledGraph(module, "backward", replay, build)
        except InternalError as failure:
            self._graph = failure

        gradients = module.graph.output_node().args[0]
        self.inputs_without_gradient = [position for position, node in enumerate(gradients) if node is None]  # type: ignore[arg-type]

        self.optional_tangents = tangents_that_may_be_absent(module)
        large = [tangent.position for tangent in self.optional_tangents if tangent.is_large and not self.has_failed]
        self._omissible = {position for position in large if self.graph().can_omit(position)}
        self._variants: dict[tuple[int, ...], CompiledGraph] = {}  # by the tangents that are absent

        # Tangents come in any layout. Saved tensors keep theirs, unless a hook such as `save_on_cpu` packed them.
        self._layouts = []
        self.knows_tangent_layouts = True
        for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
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
        if self._reject_double:
            reject_double_backward()
        graph = self.graph()
        if not self._is_built:
            graph.wait()
            self._is_built = True
        if self.optional_tangents:
            graph = self._for_tangents_in(args)
        for position, layout in self._layouts:
            if args[position] is not None:
                args[position] = layout.impose(args[position])
        if is_any_autocast_enabled():
            with autocast_disabled():
                return graph.run(args)
        return graph.run(args)

    def _for_tangents_in(self, args: list[Any]) -> CompiledGraph:
        """Fills in the absent tangents that the graph it returns cannot do without."""
        graph, omitted = self.graph(), []
        for tangent in self.optional_tangents:
            if args[tangent.position] is not None:
                continue
            if tangent.position in self._omissible:
                omitted.append(tangent.position)
            else:
                args[tangent.position] = tangent.zeros()
        key = tuple(omitted)
        if key and key not in self._variants:
            self._variants[key] = graph.omitting(key)
        return self._variants.get(key, graph)
