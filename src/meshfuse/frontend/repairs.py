"""Changes to a graph from Dynamo, made before AOTAutograd traces it."""

from torch import fx

from meshfuse.frontend.attention import densify_masks


def repair(module: fx.GraphModule) -> None:
    densify_masks(module)
