"""`evaluate` and `analyse`: a table on the terminal, and a JSON report."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import stereo_accel
from stereo_accel import evaluation, io
from stereo_accel.cli import options
from stereo_accel.cli.outputs import checked_output
from stereo_accel.cli.printing import print_table
from stereo_accel.data import LAYOUTS, Scene, Split, open_dataset, with_truth
from stereo_accel.data.degrade import Chroma
from stereo_accel.evaluation.disparity import DEFAULT_RANGE
from stereo_accel.evaluation.restoration import QUALITIES, Protocol
from stereo_accel.evaluation.scores import Report
from stereo_accel.inference import Enhancer, Matcher, Upscaler
from stereo_accel.inference.tiling import progress
from stereo_accel.losses import load_lpips

app = Typer(help="Score a model and its baseline on a dataset.", no_args_is_help=True)

Data = Annotated[
    str | None,
    Argument(
        metavar="[DATA]",
        help="A folder that holds left/ and right/, or LAYOUT=FOLDER. "
        f"Layouts: {', '.join(LAYOUTS)}. [default: the Motorcycle scene]",
    ),
]
SplitOption = Annotated[Split, Option(help="Which of the dataset's scenes to use.")]

_DECIMALS = {"PSNR": 2, "EPE": 3, "bpp": 3, "bad": 2, "D1": 2, "second": 3, "density": 2}


@dataclass(kw_only=True)
class Scoring:
    """The options that choose the scenes, and the file for the report on them."""

    data: Data = None
    split: SplitOption = "all"
    limit: Annotated[int | None, Option(min=1, help="Use at most this many scenes.")] = None
    output: Annotated[
        Path | None, Option("--output", "-o", help="The JSON report. [default: a new file here]")
    ] = None
    overwrite: options.Overwrite = False

    def open(
        self, stem: str, *companions: str, need_truth: bool = False, scale: float | None = None
    ) -> Iterable[Scene]:
        """Choose the report's file, before any work is done, and return the scenes."""
        self.path = checked_output(self.output, self.overwrite, stem, ".json", *companions)
        if self.data is None:
            self.source = "Middlebury's Motorcycle, from scikit-image"
            return [evaluation.motorcycle()]
        scenes = open_dataset(*options.layout_and_root(self.data), self.split, truth_scale=scale)
        if need_truth:
            with suppress(ValueError):  # if no scene has truth, scoring the first one reports it
                scenes = with_truth(scenes)
        count = min(len(scenes), self.limit or len(scenes))
        self.source = f"{count} of the {len(scenes)} scenes of {self.data}, split {self.split}"
        return progress(scenes[:count], "pair")

    def finish(self, report: Report) -> None:
        print(f"Data:     {self.source}")
        _print_report(report)
        contents = {"stereo_accel": stereo_accel.__version__, "data": self.source} | report
        # JSON has no infinity, which is the PSNR of a perfect copy.
        finite = json.loads(json.dumps(contents), parse_constant=lambda _: None)
        with io.atomic_write(self.path) as temporary:
            temporary.write_text(json.dumps(finite, indent=2) + "\n")
        print(f"\nWrote {self.path}")


@dataclass(kw_only=True)
class ModelScoring(options.Model, Scoring):
    split: SplitOption = "test"
    results: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Score the results that another program saved, not a model."),
    ] = None

    def subject(self, kind: Any, results_scale: float | None = None, **more: Any) -> Any:
        """What is scored: the saved results, or else a runner of this `kind`."""
        if self.results is None:
            return self.runner(kind, **more)
        if self.weights or self.model_class or more.get("ensemble"):
            raise ValueError(
                "--results runs no model, so it takes no --weights, --class or --ensemble"
            )
        return evaluation.SavedResults(self.results, more.get("scale"), results_scale=results_scale)


@dataclass(kw_only=True)
class RestorerScoring(ModelScoring):
    ensemble: options.Ensemble = False
    second_view: Annotated[
        bool, Option(help="Also run on two copies of the left view, to see what the right adds.")
    ] = True
    lpips: Annotated[
        bool, Option("--lpips", help="Add LPIPS and SCORE. Downloads VGG-16 (550 MB) once.")
    ] = False
    vgg_weights: Annotated[
        Path | None, Option(help="Add LPIPS and SCORE, with VGG-16 from this file or folder.")
    ] = None
    score_weights: Annotated[
        str | None, Option(help="The disparity model that SCORE uses. [default: bundled]")
    ] = None

    def extras(self) -> dict[str, Any]:
        """The arguments that add scores to PSNR and SSIM."""
        extras: dict[str, Any] = {"second_view": self.second_view}
        if self.lpips or self.vgg_weights or self.score_weights:
            # In fp32, because rounding noise between the two maps would count against the model.
            matcher = Matcher(self.score_weights, device=self.device, precision="fp32")
            lpips = load_lpips(self.vgg_weights).to(matcher.device)
            extras["perceptual"] = evaluation.Perceptual(lpips, matcher)
        return extras


@app.command()
@options.with_shared_options
def upscale(
    run: RestorerScoring,
    scale: options.Scale = None,
    protocol: Annotated[
        Protocol, Option(help="Both views, or the left one without its first 64 columns.")
    ] = "both",
) -> None:
    """PSNR, SSIM, LPIPS and SCORE of super-resolution, compared with bicubic."""
    scenes = run.open("evaluate-upscale")
    upscaler, extras = run.subject(Upscaler, scale=scale, ensemble=run.ensemble), run.extras()
    run.finish(evaluation.evaluate_upscale(scenes, upscaler, protocol=protocol, **extras))
    if "perceptual" not in extras:
        print("For LPIPS and SCORE, add --lpips.")


@app.command()
@options.with_shared_options
def enhance(
    run: RestorerScoring,
    quality: Annotated[
        list[int] | None,
        Option(min=1, max=100, help="A JPEG quality; may be repeated. [default: 30 40 50 60]"),
    ] = None,
    chroma: Annotated[Chroma, Option(help="JPEG's subsampling of colour.")] = "4:2:0",
) -> None:
    """PSNR and SSIM of JPEG enhancement, compared with JPEG, and the rate-distortion plot."""
    from stereo_accel.evaluation.plots import rate_distortion

    plot_suffix = ".rate-distortion.png"
    scenes = run.open("evaluate-enhance", plot_suffix)
    enhancer = run.subject(Enhancer, ensemble=run.ensemble)
    report = evaluation.evaluate_enhance(
        scenes, enhancer, qualities=quality or QUALITIES, chroma=chroma, **run.extras()
    )
    run.finish(report)
    with io.atomic_write(run.path.with_suffix(plot_suffix)) as temporary:
        rate_distortion(report).savefig(temporary)
    print(f"Wrote {run.path.with_suffix(plot_suffix)}")


@app.command()
@options.with_shared_options
def disparity(
    run: ModelScoring,
    truth_scale: Annotated[float | None, Option(help=options.TRUTH_SCALE_HELP)] = None,
    results_scale: Annotated[
        float | None, Option(help="The same for the files in --results: -1 for RAFT-Stereo's.")
    ] = None,
    min_disparity: options.MinDisparity = None,
    max_disparity: options.MaxDisparity = None,
) -> None:
    """EPE, bad-pixel rates and D1, compared with OpenCV's SGBM if OpenCV is installed."""
    if results_scale is not None and run.results is None:
        raise ValueError("--results-scale is for the files in --results")
    scenes = run.open("evaluate-disparity", need_truth=True, scale=truth_scale)
    ends = {"min_disparity": min_disparity, "max_disparity": max_disparity}
    matcher = run.subject(Matcher, results_scale, **ends)
    sgbm, layout = find_spec("cv2") is not None, options.layout_and_root(run.data or "")[0]
    report = evaluation.evaluate_disparity(
        scenes,
        matcher,
        sgbm=sgbm,
        pooled=layout.startswith("kitti"),
        within_range=layout == "sceneflow",
        disparities=None if getattr(matcher, "range", None) else _range(**ends),
    )
    run.finish(report)
    if not sgbm:
        print("For the SGBM baseline, install opencv-python-headless.")


@options.with_shared_options
def analyse(
    run: Scoring, patch: Annotated[int, Option(min=2, help="The patches' side, in pixels.")] = 64
) -> None:
    """Measure how similar patches are, within a view and across views."""
    run.finish(evaluation.analyse(run.open("analyse"), patch=patch))


def _range(min_disparity: int | None, max_disparity: int | None) -> range:
    stop = DEFAULT_RANGE.stop if max_disparity is None else max_disparity
    if not (given := range(min_disparity or 0, stop)):
        raise ValueError(f"max_disparity ({given.stop}) must exceed min_disparity ({given.start})")
    return given


def _print_report(report: Report) -> None:
    model = report.get("model", {})
    if "results" in model:
        print(f"Results:  {model['results']}")
    elif model:
        run = "{architecture}, {precision} on {device}" + ", ensemble" * model.get("ensemble", 0)
        print(f"Model:    {model['weights']} ({run.format(**model)})")
    print(f"Protocol: {report['protocol']}\n")
    results = report["results"]
    columns = list(dict.fromkeys(metric for scores in results.values() for metric in scores))
    rows = [[row, *(_cell(scores, name) for name in columns)] for row, scores in results.items()]
    print_table([["", *columns], *rows])


def _cell(scores: dict[str, Any], metric: str) -> str:
    return f"{scores[metric]:.{_DECIMALS.get(metric.split()[0], 4)}f}" if metric in scores else "-"
