"""`upscale` and `enhance`: a model run on a pair of files or of folders."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from stereo_accel.cli import jobs, options
from stereo_accel.cli.jobs import Job, Source, Targets
from stereo_accel.cli.printing import showing_notes
from stereo_accel.inference import Enhancer, Upscaler
from stereo_accel.io.decoding import frames
from stereo_accel.io.views import Pair

Folder = Annotated[Path, Option("--output", "-o", help="The folder for the results.")]


@options.with_shared_options
def upscale(
    job: Job, output: Folder, scale: options.Scale = None, ensemble: options.Ensemble = False
) -> None:
    """Upscale both views with NAFSSR."""
    _restore(job, output, Upscaler, scale=scale, ensemble=ensemble)


@options.with_shared_options
def enhance(job: Job, output: Folder, ensemble: options.Ensemble = False) -> None:
    """Reduce JPEG artefacts in both views with MarsSQE. A view that has none is copied."""
    with showing_notes():
        _restore(job, output, Enhancer, ensemble=ensemble)


def _restore(job: Job, output: Path, kind: Any, **settings: Any) -> None:
    sources, left, right = job.pairs(), job.left, job.right
    jobs.check_folder(output)
    apart = left.is_dir() or right is None or left.stem.casefold() == right.stem.casefold()
    lefts, rights = (output / "left", output / "right") if apart else (output, output)
    plan: jobs.Plan = {
        source: (lefts / _name(source.left), rights / _name(source.right or source.left))
        for source in sources
    }
    restorer = job.start(plan, kind, **settings)

    def work(_: Source, pair: Pair, targets: Targets) -> str:
        restorer.write(pair, targets)
        return f"{targets[0]} and {targets[1]}"

    jobs.run(plan, restorer, work)


def _name(view: Path) -> str:
    """The result's name, in a lossless format that can hold samples like the view's."""
    # A bad file is reported when its pair is read, so the other pairs still run.
    with suppress(ValueError, OSError), frames(view) as found:
        if found[0].dtype not in ("uint8", "uint16"):
            return f"{view.stem}.tif"
    return f"{view.stem}.png"
