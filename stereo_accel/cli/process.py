"""`upscale` and `enhance`: a model run on a pair of files or of folders."""

from pathlib import Path
from typing import Annotated

from typer import Option

from stereo_accel.cli import jobs, options
from stereo_accel.cli.jobs import Left, Right, Source, Targets
from stereo_accel.cli.printing import showing_notes
from stereo_accel.inference import Enhancer, Upscaler
from stereo_accel.inference.restoring import Restorer
from stereo_accel.inference.views import Pair
from stereo_accel.io.images import lossless_suffix

Folder = Annotated[Path, Option("--output", "-o", help="The folder for the results.")]


def upscale(
    left: Left,
    right: Right = None,
    *,
    output: Folder,
    weights: options.Weights = None,
    model_class: options.ModelClass = None,
    scale: options.Scale = None,
    ensemble: options.Ensemble = False,
    bits: options.Bits = None,
    device: options.Device = None,
    precision: options.Precision = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Upscale both views with NAFSSR."""
    plan = _plan(left, right, output)
    jobs.check(plan, weights, overwrite)
    model = options.model_or_weights(weights, model_class, device)
    upscaler = Upscaler(
        model, scale=scale, ensemble=ensemble, device=device, precision=precision, bits=bits
    )
    _restore(upscaler, plan)


def enhance(
    left: Left,
    right: Right = None,
    *,
    output: Folder,
    weights: options.Weights = None,
    model_class: options.ModelClass = None,
    ensemble: options.Ensemble = False,
    bits: options.Bits = None,
    device: options.Device = None,
    precision: options.Precision = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Reduce JPEG artefacts in both views with MarsSQE. A view that has none is copied."""
    plan = _plan(left, right, output)
    jobs.check(plan, weights, overwrite)
    model = options.model_or_weights(weights, model_class, device)
    enhancer = Enhancer(model, ensemble=ensemble, device=device, precision=precision, bits=bits)
    with showing_notes():
        _restore(enhancer, plan)


def _plan(left: Path, right: Path | None, output: Path) -> dict[Source, Targets]:
    sources = jobs.find_pairs(left, right)
    jobs.check_folder(output)
    apart = left.is_dir() or right is None or left.stem.casefold() == right.stem.casefold()
    lefts, rights = (output / "left", output / "right") if apart else (output, output)
    return {
        source: (lefts / _name(source.left), rights / _name(source.right or source.left))
        for source in sources
    }


def _name(view: Path) -> str:
    try:
        return view.stem + lossless_suffix(view)
    except (ValueError, OSError):  # reported when its pair is read, so the other pairs still run
        return f"{view.stem}.png"


def _restore(restorer: Restorer, plan: dict[Source, Targets]) -> None:
    def work(_: Source, pair: Pair, targets: Targets) -> str:
        restorer.write(pair, targets)
        return f"{targets[0]} and {targets[1]}"

    jobs.run(plan, restorer, work)
