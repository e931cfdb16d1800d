"""Runs checks in a process of its own, as a kernel that crashes takes its process with it.

python -m stereo_accel.cli.check.worker DEVICE PRECISION {accuracy,speed} {full,small} NAME...

It prints a line of JSON as each check and each kernel starts, and one with each result.
"""

import json
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import stereo_accel as sa
from stereo_accel.cli.check import parity
from stereo_accel.cli.check.families import FAMILIES, MODELS
from stereo_accel.cli.check.supervisor import Report
from stereo_accel.cli.demo.measuring import measure
from stereo_accel.evaluation import motorcycle
from stereo_accel.inference.precision import DTYPES, true_float32
from stereo_accel.kernels.runtime import backend, launch, tuning, tuning_cache
from stereo_accel.kernels.runtime.card import card_of
from stereo_accel.kernels.runtime.private import tree_leaves

# Batch, height and width. All but the timed one end in partial tiles.
CHECKED, TIMED, SMALL, INTERPRETED = (2, 18, 150), (2, 96, 312), (2, 5, 70), (1, 4, 18)
SLACK = 3  # times plain PyTorch's error, as each card's libraries round in their own way
# A rounding can move a ReLU's input across zero, which changes the gradients by up to this much.
# Unlike a fault, that does not happen again with other inputs.
RELU_FLIP, ATTEMPTS = 0.03, 4
# For each model, so that the whole check stays within three minutes.
TUNING_SECONDS = {"tiles": 10, "contests": 5}


def say(**message: Any) -> None:
    print(json.dumps(message), flush=True)


@contextmanager
def naming_kernels(device: torch.device, wait: bool = True) -> Iterator[list[str]]:
    """Lists the launches. With `wait`, a crash is reported at the kernel that caused it."""
    from stereo_accel.kernels.disparity.cost_volume import op

    names: list[str] = []

    def announcing(function: Callable[..., Any], name_of: Callable[[Any], str]) -> Any:
        def call(first: Any, *args: Any, **options: Any) -> Any:
            names.append(name_of(first))
            if not wait:
                return function(first, *args, **options)
            say(kernel=name_of(first))
            result = function(first, *args, **options)
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            say(kernel=None)
            return result

        return call

    triton = announcing(launch.TritonKernel.__call__, lambda kernel: kernel.full_name)
    with (
        mock.patch.object(launch.TritonKernel, "__call__", triton),
        mock.patch.object(op, "_launch", announcing(op._launch, "CUDA {}".format)),
    ):
        yield names


def family_function(name: str, device: torch.device) -> Callable[..., Any]:
    torch.manual_seed(0)
    function = FAMILIES[name].build()
    return parity.randomise(function).to(device) if isinstance(function, nn.Module) else function


def family_inputs(
    name: str, size: tuple[int, int, int], device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    family = FAMILIES[name]
    pixels = size[0], *family.depth, *size[1:]
    inputs = [torch.randn(*pixels, n).to(device, dtype).movedim(-1, 1) for n in family.channels]
    return inputs if family.channels_last else [x.contiguous() for x in inputs]


def family_accuracy(
    name: str, device: torch.device, dtype: torch.dtype, tile: int = 0, small: bool = False
) -> Report:
    """Every call of a sequence has to be right, each with inputs of its own."""
    function = family_function(name, device)
    size = INTERPRETED if device.type != "cuda" else SMALL if small else CHECKED
    best: dict[int, list[parity.Error]] = {}
    with tuning.forced(tile), naming_kernels(device) as kernels:
        for _ in range(ATTEMPTS):
            inputs = [family_inputs(name, size, device, dtype) for _ in range(_calls(device))]
            for call, errors in enumerate(_errors_of_calls(function, inputs, dtype)):
                if not all(e.passes or _may_be_a_relu_flip(name, e) for e in errors):
                    return _verdict(errors, kernels)
                if call not in best or all(error.passes for error in errors):
                    best[call] = errors
            report = _verdict([error for errors in best.values() for error in errors], kernels)
            if report["status"] == "ok":
                break
    return report


def _errors_of_calls(
    function: Callable[..., Any], calls: list[list[Tensor]], dtype: torch.dtype
) -> Iterator[list[parity.Error]]:
    def results(dtype: torch.dtype) -> list[parity.Results]:
        exact = dtype == torch.float64
        copy = parity.copied(function, dtype if exact else None)
        return [
            parity.outputs_and_gradients(copy, [x.to(dtype) for x in inputs], _autocast(dtype))
            for inputs in calls
        ]

    with sa.backend("reference"):
        exact, plain = results(torch.float64), results(dtype)
    with sa.backend("kernel"):
        ours = results(dtype)
    for each in zip(ours, plain, exact, strict=True):
        yield parity.errors(*each, SLACK * parity.ERROR_FLOOR[dtype], SLACK)


def _may_be_a_relu_flip(name: str, error: parity.Error) -> bool:
    return FAMILIES[name].has_relu and error.name.startswith("gradient") and error.ours < RELU_FLIP


def family_speed(name: str, device: torch.device, dtype: torch.dtype) -> Report:
    function, inputs = family_function(name, device), family_inputs(name, TIMED, device, dtype)
    leaves = [x.requires_grad_() for x in inputs]
    leaves += function.parameters() if isinstance(function, nn.Module) else []

    def both_passes() -> Tensor:
        with torch.autocast(device.type, _autocast(dtype), dtype != torch.float32):
            outputs = [
                y for y in tree_leaves(function(*inputs)) if y is not None and y.requires_grad
            ]
        if outputs:
            torch.autograd.grad(outputs, leaves, [y.detach() for y in outputs], allow_unused=True)
        return torch.empty(0)

    with tuning.forced():
        return _times(both_passes, device)


def model_check(
    name: str, device: torch.device, dtype: torch.dtype, tuned: bool, small: bool = False
) -> Report:
    """The default tiles, or else the tuned choices and their time, against float32."""
    model, scene = sa.load(MODELS[name]).to(device), motorcycle()
    views = [view[None].to(device) for view in (scene.left, scene.right)]
    if small or device.type != "cuda":
        views = [view[..., 200:232, 300:332] for view in views]
    views = [view.contiguous(memory_format=torch.channels_last) for view in views]

    @torch.no_grad()
    def run(dtype: torch.dtype = dtype) -> Tensor:
        with torch.autocast(device.type, _autocast(dtype), dtype != torch.float32):
            return torch.cat(tree_leaves(model(*views)))

    with sa.backend("reference"):
        exact, plain = ({"output": run(each)} for each in (torch.float32, dtype))
    tuning.clear_caches()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(tuning.BUDGET, TUNING_SECONDS))
        if not tuned:
            stack.enter_context(tuning.forced())
        stack.enter_context(sa.backend("auto" if device.type == "cuda" else "kernel"))
        if small:
            stack.enter_context(mock.patch.object(tuning, "SMALL_INPUT", 0))  # so that it is tuned
        # Waiting after each launch would slow our side of tuning's contests, and not cuDNN's.
        with naming_kernels(device, wait=not tuned) as kernels:
            for _ in range(_calls(device)):
                ours = {"output": run()}
        # float32 is the truth here, and a whole network's roundings add up.
        floor = max(parity.ERROR_FLOOR[dtype], 1e-3)
        report = _verdict(parity.errors(ours, plain, exact, floor, SLACK), kernels)
        if tuned and device.type == "cuda":
            report |= {} if small else _times(run, device)
            say(tuning=[record._asdict() for record in tuning_cache.load_all(card_of(device))])
    return report


def _calls(device: torch.device) -> int:
    """On a GPU the third call replays the second's launches, as all later ones do."""
    return 3 if device.type == "cuda" else 1


def _autocast(dtype: torch.dtype) -> torch.dtype | None:
    return dtype if dtype.itemsize == 2 else None


def _verdict(errors: list[parity.Error], kernels: list[str]) -> Report:
    wrong = [error for error in errors if not error.passes]
    worst = (wrong or sorted(errors, key=lambda error: -error.ours / error.allowed))[0]
    report: Report = {"status": "ok", "kernels": list(dict.fromkeys(kernels))}
    report |= {
        "worst": worst.name,
        "error": f"{worst.ours:.1e}",
        "plain_error": f"{worst.plain:.1e}",
    }
    if wrong:
        why = f"{worst.name} is off by {worst.ours:.1e}, with {worst.allowed:.1e} allowed"
        return report | {"status": "failed", "why": f"{why}, from {', '.join(report['kernels'])}"}
    return report if kernels else report | {"status": "failed", "why": "no kernel ran"}


def _times(call: Callable[[], Tensor], device: torch.device) -> Report:
    ours = measure(call, device)
    with sa.backend("reference"):
        return {"ms": 1e3 * ours.seconds, "plain_ms": 1e3 * measure(call, device).seconds}


def main(device_name: str, precision: str, phase: str, size: str, *names: str) -> None:
    device, dtype, small = torch.device(device_name), DTYPES[precision], size == "small"
    warnings.simplefilter("error", backend.FallbackWarning)
    for name in names:
        say(started=name)
        try:
            with true_float32(True), torch.cuda.device(device if device.type == "cuda" else -1):
                if name in MODELS:
                    report = model_check(name, device, dtype, phase == "speed", small)
                elif phase == "speed":
                    report = family_speed(name, device, dtype)
                else:
                    report = family_accuracy(name, device, dtype, small=small)
        except Exception as error:
            traceback.print_exc()
            say(error=f"{type(error).__name__}: {error}".splitlines()[0])
            sys.exit(1)  # a GPU's fault outlasts the call, so a new process takes the rest
        say(finished=report)


if __name__ == "__main__":
    main(*sys.argv[1:])
