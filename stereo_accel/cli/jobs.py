"""What the commands that run a model share: finding the pairs, and working through them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, Exit, Option

from stereo_accel.cli import options
from stereo_accel.cli.outputs import check_outputs
from stereo_accel.cli.printing import is_user_error, print_error
from stereo_accel.inference.running import Runner
from stereo_accel.inference.tiling import progress
from stereo_accel.io import disparity, folders
from stereo_accel.io.images import peak_sample
from stereo_accel.io.views import Pair
from stereo_accel.serialisation.loading import locate

Left = Annotated[
    Path,
    Argument(
        metavar="LEFT",
        help="The left view, or a folder of them. Alone: an MPO or side-by-side file, a folder of "
        "those, or a folder of left and right views.",
    ),
]
Right = Annotated[
    Path | None,
    Argument(metavar="[RIGHT]", help="The right view, or a folder of them with matching names."),
]
Bits = Annotated[
    int | None,
    Option(
        min=1,
        max=32,
        help="The data's bit depth, such as 12 in 16-bit files. [default: as the files declare, or "
        "else the smallest that holds their values]",
    ),
]


class Source(NamedTuple):
    """A pair's two files, or the one that holds both views."""

    left: Path
    right: Path | None

    def stem(self, view: str = "left") -> str:
        return (self.right if view == "right" and self.right else self.left).stem


Targets = tuple[Path, ...]
Plan = dict[Source, Targets]


@dataclass(kw_only=True)
class Job(options.Model):
    left: Left
    right: Right = None
    bits: Bits = None
    overwrite: options.Overwrite = False

    def pairs(self) -> list[Source]:
        left, right = self.left, self.right
        for path in (left, right):
            if path and not path.exists():
                raise FileNotFoundError(f"{path} does not exist")
        if right and left.is_dir() != right.is_dir():
            raise ValueError(
                f"{left} and {right} must be two files or two folders, not one of each"
            )
        if not left.is_dir():
            return [Source(left, right)]
        pairs = folders.pair_folders(left, right) if right else folders.pair_within(left)
        return [Source(*pair) for pair in pairs]

    def start(self, plan: Plan, kind: Any, also_read: Iterable[Path] = (), **more: Any) -> Any:
        """The runner, unless a result would replace an input or an earlier result."""
        outputs = [path for targets in plan.values() for path in targets]
        weights = [] if self.weights is None else [locate(self.weights)]
        check_outputs(outputs, [*_inputs(plan), *weights, *also_read], self.overwrite)
        return self.runner(kind, bits=self.bits, **more)


def check_folder(output: Path) -> None:
    suffixes = {*folders.IMAGE_SUFFIXES, *disparity.SUFFIXES}
    if output.suffix.lower() in suffixes and not output.is_dir():
        raise ValueError(f"-o must be a folder, since there are several results; got {output}")


def _inputs(jobs: Iterable[Source]) -> list[Path]:
    return [path for source in jobs for path in source if path]


def run(jobs: Plan, runner: Runner, work: Callable[[Source, Pair, Targets], str]) -> None:
    """`work` returns a description of what it wrote. After a bad pair, the rest are still done."""
    # If each frame's bit depth were inferred by itself, a dark frame would get another scale.
    peak = peak_sample(_inputs(jobs)) if len(jobs) > 1 and runner.bits is None else 0
    written = []
    for source in progress(list(jobs), "pair"):
        try:
            written.append(work(source, runner.open(*source, peak), jobs[source]))
        except Exception as error:
            if not is_user_error(error):
                raise
            print_error(error, list(map(str, _inputs([source]))) if len(jobs) > 1 else [])
    if len(jobs) > 1:
        last = f", the last as {written[-1]}" if written else ""
        print(f"Wrote {len(written)} of {len(jobs)} pairs' results{last}")
    elif written:
        print(f"Wrote {written[0]}")
    if len(written) < len(jobs):
        raise Exit(1)
