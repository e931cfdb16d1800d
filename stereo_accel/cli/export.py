"""`export`: a model as an ONNX file."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from stereo_accel.cli import options
from stereo_accel.cli.outputs import check_outputs, check_suffix
from stereo_accel.cli.user_code import build_model
from stereo_accel.serialisation import BUNDLED, load
from stereo_accel.serialisation.loading import locate
from stereo_accel.serialisation.onnx_export import export as write_onnx


def export(
    weights: Annotated[
        str, Argument(metavar="WEIGHTS", help=f"A weights file, or one of {', '.join(BUNDLED)}.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="The .onnx file.")],
    model_class: options.ModelClass = None,
    size: Annotated[
        tuple[int, int] | None, Option(help="A fixed height and width. [default: any size]")
    ] = None,
    min_disparity: options.MinDisparity = None,
    max_disparity: options.MaxDisparity = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a model as ONNX, and check it in ONNX Runtime."""
    check_suffix(output, ".onnx")
    check_outputs([output], [locate(weights)], overwrite)
    given: dict[str, Any] = {"min_disparity": min_disparity, "max_disparity": max_disparity}
    settings = {name: value for name, value in given.items() if value is not None}
    if model_class and settings:
        raise ValueError("a model from --class has its own range: give that in its arguments")
    model = load(weights, into=build_model(model_class) if model_class else None, **settings)
    for (batch, height, width), gap in write_onnx(model, output, size=size).items():
        print(f"Batch {batch} at {width}x{height}: ONNX Runtime is within {gap:.1e} of PyTorch")
    print(f"Wrote {output}")
