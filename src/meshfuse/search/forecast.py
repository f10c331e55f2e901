"""Predicts a candidate's traffic and memory from the programs that the first rank would run. No kernel is built."""

from collections.abc import Sequence
from dataclasses import dataclass

from meshfuse.graph.ir import Graph
from meshfuse.graph.symbolic import hint
from meshfuse.host.ir import Communicate, Function, HostProgram, Loop, Statement
from meshfuse.pipeline import compile_graph, graphs_of_rank
from meshfuse.search.liveness import Heap, Value, bytes_of
from meshfuse.search.problem import Candidate, Problem, Trace
from meshfuse.sharding.joint import JointGraph, returned
from meshfuse.targets import installed_target


@dataclass(frozen=True)
class Forecast:
    """In bytes, for one step on the first rank."""

    traffic: int
    memory: int


@dataclass(frozen=True)
class _Run:
    """The bytes of one trace's step, without those that are held for the variables throughout."""

    traffic: int
    plain_inputs: int  # such as buffers
    saved: int  # in use when the forward has ended
    gradients: int
    early_peak: int  # until the first gradient of a repeated layer
    late_peak: int


def forecast(problem: Problem, candidate: Candidate) -> Forecast:
    runs = [_run(problem, trace, candidate) for trace in problem.traces]
    longest, state = runs[0], problem.state(candidate)
    # A layer that was left out holds what it saved until its backward, and its gradients from then on.
    more_saved = problem.total([run.saved for run in runs]) - longest.saved
    more_gradients = problem.total([run.gradients for run in runs]) - longest.gradients
    peak = max(longest.early_peak + more_saved, longest.late_peak + max(more_saved, more_gradients))
    memory = problem.total([run.plain_inputs for run in runs]) + max(state.held + peak, state.peak)
    return Forecast(int(problem.total([run.traffic for run in runs])), int(memory))


def _run(problem: Problem, trace: Trace, candidate: Candidate) -> _Run:
    joint = trace.sharded.joint
    graphs = graphs_of_rank(problem.propagated(trace, candidate), problem.mesh.ranks[0])
    plain = [node.type for position, node in enumerate(graphs.forward.inputs) if position not in trace.variables]
    plain_bytes = sum(bytes_of(type) for type in plain if type)

    heap, forward = Heap(), _host_program(graphs.forward)
    outputs, traffic = heap.run(forward, ()), _traffic(forward.statements)
    if graphs.backward is None:
        return _Run(traffic, plain_bytes, heap.in_use, 0, max(heap.history, default=0), 0)

    count, saved_bytes = len(joint.forward.outputs), heap.in_use
    results, saved = outputs[:count], outputs[count : len(outputs) - len(graphs.sizes)]
    tangents = _start_backward(heap, joint, graphs.backward, results)
    backward = _host_program(graphs.backward)
    gradients = heap.run(backward, [*[Value()] * len(graphs.sizes), *saved, *tangents])

    repeated = [position for position, number in trace.variables.items() if problem.variables[number].copies > 1]
    turn = min((block.time for position in repeated for block in gradients[position]), default=len(heap.history))
    return _Run(
        traffic + _traffic(backward.statements),
        plain_bytes,
        saved_bytes,
        sum(block.nbytes for block in Value().union(*gradients)),
        max(heap.history[:turn], default=0),
        max(heap.history[turn:], default=0),
    )


def _start_backward(heap: Heap, joint: JointGraph, backward: Graph, results: Sequence[Value]) -> list[Value]:
    """Returns the tangents. If one result is a loss, the caller is taken to have let go of the others."""
    tensors = returned(joint.forward.outputs)
    has_a_loss = any(tensors[number].numel == 1 for number in joint.tangents.values())
    for result in results if has_a_loss else ():
        heap.release(result)
    inputs = backward.inputs[len(backward.inputs) - len(joint.tangents) :]
    tangents = [heap.allocate(bytes_of(node.tensor_type)) for node in inputs]
    for tangent in () if has_a_loss else tangents:
        heap.hold(tangent)  # as autograd does, until the backward returns
    return tangents


def _host_program(graph: Graph) -> HostProgram:
    return compile_graph(graph, installed_target, build=False).host


def _traffic(statements: Sequence[Statement]) -> int:
    """As a report counts it."""
    total = 0
    for statement in statements:
        match statement:
            case Communicate(nbytes=nbytes):
                total += hint(nbytes)
            case Loop(body, chunks=chunks):
                total += hint(chunks.most) * _traffic(body.statements)
            case Function(body=body):
                total += _traffic(body.statements)
    return total
