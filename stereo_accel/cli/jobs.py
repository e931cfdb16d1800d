"""What the commands that run a model share: finding the pairs, and working through them."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument, Exit

from stereo_accel.cli.outputs import check_outputs, weights_files
from stereo_accel.cli.printing import is_users_error, print_error, progress
from stereo_accel.inference.running import Runner
from stereo_accel.inference.views import Pair
from stereo_accel.io import disparity, folders
from stereo_accel.io.images import peak_sample

Left = Annotated[
    Path,
    Argument(
        metavar="LEFT",
        help="The left view, or a folder of them. Alone: an MPO or side-by-side file, a folder of "
        "those, or a folder of both eyes' views.",
    ),
]
Right = Annotated[
    Path | None,
    Argument(metavar="[RIGHT]", help="The right view, or a folder of them with matching names."),
]


class Source(NamedTuple):
    """A pair's two files, or the one that holds both views."""

    left: Path
    right: Path | None

    def stem(self, view: str = "left") -> str:
        return (self.right if view == "right" and self.right else self.left).stem


Targets = tuple[Path, ...]


def find_pairs(left: Path, right: Path | None) -> list[Source]:
    for path in (left, right):
        if path and not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
    if right and left.is_dir() != right.is_dir():
        raise ValueError(f"{left} and {right} must be two files or two folders, not one of each")
    if not left.is_dir():
        return [Source(left, right)]
    pairs = folders.pair_folders(left, right) if right else folders.pair_within(left)
    return [Source(*pair) for pair in pairs]


def check_folder(output: Path) -> None:
    suffixes = {*folders.IMAGE_SUFFIXES, *disparity.SUFFIXES}
    if output.suffix.lower() in suffixes and not output.is_dir():
        raise ValueError(f"-o must be a folder, since there are several results; got {output}")


def _inputs(jobs: Iterable[Source]) -> list[Path]:
    return [path for source in jobs for path in source if path]


def check(
    jobs: dict[Source, Targets],
    weights: str | None,
    overwrite: bool,
    also_read: Iterable[Path] = (),
) -> None:
    """Refuse, before any work, results that would replace an input or an earlier result."""
    outputs = [path for targets in jobs.values() for path in targets]
    check_outputs(outputs, [*_inputs(jobs), *weights_files(weights), *also_read], overwrite)


def run(
    jobs: dict[Source, Targets], runner: Runner, work: Callable[[Source, Pair, Targets], str]
) -> None:
    """`work` returns a description of what it wrote. After a bad pair, the rest are still done."""
    # If each frame's bit depth were inferred by itself, a dark frame would get another scale.
    peak = peak_sample(_inputs(jobs)) if len(jobs) > 1 and runner.bits is None else 0
    written = []
    for source in progress(list(jobs)):
        try:
            written.append(work(source, runner.open(*source, peak), jobs[source]))
        except Exception as error:
            if not is_users_error(error):
                raise
            print_error(error, list(map(str, _inputs([source]))) if len(jobs) > 1 else [])
    if len(jobs) > 1:
        last = f", the last as {written[-1]}" if written else ""
        print(f"Wrote {len(written)} of {len(jobs)} pairs' results{last}")
    elif written:
        print(f"Wrote {written[0]}")
    if len(written) < len(jobs):
        raise Exit(1)
