"""Muon (Jordan et al., 2024): momentum whose matrix is orthogonalised before it is applied.

PyTorch's own takes only 2D weights, one at a time, and cannot skip a step without a host sync.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from stereo_accel.kernels.runtime import private

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAM_UPDATE_SIZE = 0.2  # root mean square; matching it lets the two share a learning rate


def suits_muon(weight: Tensor) -> bool:
    """False for biases, depthwise filters and layers with few channels, such as the first."""
    return weight.dim() >= 2 and min(weight.shape[:2]) >= 16


class Muon(torch.optim.Optimizer):
    """Like PyTorch's fused optimisers, it divides by `grad_scale` and skips on `found_inf`."""

    grad_scale: Tensor
    found_inf: Tensor

    def __init__(
        self, weights: Iterable[Tensor], lr: Tensor, momentum: float, weight_decay: float
    ) -> None:
        super().__init__(weights, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        taken = 1 - self.found_inf
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            rate, beta = group["lr"] * taken, group["momentum"]
            for weights in by_shape.values():
                gradient = torch.stack([weight.grad for weight in weights]).flatten(2)
                gradient = gradient.div_(self.grad_scale).nan_to_num_(0, 0, 0)
                # The first weight of each shape holds the momentum of them all.
                state = self.state[weights[0]]
                if not state:
                    state["momentum"] = torch.zeros_like(gradient)
                momentum = state["momentum"].lerp_(gradient, (1 - beta) * taken)
                update = _orthogonalise(gradient.lerp_(momentum, beta)).to(gradient.dtype)
                update *= rate * (_ADAM_UPDATE_SIZE * math.sqrt(max(update.shape[1:])))
                if group["weight_decay"]:
                    private.foreach_mul_(weights, 1 - rate * group["weight_decay"])
                private.foreach_sub_(weights, update.view(-1, *weights[0].shape).unbind())


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Bring every singular value of `[N, rows, columns]` matrices close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT.contiguous()
    a, b, c = _NEWTON_SCHULZ
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-20)
    if x.is_cuda:  # many CPUs only emulate bfloat16, which is far slower than float32
        x = x.bfloat16()
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
