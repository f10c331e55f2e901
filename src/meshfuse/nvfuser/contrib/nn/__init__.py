"""The layers."""

from meshfuse.nvfuser.contrib.nn import normalization
from meshfuse.nvfuser.contrib.nn.normalization import (
    InstanceNorm1dNVFuser,
    InstanceNorm2dNVFuser,
    InstanceNorm3dNVFuser,
)

__all__ = ["InstanceNorm1dNVFuser", "InstanceNorm2dNVFuser", "InstanceNorm3dNVFuser", "normalization"]
