"""The older module's `contrib`: layers that were written with nvFuser."""

from meshfuse.nvfuser.contrib import nn

__all__ = ["nn"]
