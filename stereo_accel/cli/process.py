"""`upscale`, `disparity` and `enhance`: a model run on a pair of files or of folders."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from stereo_accel import io
from stereo_accel.cli import options
from stereo_accel.cli.outputs import check_outputs, check_suffix, weights_files
from stereo_accel.cli.printing import USER_ERRORS, print_error, progress
from stereo_accel.inference import Enhancer, Matcher, Upscaler
from stereo_accel.inference.restoring import Restorer
from stereo_accel.io.disparity import SUFFIXES
from stereo_accel.io.folders import IMAGE_SUFFIXES

Left = Annotated[Path, Argument(metavar="LEFT", help="The left view, or a folder of left views.")]
Right = Annotated[
    Path, Argument(metavar="RIGHT", help="The right view, or a folder of them with the same names.")
]
Folder = Annotated[Path, Option("--output", "-o", help="The folder for the PNG files.")]
Pair = tuple[Path, Path]


def upscale(
    left: Left,
    right: Right,
    output: Folder,
    weights: options.Weights = None,
    scale: options.Scale = None,
    ensemble: options.Ensemble = False,
    device: options.Device = None,
    precision: options.Precision = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Upscale both views with NAFSSR."""
    jobs = _plan_images(left, right, output)
    _check(jobs, weights, overwrite)
    upscaler = Upscaler(weights, scale=scale, ensemble=ensemble, device=device, precision=precision)
    _restore(upscaler, jobs)


def enhance(
    left: Left,
    right: Right,
    output: Folder,
    weights: options.Weights = None,
    ensemble: options.Ensemble = False,
    device: options.Device = None,
    precision: options.Precision = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Reduce JPEG artefacts in both views with MarsSQE."""
    jobs = _plan_images(left, right, output)
    _check(jobs, weights, overwrite)
    _restore(Enhancer(weights, ensemble=ensemble, device=device, precision=precision), jobs)


def disparity(
    left: Left,
    right: Right,
    output: Annotated[
        Path, Option("--output", "-o", help="A .pfm or KITTI .png file for one map, or a folder.")
    ],
    weights: options.Weights = None,
    min_disparity: options.MinDisparity = None,
    max_disparity: options.MaxDisparity = None,
    view: Annotated[Literal["left", "right"], Option(help="Whose disparity to find.")] = "left",
    kind: Annotated[
        Literal["pfm", "png"] | None, Option("--format", help="For a folder. [default: pfm]")
    ] = None,
    device: options.Device = None,
    precision: options.Precision = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Estimate a rectified pair's disparity with SLED-Net or PSMNet.

    With no --weights and no range, the range grows to cover each pair.
    """
    jobs = _plan_maps(left, right, output, view, kind)
    _check(jobs, weights, overwrite)
    matcher = Matcher(
        weights,
        min_disparity=min_disparity,
        max_disparity=max_disparity,
        device=device,
        precision=precision,
    )

    def work(pair: Pair, targets: Pair) -> str:
        result = matcher(*pair, view)
        io.write_disparity(targets[0], result)
        io.write_image(targets[1], io.colourise(result))
        return f"{targets[0]} ({result.min():.1f} to {result.max():.1f} px) and {targets[1]}"

    _run(jobs, work)


def _pairs(left: Path, right: Path) -> list[Pair]:
    for path in (left, right):
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
    if left.is_dir() != right.is_dir():
        raise ValueError(f"{left} and {right} must be two files or two folders, not one of each")
    return io.pair_folders(left, right) if left.is_dir() else [(left, right)]


def _check_folder(output: Path) -> None:
    if output.suffix.lower() in {*IMAGE_SUFFIXES, *SUFFIXES} and not output.is_dir():
        raise ValueError(f"-o must be a folder, since there are several results; got {output}")


def _plan_images(left: Path, right: Path, output: Path) -> dict[Pair, Pair]:
    pairs = _pairs(left, right)
    _check_folder(output)
    apart = left.is_dir() or left.stem.casefold() == right.stem.casefold()
    lefts, rights = (output / "left", output / "right") if apart else (output, output)
    return {pair: (lefts / f"{pair[0].stem}.png", rights / f"{pair[1].stem}.png") for pair in pairs}


def _plan_maps(
    left: Path, right: Path, output: Path, view: str, kind: str | None
) -> dict[Pair, Pair]:
    pairs = _pairs(left, right)
    if not left.is_dir() and output.suffix and not output.is_dir():
        check_suffix(output, *([f".{kind}"] if kind else SUFFIXES))
        return {pairs[0]: (output, output.with_name(f"{output.name}.preview.png"))}
    _check_folder(output)
    names = {pair: f"{pair[view == 'right'].stem}.{kind or 'pfm'}" for pair in pairs}
    return {
        pair: (output / name, output / "previews" / f"{name}.preview.png")
        for pair, name in names.items()
    }


def _check(jobs: dict[Pair, Pair], weights: str | None, overwrite: bool) -> None:
    inputs = [path for pair in jobs for path in pair] + weights_files(weights)
    check_outputs([path for targets in jobs.values() for path in targets], inputs, overwrite)


def _restore(restorer: Restorer, jobs: dict[Pair, Pair]) -> None:
    def work(pair: Pair, targets: Pair) -> str:
        for target, image in zip(targets, restorer(*pair), strict=True):
            io.write_image(target, image)
        return f"{targets[0]} and {targets[1]}"

    _run(jobs, work)


def _run(jobs: dict[Pair, Pair], work: Callable[[Pair, Pair], str]) -> None:
    """One bad pair is reported, and does not cost the rest of a folder its results."""
    written = []
    for pair in progress(list(jobs)):
        try:
            written.append(work(pair, jobs[pair]))
        except USER_ERRORS as error:
            print_error(error)
    if len(jobs) > 1:
        last = f", the last as {written[-1]}" if written else ""
        print(f"Wrote {len(written)} of {len(jobs)} pairs' results{last}")
    elif written:
        print(f"Wrote {written[0]}")
    if len(written) < len(jobs):
        raise Exit(1)
