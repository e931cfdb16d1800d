"""Chooses between an operator's kernel and its plain PyTorch reference."""

import functools
import importlib.util
import os
import shutil
import sysconfig
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, get_args

import torch
from torch import Tensor

from stereo_accel.kernels.runtime.private import constant_while_compiling

Backend = Literal["auto", "kernel", "reference"]
Obstacle = Callable[[torch.device, torch.dtype], str | None]

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
INTERPRETER_DTYPES: tuple[torch.dtype, ...] = (torch.float32, torch.float16)

# Process-wide rather than per thread: activation checkpointing recomputes on autograd's thread,
# and must take the same path there as the forward pass did.
_selected: Backend = "auto"
_open_blocks: dict[object, Backend] = {}  # the newest decides; threads may close them in any order
_blocks_lock = threading.Lock()
_usable: set[tuple[Obstacle, torch.device, torch.dtype]] = set()
_warned: set[str] = set()


class FallbackWarning(UserWarning):
    """A call had to run in plain PyTorch, or on the CPU, although there is a GPU."""


@contextmanager
def backend(name: Backend) -> Iterator[None]:
    """Force plain PyTorch (`"reference"`) or the kernels (`"kernel"`), or restore `"auto"`.

    The choice holds for the whole process while the block is open.

    Args:
        name: `"auto"`, `"reference"` or `"kernel"`. Forced kernels never yield to cuDNN or SDPA,
            and raise, with the reason, where they cannot run.

    Example:
        >>> x = torch.randn(1, 8, 2, 16)
        >>> with sa.backend("reference"):
        ...     out = sa.ops.epipolar_attention(x, x, x)
    """
    global _selected
    if name not in get_args(Backend):
        raise ValueError(f"backend must be one of {get_args(Backend)}, got {name!r}")
    block = object()
    with _blocks_lock:
        _selected = _open_blocks[block] = name
    try:
        yield
    finally:
        with _blocks_lock:
            del _open_blocks[block]
            _selected = next(reversed(_open_blocks.values()), "auto")


def selected() -> Backend:
    return _selected


def interpreting() -> bool:
    """Whether Triton runs kernels in its interpreter, on CPU tensors."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def device_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why no kernel can take such tensors, or None."""
    if dtype not in KERNEL_DTYPES:
        return f"the kernels take float32, float16 and bfloat16, not {dtype}"
    if device.type != "cuda" or torch.version.hip:
        return f"the tensors are on {device}, not on an NVIDIA GPU"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"the kernels need compute capability 8.0 or newer, and {device} has {major}.{minor}"
    return None


def triton_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a Triton kernel cannot take such tensors, or None."""
    if interpreting() and dtype in KERNEL_DTYPES:
        if dtype not in INTERPRETER_DTYPES:
            return "Triton's interpreter computes bfloat16 wrongly"
        return _missing_triton()
    return device_obstacle(device, dtype) or _missing_triton() or _missing_compiler()


@functools.cache
def _missing_triton() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (it comes with PyTorch's CUDA builds for Linux)"
    return None


@functools.cache
def _missing_compiler() -> str | None:
    if (chosen := os.environ.get("CC")) is not None and not shutil.which(chosen):
        return f"CC names {chosen!r}, which is not a program, and Triton needs a C compiler"
    compiler = chosen or shutil.which("gcc") or shutil.which("clang")
    if compiler and Path(sysconfig.get_path("include"), "Python.h").exists():
        return None
    return (
        "Triton builds its launcher at run time, which needs a C compiler and Python's headers: "
        "install them (Debian and Ubuntu: apt install gcc python3-dev)"
    )


def use_kernel(
    operator: str,
    like: Tensor,
    *,
    dtype: torch.dtype | None = None,
    limit: str | None = None,
    obstacle: Obstacle = triton_obstacle,
) -> bool:
    """Whether `operator` runs its kernel on tensors such as `like`, computing in `dtype` if given.

    `limit` is the operator's own reason, if any, for refusing these arguments.
    """
    if _selected == "reference" or (_selected == "auto" and not like.is_cuda):
        return False
    return _decide(_selected, operator, like.device, dtype or like.dtype, limit, obstacle)


@constant_while_compiling
def exporting() -> bool:
    """Whether the call is being traced into a file, which must hold standard operators only."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def tracing() -> bool:
    """Whether the call is being exported or compiled, where a Python loop would pin the sizes."""
    return exporting() or torch.compiler.is_compiling()


@constant_while_compiling
def _decide(
    selected: Backend,
    operator: str,
    device: torch.device,
    dtype: torch.dtype,
    limit: str | None,
    obstacle: Obstacle,
) -> bool:
    if exporting():
        return False
    if limit is None and (obstacle, device, dtype) in _usable:
        return True
    reason = obstacle(device, dtype) or limit
    if reason is None:
        if device.type == "cuda":
            _usable.add((obstacle, device, dtype))
        return True
    if selected == "kernel":
        raise RuntimeError(f"{operator} cannot run its kernel: {reason}")
    if reason not in _warned:
        warnings.warn(f"{operator} runs in plain PyTorch: {reason}", FallbackWarning, stacklevel=4)
        _warned.add(reason)  # afterwards, so that a filter that makes it an error raises each time
    return False
