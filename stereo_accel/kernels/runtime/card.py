"""What launches and tuning need to know about a GPU, and why PyTorch cannot use one."""

import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

import torch

DEVICE_FILES = Path("/dev")
# PyPI's last PyTorch for CUDA 12, whose code runs on newer drivers too.
_INSTALL = 'pip install --force-reinstall "torch==2.10.*" "torchvision==0.25.*"'
_UPGRADE = "pip install --upgrade --force-reinstall torch torchvision"
_FOR_OLD_CARDS = "https://download.pytorch.org/whl/cu126"


class Card(NamedTuple):
    name: str
    arch: int  # 90 for compute capability 9.0
    multiprocessors: int


# Stands in for the GPU under Triton's interpreter. With few multiprocessors, programs loop.
HOST = Card("host", 90, 2)


def card_of(device: torch.device) -> Card:
    return _gpu(device) if device.type == "cuda" else HOST


def multiprocessors(device: torch.device) -> int:
    return card_of(device).multiprocessors


@functools.cache
def _gpu(device: torch.device) -> Card:
    found = torch.cuda.get_device_properties(device)
    return Card(found.name, 10 * found.major + found.minor, found.multi_processor_count)


def unusable_card(index: int = 0) -> str | None:
    """Why PyTorch cannot use an NVIDIA GPU that this machine has, and the cure. Otherwise None."""
    if torch.version.hip or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if torch.cuda.is_available():
        arch = card_of(torch.device("cuda", index)).arch
        built = [re.findall(r"([a-z]+)_(\d+)", each)[0] for each in torch.cuda.get_arch_list()]
        # Machine code runs within one major version, and PTX on every later card.
        older = [(kind, int(number)) for kind, number in built if int(number) <= arch]
        if not built or any(kind == "compute" or n // 10 == arch // 10 for kind, n in older):
            return None
        reason = f"this PyTorch has no code for compute capability {arch / 10}"
        cure = f"run: {_UPGRADE}" if older else f"run: {_INSTALL} --index-url {_FOR_OLD_CARDS}"
    # PyTorch counts GPUs without starting CUDA, unless it was built for the CPU.
    elif not (torch.cuda.device_count() or any(DEVICE_FILES.glob("nvidia[0-9]*"))):
        return None
    elif torch.version.cuda is None:
        reason, cure = "this PyTorch was built without CUDA", f"run: {_INSTALL}"
    else:
        reason, cure = _why_cuda_fails(int(torch.version.cuda.partition(".")[0]))
    return f"this machine has an NVIDIA GPU, but {reason}. To use it, {cure}"


def _why_cuda_fails(needed: int) -> tuple[str, str]:
    try:
        torch.cuda.init()
        error = "PyTorch finds no device"
    except (RuntimeError, AssertionError) as raised:
        error = str(raised).partition("\n")[0]
    if not (too_old := re.search(r"too old \(found version (\d+)\d\d\d\)", error)):
        cure = "check CUDA_VISIBLE_DEVICES and that nvidia-smi works, or reinstall NVIDIA's driver"
        return f"CUDA does not start ({error})", cure
    reason = f"PyTorch needs a driver for CUDA {needed}, and this one is for CUDA {too_old[1]}"
    return reason, "update NVIDIA's driver" + (f", or run: {_INSTALL}" * (too_old[1] == "12"))
