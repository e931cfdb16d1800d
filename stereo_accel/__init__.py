"""CUDA and Triton kernels for stereo vision, under drop-in PyTorch modules."""

from stereo_accel import io, losses, models, nn, ops
from stereo_accel.ops.runtime.backend import backend
from stereo_accel.serialisation import load, save

__version__ = "0.1.0"
__all__ = ["backend", "io", "load", "losses", "models", "nn", "ops", "save"]
