"""torch's instance norms, compiled."""

import torch
from torch import nn

import meshfuse

_instance_norm = meshfuse.jit(torch.nn.functional.instance_norm)


class _Compiled(nn.modules.instancenorm._InstanceNorm):
    def _apply_instance_norm(self, input: torch.Tensor) -> torch.Tensor:
        uses_input = self.training or not self.track_running_stats
        state = self.running_mean, self.running_var, self.weight, self.bias
        return _instance_norm(input, *state, uses_input, self.momentum or 0.0, self.eps)


class InstanceNorm1dNVFuser(_Compiled, nn.InstanceNorm1d):
    pass


class InstanceNorm2dNVFuser(_Compiled, nn.InstanceNorm2d):
    pass


class InstanceNorm3dNVFuser(_Compiled, nn.InstanceNorm3d):
    pass
