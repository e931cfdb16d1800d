"""Says why PyTorch cannot use a GPU that is present, and how to fix that."""

import os
import re
from pathlib import Path

import torch

DEVICE_FILES = Path("/dev")
# PyPI's last PyTorch for CUDA 12, whose code runs on newer drivers too.
_INSTALL = 'pip install --force-reinstall "torch==2.10.*" "torchvision==0.25.*"'
_UPGRADE = "pip install --upgrade --force-reinstall torch torchvision"


def gpu_problem(index: int = 0) -> str | None:
    """Why PyTorch cannot use an NVIDIA GPU that this machine has, and the fix. Otherwise None."""
    if torch.version.hip or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    problem = _missing_code(index) if torch.cuda.is_available() else _why_cuda_fails()
    return problem and f"this machine has an NVIDIA GPU, but {problem[0]}. To use it, {problem[1]}"


def _missing_code(index: int) -> tuple[str, str] | None:
    major, minor = torch.cuda.get_device_capability(index)
    arch = 10 * major + minor
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    older = [(kind, int(number)) for kind, number in built if int(number) <= arch]
    # Machine code runs within one major version, and PTX on every later GPU.
    if not built or any(kind == "compute" or n // 10 == major for kind, n in older):
        return None
    fix = _UPGRADE if older else f"{_INSTALL} --index-url https://download.pytorch.org/whl/cu126"
    return f"this PyTorch has no code for compute capability {major}.{minor}", f"run: {fix}"


def _why_cuda_fails() -> tuple[str, str] | None:
    try:
        torch.cuda.init()
        error = "PyTorch finds no device"
    except (RuntimeError, AssertionError) as raised:
        error = str(raised).partition("\n")[0]
    if found := re.search(r"too old \(found version (\d+)\d\d\d\)", error):
        needed = str(torch.version.cuda).partition(".")[0]
        reason = f"PyTorch needs a driver for CUDA {needed}, and this one is for CUDA {found[1]}"
        return reason, "update NVIDIA's driver" + f", or run: {_INSTALL}" * (found[1] == "12")
    # PyTorch counts GPUs without starting CUDA, unless it was built for the CPU.
    if not (torch.cuda.device_count() or any(DEVICE_FILES.glob("nvidia[0-9]*"))):
        return None
    if torch.version.cuda is None:
        return "this PyTorch was built without CUDA", f"run: {_INSTALL}"
    fix = "check CUDA_VISIBLE_DEVICES and that nvidia-smi works, or reinstall NVIDIA's driver"
    return f"CUDA does not start ({error})", fix
