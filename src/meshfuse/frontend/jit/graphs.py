"""Compiling the graph of a jitted frame, for one device or for a mesh."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx

from meshfuse.frontend import backend
from meshfuse.frontend.calling import warm_start
from meshfuse.frontend.calling.compiled_graph import CompiledGraph
from meshfuse.frontend.calling.compiler import Compilation, Compiler, Settings
from meshfuse.frontend.jit import whole_step
from meshfuse.frontend.jit.kept.graph import KeptGraph, keep_for_device, keep_for_mesh
from meshfuse.frontend.jit.kept.watching import watched_trace
from meshfuse.frontend.mesh.compiler import Interpreted, MeshCompilation, compile_on_mesh
from meshfuse.frontend.mesh.recording import current_recording
from meshfuse.frontend.mesh.runner import mesh_runner, recompile_in_another_job
from meshfuse.frontend.repairs.dynamo_graph import repair
from meshfuse.frontend.repairs.scalar_indices import defer_returned_slices
from meshfuse.frontend.torch_internals import with_held_tensors
from meshfuse.frontend.tracing.guards import tighten_guards
from meshfuse.report import Report


def compile_captured(module: fx.GraphModule, inputs: Sequence[Any], settings: Settings) -> Callable[..., Any]:
    spent = whole_step.detach_spent_results(module)
    run, keep = _compile(module, inputs, settings)
    if keep and (trace := watched_trace()):
        trace.keep_graph(partial(keep, spent))
    return whole_step.with_spent_results(run, spent)


_Keep = Callable[[list[int]], KeptGraph | None]


def _compile(
    module: fx.GraphModule, inputs: Sequence[Any], settings: Settings
) -> tuple[Callable[..., Any], _Keep | None]:
    """The function that stands for the graph, and one that gives what another process needs to make it again."""
    if _is_on_mesh(module, inputs):
        recompile_in_another_job()
        compilation = _compile_on_mesh(module, inputs, settings)
        run = mesh_runner(compilation, with_held_tensors(module, inputs))
        return (lambda *args: run(with_held_tensors(module, args))), partial(keep_for_mesh, module, compilation)
    if settings.interpret:
        tighten_guards(module)
        return module.forward, None
    results = module.graph.output_node().args
    with warm_start.noting_programs() as programs:
        compiled = backend.compile_captured(module, inputs, settings)
    if not programs or module.graph.output_node().args != results:  # as when slices are taken after the graph has run
        return compiled, None
    return compiled, partial(keep_for_device, module, programs[0])


def explain_captured(module: fx.GraphModule, inputs: Sequence[Any]) -> Report:
    settings = Settings(build=False)
    whole_step.detach_spent_results(module)
    if _is_on_mesh(module, inputs):
        return report_of(_compile_on_mesh(module, inputs, settings))
    defer_returned_slices(module)
    repair(module)
    return report_of(Compiler(settings).compile(module, with_held_tensors(module, inputs)))


def report_of(compilation: Compilation | MeshCompilation) -> Report:
    forward, backward = compilation.forward, compilation.backward
    assert not isinstance(forward, Interpreted) and not isinstance(backward, Interpreted)
    return replace(forward.report(), backward=backward.report() if backward else None)


def empty_report() -> Report:
    """For a function with no tensor op, of which Dynamo makes no graph."""
    graph = fx.Graph()
    graph.output(())
    return CompiledGraph(fx.GraphModule({}, graph), "inference", replay=None, build=False).report()


def _is_on_mesh(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    recording = current_recording()
    assert recording is not None
    recording.reject_writes_to_annotations()
    return recording.is_on_mesh(module, inputs)


def _compile_on_mesh(module: fx.GraphModule, inputs: Sequence[Any], settings: Settings) -> MeshCompilation:
    recording = current_recording()
    assert recording is not None
    tighten_guards(module)
    whole_step.place_gradients(module, inputs, recording)
    return compile_on_mesh(module, with_held_tensors(module, inputs), recording, settings)
