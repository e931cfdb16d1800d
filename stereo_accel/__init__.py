"""CUDA and Triton kernels for stereo vision, under drop-in PyTorch modules."""

import importlib
from typing import TYPE_CHECKING, Any

from stereo_accel import models, nn, ops
from stereo_accel.kernels.runtime.backend import backend

if TYPE_CHECKING:
    from stereo_accel import inference, io, losses, metrics
    from stereo_accel.acceleration import accelerate, acceleration_report, unaccelerate
    from stereo_accel.graphs import graphed
    from stereo_accel.inference import depth, disparity, enhance, upscale
    from stereo_accel.serialisation import load, save
    from stereo_accel.serialisation.onnx_export import export

__version__ = "0.3.0"
__all__ = [
    "accelerate",
    "acceleration_report",
    "backend",
    "depth",
    "disparity",
    "enhance",
    "export",
    "graphed",
    "inference",
    "io",
    "load",
    "losses",
    "metrics",
    "models",
    "nn",
    "ops",
    "save",
    "unaccelerate",
    "upscale",
]

# The rest of the package, and the image libraries that it needs, are imported at their first use.
_LAZY_PACKAGES = ("data", "evaluation", "inference", "io", "losses", "metrics", "training")
_LAZY_FUNCTIONS = {
    **dict.fromkeys(("accelerate", "acceleration_report", "unaccelerate"), "acceleration"),
    "graphed": "graphs",
    **dict.fromkeys(("depth", "disparity", "enhance", "upscale"), "inference"),
    **dict.fromkeys(("load", "save"), "serialisation"),
    "export": "serialisation.onnx_export",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _LAZY_FUNCTIONS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    function = getattr(importlib.import_module(f"{__name__}.{_LAZY_FUNCTIONS[name]}"), name)
    globals()[name] = function
    return function


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
