"""`evaluate` and `analyse`: a table on the terminal, and a JSON report."""

import json
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import stereo_accel
from stereo_accel import evaluation, io
from stereo_accel.cli import options
from stereo_accel.cli.outputs import check_outputs, check_suffix, unused_name
from stereo_accel.cli.printing import print_table, progress
from stereo_accel.data import LAYOUTS, Scene, Split, open_dataset, with_truth
from stereo_accel.data.degrade import Chroma
from stereo_accel.evaluation.disparity import DEFAULT_RANGE
from stereo_accel.evaluation.restoration import QUALITIES, Protocol
from stereo_accel.evaluation.tally import Report
from stereo_accel.inference import Enhancer, Matcher, Upscaler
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
Limit = Annotated[int | None, Option(min=1, help="Use at most this many scenes.")]
Output = Annotated[
    Path | None, Option("--output", "-o", help="The JSON report. [default: a new file here]")
]
Results = Annotated[
    Path | None,
    Option(metavar="FOLDER", help="Score the results that another program saved, not a model."),
]
SecondView = Annotated[
    bool, Option(help="Also run on two copies of the left view, to measure what the right adds.")
]
Lpips = Annotated[
    bool, Option("--lpips", help="Add LPIPS and SCORE. Downloads VGG-16 (550 MB) the first time.")
]
Vgg = Annotated[
    Path | None, Option(help="Add LPIPS and SCORE, with VGG-16 from this file or folder.")
]
ScoreWeights = Annotated[
    str | None, Option(help="The disparity model that SCORE uses. [default: bundled]")
]

_DECIMALS = {"PSNR": 2, "EPE": 3, "bpp": 3, "bad": 2, "D1": 2, "second": 3, "density": 2}


@app.command()
def upscale(
    data: Data = None,
    split: SplitOption = "test",
    limit: Limit = None,
    weights: options.Weights = None,
    model_class: options.ModelClass = None,
    results: Results = None,
    scale: options.Scale = None,
    protocol: Annotated[
        Protocol, Option(help="Both views, or the left one without its first 64 columns.")
    ] = "both",
    ensemble: options.Ensemble = False,
    second_view: SecondView = True,
    lpips: Lpips = False,
    vgg_weights: Vgg = None,
    score_weights: ScoreWeights = None,
    device: options.Device = None,
    precision: options.Precision = "auto",
    output: Output = None,
    overwrite: options.Overwrite = False,
) -> None:
    """PSNR, SSIM, LPIPS and SCORE of super-resolution, compared with bicubic."""
    output = _report_path(output, "evaluate-upscale", overwrite)
    scenes, source = _open(data, split, limit)
    upscaler = _saved(results, weights or model_class or ensemble, scale) or _runner(
        Upscaler, weights, model_class, device, precision, scale=scale, ensemble=ensemble
    )
    perceptual = _perceptual(device, lpips, vgg_weights, score_weights)
    extras: dict[str, Any] = {"perceptual": perceptual, "second_view": second_view}
    report = evaluation.evaluate_upscale(progress(scenes), upscaler, protocol=protocol, **extras)
    _finish(report, source, output)
    if not perceptual:
        print("For LPIPS and SCORE, add --lpips.")


@app.command()
def enhance(
    data: Data = None,
    split: SplitOption = "test",
    limit: Limit = None,
    weights: options.Weights = None,
    model_class: options.ModelClass = None,
    results: Results = None,
    quality: Annotated[
        list[int] | None,
        Option(min=1, max=100, help="A JPEG quality; may be repeated. [default: 30 40 50 60]"),
    ] = None,
    chroma: Annotated[Chroma, Option(help="JPEG's subsampling of colour.")] = "4:2:0",
    ensemble: options.Ensemble = False,
    second_view: SecondView = True,
    lpips: Lpips = False,
    vgg_weights: Vgg = None,
    score_weights: ScoreWeights = None,
    device: options.Device = None,
    precision: options.Precision = "auto",
    output: Output = None,
    overwrite: options.Overwrite = False,
) -> None:
    """PSNR and SSIM of JPEG enhancement, compared with JPEG, and the rate-distortion plot."""
    from stereo_accel.evaluation.plots import rate_distortion

    plot_suffix = ".rate-distortion.png"
    output = _report_path(output, "evaluate-enhance", overwrite, plot_suffix)
    scenes, source = _open(data, split, limit)
    enhancer = _saved(results, weights or model_class or ensemble) or _runner(
        Enhancer, weights, model_class, device, precision, ensemble=ensemble
    )
    perceptual = _perceptual(device, lpips, vgg_weights, score_weights)
    report = evaluation.evaluate_enhance(
        progress(scenes),
        enhancer,
        qualities=quality or QUALITIES,
        chroma=chroma,
        perceptual=perceptual,
        second_view=second_view,
    )
    _finish(report, source, output)
    with io.atomic_write(output.with_suffix(plot_suffix)) as temporary:
        rate_distortion(report).savefig(temporary)
    print(f"Wrote {output.with_suffix(plot_suffix)}")


@app.command()
def disparity(
    data: Data = None,
    split: SplitOption = "test",
    limit: Limit = None,
    weights: options.Weights = None,
    model_class: options.ModelClass = None,
    results: Results = None,
    truth_scale: Annotated[float | None, Option(help=options.TRUTH_SCALE_HELP)] = None,
    results_scale: Annotated[
        float | None, Option(help="The same for the files in --results: -1 for RAFT-Stereo's.")
    ] = None,
    min_disparity: options.MinDisparity = None,
    max_disparity: options.MaxDisparity = None,
    device: options.Device = None,
    precision: options.Precision = "auto",
    output: Output = None,
    overwrite: options.Overwrite = False,
) -> None:
    """EPE, bad-pixel rates and D1, compared with OpenCV's SGBM if OpenCV is installed."""
    output = _report_path(output, "evaluate-disparity", overwrite)
    if results_scale is not None and results is None:
        raise ValueError("--results-scale is for the files in --results")
    scenes, source = _open(data, split, limit, need_truth=True, truth_scale=truth_scale)
    ends = {"min_disparity": min_disparity, "max_disparity": max_disparity}
    matcher = _saved(results, weights or model_class, results_scale=results_scale) or _runner(
        Matcher, weights, model_class, device, precision, **ends
    )
    sgbm, layout = find_spec("cv2") is not None, options.layout_and_root(data or "")[0]
    report = evaluation.evaluate_disparity(
        progress(scenes),
        matcher,
        sgbm=sgbm,
        pooled=layout.startswith("kitti"),
        within_range=layout == "sceneflow",
        disparities=None if getattr(matcher, "range", None) else _range(**ends),
    )
    _finish(report, source, output)
    if not sgbm:
        print("For the SGBM baseline, install opencv-python-headless.")


def analyse(
    data: Data = None,
    split: SplitOption = "all",
    limit: Limit = None,
    patch: Annotated[int, Option(min=2, help="The patches' side, in pixels.")] = 64,
    output: Output = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Measure how alike patches are, within a view and across views."""
    output = _report_path(output, "analyse", overwrite)
    scenes, source = _open(data, split, limit)
    _finish(evaluation.analyse(progress(scenes), patch=patch), source, output)


def _report_path(output: Path | None, stem: str, overwrite: bool, *others: str) -> Path:
    output = output or unused_name(stem, ".json", *others)
    check_suffix(output, ".json")
    check_outputs([output, *map(output.with_suffix, others)], [], overwrite)
    return output


def _open(
    data: str | None, split: Split, limit: int | None, *, need_truth: bool = False, **more: Any
) -> tuple[Sequence[Scene], str]:
    if data is None:
        return [evaluation.motorcycle()], "Middlebury's Motorcycle, from scikit-image"
    scenes = open_dataset(*options.layout_and_root(data), split, **more)
    if need_truth:
        with suppress(ValueError):  # if no scene has truth, scoring the first one reports it
            scenes = with_truth(scenes)
    count = min(len(scenes), limit or len(scenes))
    return scenes[:count], f"{count} of the {len(scenes)} scenes of {data}, split {split}"


def _saved(
    results: Path | None, model_options: object, scale: int | None = None, **more: Any
) -> evaluation.SavedResults | None:
    if results and model_options:
        raise ValueError("--results runs no model, so it takes no --weights, --class or --ensemble")
    return evaluation.SavedResults(results, scale, **more) if results else None


def _runner(
    kind: Any,
    weights: str | None,
    name: str | None,
    device: str | None,
    precision: str,
    **more: Any,
) -> Any:
    model = options.model_or_weights(weights, name, device)
    runner = kind(model, device=device, precision=precision, **more)
    runner.source = weights or name or runner.source
    return runner


def _range(min_disparity: int | None, max_disparity: int | None) -> range:
    given = range(
        min_disparity or 0, DEFAULT_RANGE.stop if max_disparity is None else max_disparity
    )
    if not given:
        raise ValueError(f"max_disparity ({given.stop}) must exceed min_disparity ({given.start})")
    return given


def _perceptual(
    device: str | None, lpips: bool, vgg_weights: Path | None, score_weights: str | None
) -> evaluation.Perceptual | None:
    if not (lpips or vgg_weights or score_weights):
        return None
    # In fp32, because rounding noise between the two maps would count against the model.
    matcher = Matcher(score_weights, device=device, precision="fp32")
    return evaluation.Perceptual(load_lpips(vgg_weights).to(matcher.device), matcher)


def _finish(report: Report, source: str, output: Path) -> None:
    print(f"Data:     {source}")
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

    contents = {"stereo_accel": stereo_accel.__version__, "data": source} | report
    # JSON has no infinity, which is the PSNR of a perfect copy.
    finite = json.loads(json.dumps(contents), parse_constant=lambda _: None)
    with io.atomic_write(output) as temporary:
        temporary.write_text(json.dumps(finite, indent=2) + "\n")
    print(f"\nWrote {output}")


def _cell(scores: dict[str, Any], metric: str) -> str:
    return f"{scores[metric]:.{_DECIMALS.get(metric.split()[0], 4)}f}" if metric in scores else "-"
