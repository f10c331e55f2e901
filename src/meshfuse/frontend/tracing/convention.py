"""What a caller must know to run a forward graph without AOTAutograd's wrappers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import fx

from meshfuse.frontend.torch_internals import MutationType, OutputType, ViewAndMutationMeta

# Takes the arguments as one list, and empties it.
Runner = Callable[[list[Any]], list[Any]]

# Results that share no memory with an argument or another result.
_FRESH = (OutputType.non_alias, OutputType.unsafe_view_alias)


@dataclass(frozen=True)
class Convention:
    """A forward graph returns its results, then saved tensors, then saved sizes.

    Its backward takes those sizes, those tensors, then a tangent for each differentiable result.
    """

    inputs: int  # fewer than the caller has, if AOTAutograd merged some that share memory
    results: int
    saved_sizes: int
    differentiable: tuple[int, ...]  # positions among the results
    mutated_inputs: tuple[int, ...]
    versioned_inputs: tuple[int, ...]  # the mutated ones that autograd must hear about
    needs_wrappers: bool
    has_effects: bool  # a token is threaded through its ops with side effects, if only in the backward

    @staticmethod
    def read(metadata: ViewAndMutationMeta, forward: fx.GraphModule) -> "Convention":
        inputs, results = metadata.input_info, metadata.output_info
        needs_wrappers = (
            len(forward.graph.find_nodes(op="placeholder")) != len(inputs)
            or any(result.output_type not in _FRESH for result in results)
            or any(given.mutation_type == MutationType.MUTATED_OUT_GRAPH for given in inputs)
            or metadata.grad_enabled_mutation is not None
            or metadata.is_rng_op_functionalized
            or bool(metadata.num_opaque_objects_saved_for_bw)
            or bool(metadata.num_tensors_saved_with_no_vc_check)
            or bool(metadata.indices_of_inputs_that_requires_grad_with_mutations_in_bw)
        )
        return Convention(
            inputs=len(inputs),
            results=len(results),
            saved_sizes=metadata.num_symints_saved_for_bw or 0,
            differentiable=tuple(position for position, result in enumerate(results) if result.requires_grad),
            mutated_inputs=tuple(
                position for position, given in enumerate(inputs) if given.mutation_type != MutationType.NOT_MUTATED
            ),
            versioned_inputs=tuple(metadata.mutated_graph_handled_indices_seen_by_autograd),
            needs_wrappers=needs_wrappers,
            has_effects=bool(metadata.tokens or metadata.num_backward_tokens),
        )


def is_tangent(placeholder: fx.Node) -> bool:
    return placeholder.name.startswith("tangents") and not placeholder.name.startswith("tangents_token")
