"""`sa.accelerate` on stand-ins for users' models. Both rivals are the unaccelerated model."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn

import stereo_accel as sa
from benchmarks.case import Case, Inputs, Shape, shapes
from benchmarks.rivals.stock import compiled
from stereo_accel.acceleration import proof
from stereo_accel.acceleration.rules import volumes
from tests.support import published, published_models


def _accelerate(model: nn.Module) -> nn.Module:
    return sa.accelerate(model, verbose=False)


def prove(model: nn.Module, call: Callable[[], object], with_values: bool = True) -> None:
    """Make the first calls of an accelerated model, which run as written.

    An estimate or a count has no values to compare, so there the numerical checks are taken as
    passed. `tests/acceleration` shows that these models pass them.
    """
    with ExitStack() as stack:
        passes = {"agree": True, "check_on_random_numbers": None, "check_on_the_call": {}}
        if not with_values:
            stack.enter_context(mock.patch.object(volumes, "_gain", lambda *_: 1.0))
            for name, result in passes.items():
                stack.enter_context(mock.patch.object(proof, name, lambda *_, r=result: r))
        call()
        while sa.acceleration_report(model).proving:
            call()


def _stacked(draw: Inputs) -> list[torch.Tensor]:
    return [torch.cat(draw.images(), 1)]


def _as_is(model: nn.Module) -> Callable:
    return model


def _told_the_mode(model: nn.Module) -> Callable:
    return lambda left, right: model(left, right, int(model.training))


def accelerated(
    name: str,
    build: Callable[[], nn.Module],
    inputs: Callable,
    *sizes: str,
    call: Callable[[nn.Module], Callable] = _as_is,
    **options: Any,
) -> Case:
    """`sizes` are those of the forward pass, of training and of the CPU."""
    return Case(
        name,
        "accelerated",
        lambda shape: build(),
        inputs,
        call,
        {"eager": call, "compiled": lambda model: compiled(call(model))},
        *map(shapes, sizes),
        ours=lambda model: call(_accelerate(model)),
        **options,
    )


def _fits_psmnet(shape: Shape, mode: str) -> bool:
    sides = all(side >= 256 and side % 16 == 0 for side in shape[1:])
    return sides and (mode == "forward" or shape.batch > 1)


def _fits_a_volume(shape: Shape, mode: str) -> bool:
    """Their hourglasses halve a quarter-size volume, and the loops assume that it is wide."""
    return shape.height % 8 == shape.width % 8 == 0 and 192 <= shape.width <= 2048


_MATCHERS = {
    "GwcNet": published_models.GwcNet,
    "ACVNet": published_models.ACVNet,
    "OpenStereo-PSMNet": published_models.OpenStereoPSMNet,
    "RAFT-Stereo": published_models.RAFTStereo,
    "IGEV": published_models.IGEV,
    "FoundationStereo": partial(published_models.IGEV, foundation=True),
    "LightStereo": published_models.LightStereo,
}
_SUPER_RESOLUTION = "1x94x311", "8x30x90"
CASES = [
    *(
        accelerated(
            name,
            build,
            Inputs.images,
            "1x384x1248",
            "2x256x512",
            accepts=_fits_a_volume,
            stock_syncs=name == "IGEV",  # each lookup copies its offsets from the host
        )
        for name, build in _MATCHERS.items()
    ),
    accelerated(
        "NAFSSR-S",
        lambda: published.NAFSSR(width=64, blocks=32),
        _stacked,
        "1x94x311 1x270x480",
        "8x30x90",
        tiny=Shape(1, 8, 32),
    ),
    accelerated(
        "SC-NAFSSR-S",
        lambda: published.NAFSSR(width=64, blocks=32, consistency=True),
        _stacked,
        *_SUPER_RESOLUTION,
        stock_syncs=True,
        ours_syncs=True,  # the model cleans up its masks on the host
        tiny=Shape(1, 8, 32),
    ),
    accelerated(
        "NAFNet",
        published.NAFNet,
        lambda draw: draw.images(1),
        "1x720x1280",
        "8x256x256",
        "1x32x64",
        accepts=lambda shape, mode: shape.height % 4 == shape.width % 4 == 0,
        tiny=Shape(1, 32, 64),
    ),
    accelerated(
        "PSMNet",
        published.PSMNet,
        Inputs.images,
        "1x384x1248",
        "3x256x512",
        accepts=_fits_psmnet,
        tiny=Shape(2, 256, 256),
    ),
    accelerated(
        "iPASSR",
        published.IPASSR,
        Inputs.images,
        *_SUPER_RESOLUTION,
        "1x8x32",
        call=_told_the_mode,
        tiny=Shape(1, 8, 32),
    ),
]
