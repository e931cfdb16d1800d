"""Holds kernels to their references: on the GPU if there is one, else in Triton's interpreter."""

import copy
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import stereo_accel as sa

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * GPU

# The error that passes however exact plain PyTorch is: a few roundings in each dtype.
ERROR_FLOOR = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def randn(*shape, dtype=torch.float32, channels_last=True):
    tensor = torch.randn(shape).to(DEVICE, dtype)
    if channels_last and len(shape) >= 4:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    return tensor


def randomised(module):
    """Draw the parameters that start at 0 or 1, where they would hide errors."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.dim() == 1 or name.endswith(("beta", "gamma")):
                parameter.add_(0.3 * torch.randn_like(parameter))
    return module.to(DEVICE)


class OperatorLog(TorchDispatchMode):
    """Collects the names of our registered operators as they run. References register none."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "stereo_accel":
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@contextmanager
def poisoned_memory():
    """Deterministic mode fills `torch.empty` with NaN, which exposes unwritten outputs."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.norm().clamp(min=1e-30)).item()


def outputs_and_gradients(function, inputs, autocast=None):
    """Every output, gradient and (for a module) buffer, by name, for seeded output gradients."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        outputs = tree_leaves(function(*inputs))
    results = {f"output {i}": output.detach() for i, output in enumerate(outputs)}
    leaves = {f"input {i}": x for i, x in enumerate(inputs) if x.requires_grad}
    if isinstance(function, torch.nn.Module):
        leaves |= {name: p for name, p in function.named_parameters() if p.requires_grad}
        results |= {f"buffer {n}": b for n, b in function.named_buffers() if b.is_floating_point()}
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


def assert_matches_reference(function, *inputs, ran, autocast=None, floor=None):
    """Against float64, the kernels err at most twice as much as plain PyTorch in the same dtype.

    `function` is a callable or a module; `ran` names the registered operators that must have run.
    """
    is_module = isinstance(function, torch.nn.Module)
    twin = (lambda: copy.deepcopy(function)) if is_module else (lambda: function)
    with sa.backend("reference"):
        wide = [x.double() if x.is_floating_point() else x for x in inputs]
        exact = outputs_and_gradients(twin().double() if is_module else function, wide)
        plain = outputs_and_gradients(twin(), inputs, autocast)
    with sa.backend("kernel"), poisoned_memory(), OperatorLog() as log:
        ours = outputs_and_gradients(twin(), inputs, autocast)

    assert set(ran) <= set(log.names), f"only {sorted(set(log.names))} ran"
    assert ours.keys() == exact.keys()
    floor = floor or ERROR_FLOOR[autocast or inputs[0].dtype]
    for name, truth in exact.items():
        assert (ours[name].shape, ours[name].dtype) == (truth.shape, plain[name].dtype), name
        error, plain_error = ((r[name].double() - truth).norm().item() for r in (ours, plain))
        # A result that is 0 in exact arithmetic, such as a key bias's gradient, is only rounding.
        scale = truth.norm().item()
        if scale < 1e-9:
            scale = max(t.norm().item() for t in exact.values())
        allowed = max(2 * plain_error, floor * scale)
        assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}, of {scale:.3g}"
