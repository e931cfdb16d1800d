"""The accuracy rule: a kernel's error against float64 is at most twice plain PyTorch's."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stereo_accel.kernels.runtime.private import tree_leaves

# The error that passes however exact plain PyTorch is: a few roundings in each dtype.
ERROR_FLOOR = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}

Results = dict[str, Tensor]


class Error(NamedTuple):
    """Norms of one result's errors, relative to the result's own norm."""

    name: str
    ours: float
    plain: float
    allowed: float

    @property
    def passes(self) -> bool:
        return self.ours <= self.allowed  # which NaN does not


def outputs_and_gradients(
    function: Callable[..., Any], inputs: Sequence[Tensor], autocast: torch.dtype | None = None
) -> Results:
    """Every output, gradient and (for a module) buffer, by name, for seeded output gradients."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    with torch.autocast(inputs[0].device.type, autocast, enabled=autocast is not None):
        outputs = [leaf for leaf in tree_leaves(function(*inputs)) if leaf is not None]
    results = {f"output {i}": output.detach() for i, output in enumerate(outputs)}
    leaves = {f"input {i}": x for i, x in enumerate(inputs) if x.requires_grad}
    if isinstance(function, nn.Module):
        leaves |= {name: p for name, p in function.named_parameters() if p.requires_grad}
        for name, buffer in function.named_buffers():
            if buffer.is_floating_point():
                results[f"buffer {name}"] = buffer.clone()  # the next call may change it
    outputs = [output for output in outputs if output.requires_grad]
    if outputs:
        seed = torch.Generator().manual_seed(1)
        # Rounded to bfloat16 so that every dtype is given the same numbers.
        upstream = [torch.randn(o.shape, generator=seed).bfloat16().to(o) for o in outputs]
        gradients = torch.autograd.grad(
            outputs, list(leaves.values()), upstream, materialize_grads=True
        )
        results |= {f"gradient of {name}": g for name, g in zip(leaves, gradients, strict=True)}
    return results


def copied(function: Callable[..., Any], dtype: torch.dtype | None = None) -> Callable[..., Any]:
    """A copy, if it is a module, as a call may change its buffers."""
    return copy.deepcopy(function).to(dtype=dtype) if isinstance(function, nn.Module) else function


def errors(
    ours: Results, plain: Results, exact: Results, floor: float, times: int = 2
) -> list[Error]:
    norms = {name: truth.double().norm().item() for name, truth in exact.items()}
    found = []
    for name, truth in exact.items():
        # A result that is 0 in exact arithmetic, such as a key bias's gradient, is only rounding.
        scale = norms[name] if norms[name] >= 1e-9 else max(*norms.values(), 1e-30)
        own, rival = (
            (r[name].double() - truth.double()).norm().item() / scale for r in (ours, plain)
        )
        found.append(Error(name, own, rival, max(times * rival, floor)))
    return found


@torch.no_grad()
def randomise(module: nn.Module) -> nn.Module:
    """Randomise the parameters that start at 0 or 1, where they would hide errors."""
    for name, parameter in module.named_parameters():
        if parameter.dim() == 1 or name.endswith(("beta", "gamma")):
            parameter.add_(0.3 * torch.randn_like(parameter))
    return module
