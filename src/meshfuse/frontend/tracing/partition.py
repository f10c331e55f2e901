"""Cutting AOTAutograd's joint graph into a forward and a backward, which decides what is saved."""

import contextlib
from collections import Counter
from typing import Any

import torch
from torch import fx
from torch._functorch.compile_utils import rand_ops

from meshfuse.frontend.aten import annotations
from meshfuse.frontend.aten.choose import reveals_a_size
from meshfuse.frontend.aten.seeded import is_random
from meshfuse.frontend.torch_internals import aot_config, min_cut_rematerialization_partition
from meshfuse.frontend.tracing.activations import recompute_layer_inputs
from meshfuse.frontend.tracing.constant_masks import drop_constant_masks
from meshfuse.frontend.tracing.early_gradients import make_gradients_early, round_last
from meshfuse.frontend.tracing.joint import splice_outputs
from meshfuse.frontend.tracing.overwritten import save_copies_of_overwritten_arguments
from meshfuse.frontend.tracing.patches import our_costs_of_saving
from meshfuse.frontend.tracing.random_draws import fix_draws
from meshfuse.frontend.tracing.repeated_heads import share_repeated_heads
from meshfuse.frontend.tracing.saving import expose_statistics
from meshfuse.frontend.tracing.streamed import recompute_streamed_interiors
from meshfuse.frontend.tracing.windows import save_less_for_windows

_RNN_LAYER = torch.ops.aten.mkldnn_rnn_layer.default


def partition(joint: fx.GraphModule, inputs: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    _give_gradients_their_lines(joint.graph)
    joint.graph.eliminate_dead_code()
    drop_constant_masks(joint)
    is_on_a_mesh = bool(joint.graph.find_nodes(op="call_function", target=annotations.result))
    if not is_on_a_mesh:  # where each rank may need a copy of a head
        share_repeated_heads(joint.graph)
    early = make_gradients_early(joint.graph, options["num_fwd_outputs"])
    recompute_streamed_interiors(joint.graph, options["num_fwd_outputs"])
    fix_draws(joint.graph)
    save_less_for_windows(joint.graph)
    if not is_on_a_mesh:
        expose_statistics(joint.graph)
    costs = contextlib.nullcontext() if is_on_a_mesh else our_costs_of_saving()
    with costs, aot_config.patch(cse=aot_config.cse and _can_merge_equal_ops(joint.graph)):
        forward, backward = _cut(joint, inputs, early, **options)
    # On a mesh a gradient should start to travel early, and what is made again may have to be gathered again.
    if not is_on_a_mesh:
        recompute_layer_inputs(forward, backward, options["num_fwd_outputs"])
        round_last(backward)
    save_copies_of_overwritten_arguments(forward, options["num_fwd_outputs"])
    for graph in (forward.graph, backward.graph):
        _keep_rnn_workspaces(graph)
    return forward, backward


def leave_whole(step: fx.GraphModule) -> None:
    """For a graph that holds its own backward, and so is not cut. It saves all that it reads, random draws too."""
    _give_gradients_their_lines(step.graph)
    _keep_rnn_workspaces(step.graph)
    step.recompile()


def _keep_rnn_workspaces(graph: fx.Graph) -> None:
    for layer in graph.find_nodes(op="call_function", target=_RNN_LAYER):
        layer.target = rnn_layer_with_workspace


def _cut(
    joint: fx.GraphModule, inputs: Any, early: list[fx.Node], num_fwd_outputs: int, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The partitioner takes the `early` values for results, and so leaves them to the forward."""
    splice_outputs(joint, slice(num_fwd_outputs, num_fwd_outputs), early)
    results = num_fwd_outputs + len(early)
    forward, backward = min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=results, **options)
    splice_outputs(forward, slice(num_fwd_outputs, results), [])
    return forward, backward


def rnn_layer_with_workspace(*args: Any) -> Any:
    """oneDNN's LSTM returns what its backward needs only in grad mode, and graphs run outside it."""
    with torch.enable_grad():
        return _RNN_LAYER(*[x.detach() if isinstance(x, torch.Tensor) else x for x in args])


def _can_merge_equal_ops(joint: fx.Graph) -> bool:
    """The partitioner would take two draws of some kinds for one, and lose the name of a size that depends on data."""
    draws = Counter(node.target for node in joint.nodes if is_random(node.target))
    merges_draws = any(count > 1 and op.overloadpacket not in rand_ops for op, count in draws.items())
    return not merges_draws and not any(map(reveals_a_size, joint.nodes))


def _give_gradients_their_lines(joint: fx.Graph) -> None:
    """A backward op has the sequence number of the forward op that it differentiates."""
    lines: dict[int, str] = {}
    for node in joint.nodes:
        number = node.meta.get("seq_nr")
        if number is None:
            continue
        if 'File "' in (node.stack_trace or ""):
            lines.setdefault(number, node.stack_trace)
        elif number in lines:
            node.stack_trace = lines[number]
