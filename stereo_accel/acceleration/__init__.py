"""Moves the parts of someone else's model that we can prove equal onto our operators."""

import random
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from stereo_accel.acceleration import gate
from stereo_accel.acceleration.graph import mapped
from stereo_accel.acceleration.report import Report, report_of

__all__ = ["Report", "accelerate", "acceleration_report", "unaccelerate"]

Model = TypeVar("Model", bound=nn.Module)

_MOST_EXAMPLE_CALLS = 12
_MUTABLE = (dict, OrderedDict, defaultdict, list, deque, set)


def accelerate(
    model: Model,
    example_inputs: Tensor | Sequence[Any] | Mapping[str, Any] | None = None,
    *,
    verbose: bool = True,
) -> Model:
    """Speed up a stereo model that someone else wrote, in place, without changing its results.

    The first call of each kind runs as written. Cost volumes, correlation lookups, learned
    upsampling, disparity regression, convolutions with batch norm, NAFSSR's blocks and dense blocks
    are then proved equal to our operators, which later calls use. A change to the sizes, the mode
    or anything that the code reads brings a new proof. Classes, state-dict keys and parameters stay
    as they are.

    Args:
        model: Any module. Call this before wrapping it in DDP.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. The model is
            called with them now, a few times, in its present mode. Its attributes, its buffers
            and the random generators are then put back. Otherwise your first calls are proved.
        verbose: Whether to print the report, as soon as a call has nothing left to prove.

    Returns:
        `model` itself.

    Raises:
        ValueError: If the example calls show that there is nothing to swap.

    Example:
        >>> layers = torch.nn.Conv3d(8, 8, 3), torch.nn.BatchNorm3d(8), torch.nn.ReLU()
        >>> model = sa.accelerate(torch.nn.Sequential(*layers))
        >>> model(torch.rand(2, 8, 4, 4, 4)).shape
        torch.Size([2, 8, 2, 2, 2])
    """
    _check_module(model)
    if example_inputs is not None and any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("the model has lazy layers: call it once before sa.accelerate")
    modules = list(_gated_modules(model))
    if not modules:
        raise ValueError(
            f"nothing in {type(model).__name__} can be accelerated: it is a single layer, "
            "TorchScript, or one of stereo_accel's own modules"
        )
    new = [gate.install(module) for module in modules if gate.gate_of(module) is None]
    if example_inputs is None:
        if verbose and (outermost := gate.gate_of(modules[0])):
            outermost.on_settled = lambda: print(report_of(model))
        return model
    try:
        report = _settle(model, example_inputs)
        if report is None or not report.accelerated:
            raise ValueError(f"nothing in {type(model).__name__} was accelerated:\n{report}")
    except BaseException:
        for module in new:
            gate.remove(module)
        raise
    if verbose:
        print(report)
    return model


def acceleration_report(model: nn.Module) -> Report:
    """What the latest call of an accelerated model ran on our operators, and what it did not.

    Args:
        model: A module that was passed to `accelerate`, and has been called since.

    Returns:
        A report to print. Its `accelerated` counts each kind of swap, and its `left` lists the
        kind, the place and the reason of the heavy work that ran as written.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8))
        >>> model = sa.accelerate(model, torch.rand(2, 3, 8, 8), verbose=False)
        >>> sa.acceleration_report(model).accelerated
        {'convolution and batch norm': 1}
    """
    _check_module(model)
    if (report := report_of(model)) is None:
        raise ValueError(f"this {type(model).__name__} has not been called since sa.accelerate")
    return report


def unaccelerate(model: Model) -> Model:
    """Undo `accelerate`, in place.

    Args:
        model: Any module. One that was never accelerated is not changed.

    Returns:
        `model` itself.

    Example:
        >>> model = sa.accelerate(torch.nn.Sequential(torch.nn.BatchNorm2d(8), torch.nn.ReLU()))
        >>> sa.unaccelerate(model) is model
        True
    """
    _check_module(model)
    for module in model.modules():
        gate.remove(module)
    return model


def _check_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _gated_modules(module: nn.Module) -> Iterator[nn.Module]:
    """From the outside in, those whose `forward` is the user's or that of `nn.Sequential`."""
    kind = type(module)
    if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
        return
    if any(each.__module__.startswith("stereo_accel.") for each in kind.__mro__):
        return
    pytorchs = str(getattr(kind.forward, "__module__", "")).startswith("torch.")
    replaced = "forward" in vars(module) and gate.gate_of(module) is None
    if not replaced and (not pytorchs or isinstance(module, nn.Sequential)):
        yield module
    for child in module.children():
        yield from _gated_modules(child)


def _settle(model: nn.Module, inputs: Any) -> Report | None:
    """Call the model until a call proves nothing more."""
    if isinstance(inputs, Mapping):
        given: tuple = (), dict(inputs)
    else:
        given = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
    with _restoring(model):
        for _ in range(_MOST_EXAMPLE_CALLS):
            args, kwargs = mapped(torch.clone, given, Tensor)  # the model may change them
            model(*args, **kwargs)
            if (report := report_of(model)) is None or not report.proving:
                break
    return report


@contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    """Put back the modules' attributes and buffers, and the random generators."""
    held = _reachable(model, {}).values()
    containers = [(item, item.copy()) for item in held if type(item) in _MUTABLE]
    tensors = [(item, item.detach().clone()) for item in held if type(item) is Tensor]
    gpus = {tensor.device for tensor in model.parameters() if tensor.is_cuda}
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        for container, before in containers:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(before)
        for tensor, before in tensors:
            if tensor.layout is torch.strided and not torch.equal(tensor, before):
                tensor.data.copy_(before)


def _reachable(item: Any, found: dict[int, Any]) -> dict[int, Any]:
    """`found`, with all that is nested in `item`'s containers, modules and options, by its id."""
    if id(item) not in found:
        found[id(item)] = item
        if isinstance(item, nn.Module | SimpleNamespace | Namespace) or is_dataclass(item):
            _reachable(getattr(item, "__dict__", None), found)
        elif isinstance(item, (tuple, *_MUTABLE)):
            for part in item.values() if isinstance(item, dict) else item:
                _reachable(part, found)
    return found
