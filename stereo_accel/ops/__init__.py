"""Differentiable stereo operators: kernels on NVIDIA GPUs, plain PyTorch elsewhere."""

from stereo_accel.ops.cost_volume import cost_volume
from stereo_accel.ops.soft_argmin import soft_argmin

__all__ = ["cost_volume", "soft_argmin"]
