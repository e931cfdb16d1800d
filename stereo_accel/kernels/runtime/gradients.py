"""Whether a call has to keep anything for a backward pass."""

import torch
from torch import Tensor

from stereo_accel.kernels.runtime.private import watched


def wants_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def may_differentiate(*tensors: Tensor | None) -> bool:
    """For an operator's `training` flag. Under `torch.func.vmap`, a tensor does not tell."""
    given = [tensor for tensor in tensors if tensor is not None]
    return wants_gradient(*given) or (not torch.compiler.is_compiling() and watched())
