"""Which dtype an operator computes in."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def _autocasting(tensor: Tensor) -> bool:
    device = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    return device != "meta" and torch.is_autocast_enabled(device)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """Autocast's dtype where it applies to `tensor`, otherwise the tensor's own."""
    if _autocasting(tensor) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


def autocast(*features: Tensor) -> list[Tensor]:
    """Cast features as autocast casts a convolution's inputs."""
    if not _autocasting(features[0]):
        return list(features)
    return [feature.to(compute_dtype(feature)) for feature in features]


def at_least_float32(tensor: Tensor) -> Tensor:
    """Widen half precision for a sum or a softmax, and leave float64 alone."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def without_autocast(like: Tensor) -> AbstractContextManager:
    return torch.autocast(like.device.type, enabled=False) if _autocasting(like) else nullcontext()


def dot_precision(dtype: torch.dtype, *, convolution: bool = False) -> str:
    """`tl.dot`'s `input_precision`, obeying PyTorch's TF32 switch for matmuls or convolutions.

    With TF32 off, three TF32 products give float32's accuracy and stay on the tensor cores.
    """
    if dtype != torch.float32:
        return "tf32"  # ignored for half precision; one value means one compilation
    switch = torch.backends.cudnn.conv if convolution else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return "tf32" if switch.fp32_precision == "tf32" else "tf32x3"
