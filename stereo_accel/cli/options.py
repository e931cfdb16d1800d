"""Options that several commands share."""

import functools
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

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
MinDisparity = Annotated[
    int | None, Option(help="The smallest disparity to search, in pixels. May be negative.")
]
MaxDisparity = Annotated[int | None, Option(help="Search up to this disparity, in pixels.")]
TRUTH_SCALE_HELP = (
    "What the stored true disparity is divided by: 100 for InStereo2K's PNGs, or -1 if it is "
    "negated. [default: 256 for a 16-bit PNG, 1 for floats]"
)


@dataclass(kw_only=True)
class Model:
    """The options that choose a model, and where it runs."""

    weights: Weights = None
    model_class: ModelClass = None
    device: Device = None
    precision: Precision = "auto"

    def runner(self, kind: Any, **options: Any) -> Any:
        """An `Upscaler`, `Enhancer` or `Matcher`, as `kind` says."""
        model: Any = self.weights
        if name := self.model_class:
            model = build_model(name)
            if self.weights is not None:
                load(self.weights, into=model)
            elif model.state_dict():
                warnings.warn(
                    f"no weights were given, so {name} runs as it was built", stacklevel=1
                )
            model.to(choose_device(self.device))
        runner = kind(model, device=self.device, precision=self.precision, **options)
        runner.source = self.weights or name or runner.source
        return runner


def with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of the command's first parameter, a dataclass, as options."""
    first, *own = inspect.signature(command).parameters.values()
    shared = inspect.signature(first.annotation).parameters

    @functools.wraps(command)
    def flat(**given: Any) -> None:
        command(first.annotation(**{name: given.pop(name) for name in shared}), **given)

    flat.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    return flat


def layout_and_root(data: str) -> tuple[str, str | None]:
    """Split a `LAYOUT=FOLDER` argument. A bare folder has the `folder` layout."""
    layout, equals, root = data.partition("=")
    if Path(data).is_dir() or not (equals or layout in LAYOUTS):
        return "folder", data
    return layout, root or None
