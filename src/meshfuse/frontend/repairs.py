"""Changes to a graph from Dynamo, made before AOTAutograd traces it."""

from torch import fx

from meshfuse.frontend.attention import densify_masks
from meshfuse.frontend.scalar_indices import look_up_scalar_indices


def repair(module: fx.GraphModule) -> None:
    densify_masks(module)
    look_up_scalar_indices(module)
