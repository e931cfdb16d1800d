"""Updates a network from a loss without a host sync, so that a CUDA graph can replay it."""

import torch
from torch import Tensor, nn

from stereo_accel.kernels.runtime import private
from stereo_accel.training.muon import Muon, suits_muon
from stereo_accel.training.recipe import Recipe


class GuardedOptimiser:
    """AdamW, or Muon with AdamW. It skips any step whose loss or gradient is not finite."""

    def __init__(self, network: nn.Module, recipe: Recipe) -> None:
        self.clip = recipe.clip
        self.weights = {name: p for name, p in network.named_parameters() if p.requires_grad}
        weights = list(self.weights.values())
        self.learning_rate = weights[0].new_tensor(recipe.learning_rate_at(0, 1))
        self.statistics = [buffer for buffer in network.buffers() if buffer.is_floating_point()]
        self._good_statistics = [buffer.clone() for buffer in self.statistics]

        for_muon = [p for p in weights if recipe.optimiser == "muon" and suits_muon(p)]
        rest = [p for p in weights if not (recipe.optimiser == "muon" and suits_muon(p))]
        groups = [
            {"params": [p for p in rest if _is_decayed(p)], "weight_decay": recipe.weight_decay},
            {"params": [p for p in rest if not _is_decayed(p)], "weight_decay": 0.0},
        ]
        adam = torch.optim.AdamW(
            groups, self.learning_rate, recipe.betas, fused=True, capturable=weights[0].is_cuda
        )
        self.optimisers: list[torch.optim.Optimizer] = [adam]
        if for_muon:
            self.optimisers.append(
                Muon(for_muon, self.learning_rate, recipe.betas[0], recipe.weight_decay)
            )

    def update(self, loss: Tensor) -> Tensor:
        """Run the backward pass and take a step. Returns 1 if the step was skipped, and else 0."""
        for optimiser in self.optimisers:
            optimiser.zero_grad()
        # An infinite loss can have finite gradients. As NaN, they make every process skip.
        loss.backward(torch.where(loss.detach().isfinite(), 1.0, torch.nan).to(loss.dtype))
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        skipped = (~norm.isfinite()).float()
        divisor = (norm / self.clip).clamp(min=1) if self.clip else torch.ones_like(norm)
        for optimiser in self.optimisers:
            # As with GradScaler, a fused optimiser reads these two on the device.
            optimiser.grad_scale, optimiser.found_inf = divisor, skipped  # type: ignore[attr-defined]
            optimiser.step()
        self._guard_statistics(skipped)
        return skipped

    def _guard_statistics(self, skipped: Tensor) -> None:
        """Batch norm has already updated its statistics, in the forward pass: undo a bad update."""
        if not self.statistics:
            return
        new = nn.utils.parameters_to_vector(self.statistics)
        old = nn.utils.parameters_to_vector(self._good_statistics)
        kept = torch.where((skipped == 0) & new.isfinite(), new, old)
        parts = kept.split([buffer.numel() for buffer in self.statistics])
        shaped = [part.view_as(buffer) for part, buffer in zip(parts, self.statistics, strict=True)]
        private.foreach_copy_(self.statistics + self._good_statistics, shaped + shaped)

    def state_dict(self) -> dict[str, Tensor]:
        """The optimisers' tensors, named `PARAMETER:KEY`."""
        return {
            f"{name}:{key}": tensor
            for optimiser in self.optimisers
            for name, weight in self.weights.items()
            for key, tensor in optimiser.state.get(weight, {}).items()
        }

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        """Call this after the network has loaded its own state."""
        owners = {
            weight: optimiser
            for optimiser in self.optimisers
            for group in optimiser.param_groups
            for weight in group["params"]
        }
        for label, tensor in tensors.items():
            name, key = label.rsplit(":", 1)
            weight = self.weights[name]
            # A fused optimiser reads its state with the weight's strides.
            like = weight if tensor.shape == weight.shape else tensor
            restored = torch.empty_like(like, device=weight.device).copy_(tensor)
            owners[weight].state[weight][key] = restored
        self._good_statistics = [buffer.clone() for buffer in self.statistics]


def _is_decayed(weight: Tensor) -> bool:
    """False for biases and per-channel scales, whatever axes of length 1 they have."""
    return weight.squeeze().dim() >= 2
