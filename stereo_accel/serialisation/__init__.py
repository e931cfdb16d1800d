"""Saves models, and loads our own weights and published checkpoints."""

from stereo_accel.serialisation.loading import BUNDLED, load
from stereo_accel.serialisation.native import save

__all__ = ["BUNDLED", "load", "save"]
