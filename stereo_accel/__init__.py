"""CUDA and Triton kernels for stereo vision, under drop-in PyTorch modules."""

from stereo_accel import losses, models, nn, ops
from stereo_accel.ops.runtime.backend import backend

__version__ = "0.1.0"
__all__ = ["backend", "losses", "models", "nn", "ops"]
