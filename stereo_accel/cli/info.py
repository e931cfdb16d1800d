"""`info`: what is installed, and what each operator will run on."""

import platform
from importlib import metadata

import torch

import stereo_accel
from stereo_accel import ops
from stereo_accel.cli import options
from stereo_accel.cli.printing import print_table
from stereo_accel.inference.gpu_problems import gpu_problem
from stereo_accel.inference.running import choose_device
from stereo_accel.kernels.disparity.cost_volume.extension import (
    build_obstacle,
    cuda_obstacle,
    has_only_triton,
)
from stereo_accel.kernels.runtime.backend import device_obstacle, triton_obstacle
from stereo_accel.serialisation import BUNDLED

_OTHER_KERNELS = ("stereo_consistency", "fused layers of the models")


def info(device: options.Device = None) -> None:
    """Show versions, the GPU, and each operator's backend."""
    chosen = choose_device(device or ("cpu" if gpu_problem() else None))
    print_table(list(installation().items()), align="<")
    print()
    rows = [[name, *_backend(name, chosen)] for name in (*ops.__all__, *_OTHER_KERNELS)]
    print_table([["Operator", f"Backend on {chosen}", "Why"], *rows], align="<")


def installation() -> dict[str, str]:
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    triton = next(iter(metadata.distributions(name="triton")), None)
    return {
        "stereo_accel": stereo_accel.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "PyTorch": f"{torch.__version__}, {cuda}",
        "Triton": triton.version if triton else "not installed",
        "CUDA extension": build_obstacle() or "built",
        **dict(_cards()),
        "Bundled weights": ", ".join(BUNDLED),
    }


def _cards() -> list[tuple[str, str]]:
    rows = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        card = torch.cuda.get_device_properties(index)
        details = (
            f"{card.total_memory / 2**30:.0f} GiB, compute capability {card.major}.{card.minor}"
        )
        rows.append((f"GPU cuda:{index}", f"{card.name}, {details}"))
    if problem := gpu_problem():
        rows.append(("GPU problem", problem))
    return rows or [("GPU", "none that PyTorch can use")]


def _backend(operator: str, device: torch.device) -> tuple[str, str]:
    dtype, in_cuda = torch.float32, operator == "cost_volume"
    obstacle = cuda_obstacle if in_cuda else triton_obstacle
    if reason := device_obstacle(device, dtype) or obstacle(device, dtype):
        return "Triton kernel" if has_only_triton(device, dtype) else "PyTorch reference", reason
    return "CUDA kernel" if in_cuda else "Triton kernel", "the GPU and the installation support it"
