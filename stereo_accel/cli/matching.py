"""`disparity` and `depth`: maps from a pair of files or of folders."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import torch
from torch import Tensor
from typer import Option

from stereo_accel import io
from stereo_accel.cli import jobs, options
from stereo_accel.cli.jobs import Plan, Source, Targets
from stereo_accel.cli.outputs import check_suffix
from stereo_accel.inference import Matcher
from stereo_accel.inference.triangulation import calibration_for, choose_calibration
from stereo_accel.io.disparity import KITTI_SCALE, SUFFIXES
from stereo_accel.io.views import Pair

_DIMMED = 0.3
# The fraction of trusted pixels that may be negative in a map for KITTI's PNG, which has no sign.
_MAX_NEGATIVE = 0.02
# With a baseline this long, KITTI's PNG would end at 13 baselines, so the unit is not metres.
_MILLIMETRE_BASELINE = 20
_CALIBRATION_SUFFIXES = ".txt", ".yaml", ".yml", ".xml"


@dataclass(kw_only=True)
class MatchingJob(jobs.Job):
    min_disparity: options.MinDisparity = None
    max_disparity: options.MaxDisparity = None
    align: Annotated[
        bool, Option(help="Line up the views' rows, and refuse views that do not match.")
    ] = True
    format: Annotated[
        Literal["pfm", "png", "npy", "tif"] | None,
        Option(help="For a folder. png has 16 bits. [default: pfm]"),
    ] = None

    def matcher(self, plan: Plan, also_read: Iterable[Path] = ()) -> Matcher:
        ends = {"min_disparity": self.min_disparity, "max_disparity": self.max_disparity}
        return self.start(plan, Matcher, also_read, align=self.align, **ends)


@options.with_shared_options
def disparity(
    job: MatchingJob,
    output: Annotated[
        Path, Option("--output", "-o", help="A .pfm, .png, .npy or .tif file, or a folder.")
    ],
    view: Annotated[Literal["left", "right"], Option(help="The map's view.")] = "left",
    mask: Annotated[
        bool, Option("--mask", help="Also write a picture that is white where the map is trusted.")
    ] = False,
) -> None:
    """Estimate a pair's disparity with SLED-Net or PSMNet.

    Unless they are given, the limits of the search range are widened to cover each pair.
    """
    plan = _plan(job, output, view, {"masks": "{name}.mask.png"} if mask else {})
    matcher = job.matcher(plan)
    colours = _Colours(len(plan), job.min_disparity, job.max_disparity)

    def work(_: Source, pair: Pair, targets: Targets) -> str:
        found, _confidence, trusted, _range = matcher.estimate(pair, None, view)
        unsigned = targets[0].suffix.lower() == ".png"
        io.write_disparity(targets[0], _without_negatives(found, trusted) if unsigned else found)
        io.write_image(targets[1], colours.of(found, trusted) * torch.where(trusted, 1, _DIMMED))
        if mask:
            io.write_image(targets[2], trusted.float())
        return _written(targets, found, trusted, " px")

    jobs.run(plan, matcher, work)


@options.with_shared_options
def depth(
    job: MatchingJob,
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            help="A .pfm, .png, .npy or .tif file, a folder, or a .ply file for the points alone.",
        ),
    ],
    focal: Annotated[float | None, Option(help="The focal length, in pixels.")] = None,
    baseline: Annotated[
        float | None, Option(help="The distance between the cameras. The depth has its unit.")
    ] = None,
    offset: Annotated[
        float | None, Option(help="The right principal point's column minus the left's.")
    ] = None,
    centre: Annotated[
        tuple[float, float] | None,
        Option(
            "--centre",
            "--principal-point",
            metavar="X Y",
            help="The left principal point, in pixels. [default: the middle of the view]",
        ),
    ] = None,
    calibration: Annotated[
        Path | None,
        Option(
            "--calibration",
            "--calib",
            help="In place of those four: an OpenCV, ROS, KITTI, Middlebury or K.txt file, or a "
            "folder with one for each pair.",
        ),
    ] = None,
    calibration_size: Annotated[
        tuple[int, int] | None,
        Option(metavar="WIDTH HEIGHT", help="The size that was calibrated, for resized views."),
    ] = None,
    png_scale: Annotated[
        float | None,
        Option(
            help="A PNG stores the depth times this: 1000 gives millimetres from metres. "
            "[default: KITTI's 256, or 1 if the baseline is 20 or more, as in millimetres]"
        ),
    ] = None,
    ply: Annotated[bool, Option(help="Write the coloured point cloud beside the map.")] = True,
) -> None:
    """Estimate the left view's metric depth, and a coloured point cloud.

    Sky, blank walls and what only one camera sees get no depth.
    """
    chosen = choose_calibration(focal, baseline, offset, centre, calibration)
    points_only = output.suffix.lower() == ".ply" and not output.is_dir()
    if points_only:
        if job.left.is_dir() or job.format or not ply:
            raise ValueError(f"{output} is one pair's points: no folder, --format or --no-ply")
        plan: Plan = dict.fromkeys(job.pairs(), (output,))
    else:
        plan = _plan(job, output, "left", {"clouds": "{stem}.ply"} if ply else {})
    files = {source: _calibration_file(calibration, source) for source in plan if calibration}
    matcher = job.matcher(plan, files.values())
    colours = _Colours(len(plan), None, None)

    def work(source: Source, pair: Pair, targets: Targets) -> str:
        rig = calibration_for(pair, files.get(source, chosen), calibration_size)
        found, note = matcher.depth(pair, None, rig), ""
        if targets[0].suffix.lower() == ".png":
            usual = 1 if rig.baseline >= _MILLIMETRE_BASELINE else KITTI_SCALE
            scale = usual if png_scale is None else png_scale
            io.write_depth_png(targets[0], found, scale)
            note = f", stored times {scale:g}"
        elif not points_only:
            io.write_disparity(targets[0], found)
        if not points_only:
            io.write_image(targets[1], colours.of(1 / found, found.isfinite()))
        if ply:  # last, so that a refused map leaves no file that would block a second attempt
            io.write_point_cloud(targets[-1], found, pair.left[0], rig)
        return _written(targets, found, found.isfinite(), f" {rig.unit}".rstrip() + note)

    jobs.run(plan, matcher, work)


class _Colours:
    """One colour scale for all the previews of a run."""

    def __init__(self, count: int, low: float | None, high: float | None) -> None:
        self.many = count > 1
        self.low, self.high = (low, high) if self.many else (None, None)

    def of(self, values: Tensor, trusted: Tensor) -> Tensor:
        if trusted.any():
            low, high = (end.item() for end in values[trusted].aminmax())
            if self.many:  # later frames may show things that are nearer or farther
                low, high = min(low, 0), high + (high - min(low, 0)) / 2
            self.low = low if self.low is None else self.low
            self.high = high if self.high is None else self.high
        return io.colourise(values, self.low, self.high)


def _plan(job: MatchingJob, output: Path, view: str, extras: dict[str, str]) -> Plan:
    """Each pair's map, preview and `extras`. These go beside a single map, or in subfolders."""
    sources, kind = job.pairs(), job.format
    extras = {"previews": "{name}.preview.png"} | extras
    alone = not job.left.is_dir() and output.suffix and not output.is_dir()
    if alone:
        check_suffix(output, *(s for s in SUFFIXES if s.startswith(f".{kind or ''}")))
    else:
        jobs.check_folder(output)

    def targets(source: Source) -> Targets:
        path = output if alone else output / f"{source.stem(view)}.{kind or 'pfm'}"
        return path, *(
            path.parent / ("" if alone else folder) / name.format(name=path.name, stem=path.stem)
            for folder, name in extras.items()
        )

    return {source: targets(source) for source in sources}


def _calibration_file(given: Path, source: Source) -> Path:
    """KITTI keeps the calibration of `000007_10.png` in `000007.txt`. ROS has one folder."""
    if not given.exists():
        raise FileNotFoundError(f"{given} does not exist")
    if not given.is_dir():
        return given
    stems = dict.fromkeys([source.stem(), source.stem().rpartition("_")[0] or source.stem()])
    names = [stem + suffix for stem in stems for suffix in _CALIBRATION_SUFFIXES]
    for name in *names, "right.yaml":
        if (given / name).is_file():
            return given / name
    raise FileNotFoundError(f"{given} has no file named {' or '.join(stems)} for {source.left}")


def _without_negatives(found: Tensor, trusted: Tensor) -> Tensor:
    """Mark a few negative pixels as unknown. A mostly negative map is left for PNG to refuse."""
    negative = found < -0.5
    if (negative & trusted).sum() > _MAX_NEGATIVE * trusted.sum() or negative.all():
        return found
    return found.clamp(min=0).masked_fill_(negative, torch.nan)


def _written(targets: Targets, values: Tensor, trusted: Tensor, unit: str) -> str:
    summary = f"{trusted.float().mean():.0%} trusted"
    if trusted.any():
        low, high = values[trusted].aminmax()
        summary = f"{low:.4g} to {high:.4g}{unit}, {summary}"
    return " and ".join([f"{targets[0]} ({summary})", *map(str, targets[1:])])
