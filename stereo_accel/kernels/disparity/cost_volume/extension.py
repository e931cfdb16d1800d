"""Loads the compiled extension, or says why it cannot be used."""

import functools
import importlib
from types import ModuleType

import torch

from stereo_accel.kernels.runtime import backend
from stereo_accel.kernels.runtime.private import constant_while_compiling

INTERFACE_VERSION = 1
REBUILD = "reinstall stereo_accel with an nvcc for your driver's CUDA version on PATH"


@functools.cache
def extension() -> ModuleType:
    return importlib.import_module("stereo_accel._C")


def cuda_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the CUDA kernels cannot take such tensors, or None.

    When Triton's interpreter is on, they too take CPU tensors, and run thread by thread.
    """
    if device.type == "cpu" and backend.interpreting() and dtype in backend.KERNEL_DTYPES:
        return build_obstacle()
    return backend.device_obstacle(device, dtype) or build_obstacle() or _driver_obstacle(device)


@constant_while_compiling
def has_only_triton(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this GPU runs Triton's kernels but not the extension, as with a CUDA 12 driver."""
    return (
        device.type == "cuda"
        and (build_obstacle() or _driver_obstacle(device)) is not None
        and not (backend.triton_obstacle(device, dtype) or backend.exporting())
    )


@functools.cache
def build_obstacle() -> str | None:
    """What is wrong with the installed extension, whatever the device, or None."""
    try:
        version = extension().INTERFACE_VERSION
    except ModuleNotFoundError:
        return f"the CUDA extension was not built: {REBUILD}"
    except ImportError as error:
        return f"the CUDA extension does not load ({error}): {REBUILD}"
    if version != INTERFACE_VERSION:
        return f"the CUDA extension has interface {version}, not {INTERFACE_VERSION}: {REBUILD}"
    return None


@functools.cache
def _driver_obstacle(device: torch.device) -> str | None:
    # The extension carries its own CUDA runtime, which may be newer than the driver allows.
    if device.type != "cuda":
        return None
    with torch.cuda.device(device):
        error = extension().device_error()
    if error:
        return f"the CUDA extension cannot run on {device} ({error}): {REBUILD}"
    return None
