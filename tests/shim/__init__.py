"""Runs generated CUDA source on the CPU, so that the CUDA target is tested where there is no GPU."""

from .target import ShimTarget

__all__ = ["ShimTarget"]
