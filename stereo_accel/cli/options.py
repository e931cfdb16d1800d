"""Options that several commands share."""

import warnings
from pathlib import Path
from typing import Annotated

from torch import nn
from typer import Option

from stereo_accel.cli.user_code import build_model
from stereo_accel.data import LAYOUTS
from stereo_accel.inference import precision
from stereo_accel.inference.running import choose_device
from stereo_accel.serialisation import load

Weights = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="A weights file, a training run's folder, or the name of bundled weights. "
        "[default: bundled]",
    ),
]
ModelClass = Annotated[
    str | None,
    Option(
        "--class",
        metavar="FILE.py:NAME",
        help="Your own model's class, or a function that builds it, such as net.py:Net or "
        "'package.module:Net(192, groups=8)'. This runs that code.",
    ),
]
Device = Annotated[
    str | None, Option(help="Such as cpu, cuda or cuda:1. [default: the GPU, if there is one]")
]
Precision = Annotated[precision.Precision, Option(help="auto is bf16 on a GPU and fp32 elsewhere.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace earlier results. Inputs are never replaced.")
]
Scale = Annotated[
    int | None, Option(help="2 or 4 with the bundled weights. [default: 4, or that of --weights]")
]
Ensemble = Annotated[
    bool, Option("--ensemble", help="Average four flips: higher PSNR, worse LPIPS, 4x the time.")
]
Bits = Annotated[
    int | None,
    Option(
        min=1,
        max=32,
        help="The data's bit depth, such as 12 in 16-bit files. [default: as the files declare, or "
        "else the least that holds their values]",
    ),
]
MinDisparity = Annotated[
    int | None, Option(help="The smallest disparity to search, in pixels. May be negative.")
]
MaxDisparity = Annotated[int | None, Option(help="Search up to this disparity, in pixels.")]
TRUTH_SCALE_HELP = (
    "What the stored true disparity is divided by: 100 for InStereo2K's PNGs, or -1 if it is "
    "negated. [default: 256 for a 16-bit PNG, 1 for floats]"
)


def model_or_weights(
    weights: str | None, model_class: str | None, device: str | None
) -> nn.Module | str | None:
    """The model that `--class` names, holding `weights` and on `device`, or else `weights`."""
    if model_class is None:
        return weights
    model = build_model(model_class)
    if weights is not None:
        load(weights, into=model)
    elif model.state_dict():
        warnings.warn(f"no weights were given, so {model_class} runs as it was built", stacklevel=1)
    return model.to(choose_device(device))


def layout_and_root(data: str) -> tuple[str, str | None]:
    """Split a `LAYOUT=FOLDER` argument. A bare folder has the `folder` layout."""
    layout, equals, root = data.partition("=")
    if Path(data).is_dir() or not (equals or layout in LAYOUTS):
        return "folder", data
    return layout, root or None
