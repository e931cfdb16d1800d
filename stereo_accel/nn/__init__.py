"""Thin modules over the operators."""

from stereo_accel.nn.volume import CostVolume, SoftArgmin

__all__ = [
    "CostVolume",
    "SoftArgmin",
]
