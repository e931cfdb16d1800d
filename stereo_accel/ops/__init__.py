"""Differentiable stereo operators: kernels on NVIDIA GPUs, plain PyTorch elsewhere."""

from stereo_accel.ops.attention import epipolar_attention, patch_attention, stereo_attention
from stereo_accel.ops.cost_volume import cost_volume
from stereo_accel.ops.dense_block import dense_block
from stereo_accel.ops.soft_argmin import soft_argmin

__all__ = [
    "cost_volume",
    "dense_block",
    "epipolar_attention",
    "patch_attention",
    "soft_argmin",
    "stereo_attention",
]
