"""Scores super-resolution against bicubic, and enhancement against JPEG."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from stereo_accel import metrics
from stereo_accel.data import Scene, degrade
from stereo_accel.evaluation.disparity import DEFAULT_RANGE
from stereo_accel.evaluation.saved import SavedResults
from stereo_accel.evaluation.scores import Report, ScoreTable
from stereo_accel.inference import Enhancer, Matcher, Upscaler
from stereo_accel.inference.restoring import Restorer

Protocol = Literal["both", "left"]
PROTOCOLS = {
    "both": "RGB, 8 bits, mean of both views",
    "left": "RGB, 8 bits, left view without its first 64 columns",
}
QUALITIES = (30, 40, 50, 60)
_SKIPPED_COLUMNS = 64
_GAIN = "second view"


@dataclass(frozen=True)
class Perceptual:
    """The networks that compute LPIPS and SCORE, on one device.

    Args:
        lpips: What `sa.losses.load_lpips` returns.
        matcher: The disparity model whose maps SCORE compares.
    """

    lpips: nn.Module
    matcher: Matcher

    @torch.no_grad()
    def add_scores(self, table: ScoreTable, outputs: dict[str, Tensor], truth: Tensor) -> None:
        """Add LPIPS and SCORE to each row of `outputs`, whose pairs are `[2, 3, H, W]`."""
        true_map = self._match(truth)
        for row, output in outputs.items():
            views = torch.stack([output, truth], 1).to(self.matcher.device)
            distances = torch.cat([self.lpips(*view.split(1)) for view in views])
            score = metrics.score(distances, self._match(output), true_map)
            table.add(row, {"LPIPS": distances.mean(), "SCORE": score})

    @property
    def levels(self) -> range:
        """The disparities that are searched."""
        return self.matcher.range or DEFAULT_RANGE

    def _match(self, pair: Tensor) -> Tensor:
        return self.matcher.match(*self.matcher.prepare(pair[0], pair[1]), self.levels)


def evaluate_upscale(
    scenes: Iterable[Scene],
    upscaler: Upscaler | nn.Module | SavedResults,
    *,
    protocol: Protocol = "both",
    perceptual: Perceptual | None = None,
    second_view: bool = True,
) -> Report:
    """Downscale each scene as MATLAB does, upscale it again, and compare that with bicubic.

    Args:
        scenes: The true pairs.
        upscaler: An `Upscaler`, any module that it accepts, or saved results with their scale.
        protocol: Score "both" views, or the "left" one without its first 64 columns.
        perceptual: Adds LPIPS and SCORE.
        second_view: Adds how much PSNR the left view loses if the right view is replaced by a copy
            of it. The model then runs twice.

    Returns:
        The protocol, the model, and each score under `["results"][row]` and by scene.

    Example:
        >>> scene = sa.data.Scene("noise", *torch.rand(2, 3, 16, 16))
        >>> model = sa.models.NAFSSR(scale=2, width=8, blocks=1)
        >>> list(sa.evaluation.evaluate_upscale([scene], model)["results"])
        ['bicubic', 'model']
    """
    if protocol not in PROTOCOLS:
        raise ValueError(f"protocol must be one of {list(PROTOCOLS)}, got {protocol!r}")
    source = Upscaler(upscaler) if isinstance(upscaler, nn.Module) else upscaler
    if source.scale is None:
        raise ValueError("saved results of super-resolution need their scale")
    table, scale = ScoreTable(), source.scale
    for scene in scenes:
        with table.scoring(scene):
            truth = degrade.crop_to_multiple(_rounded((scene.left, scene.right)), scale)
            small = degrade.downscale(truth, scale)
            bicubic = degrade.upscale_bicubic(small, scale)
            output, gain = _restore(source, scene, small, truth, protocol, second_view)
            table.add("bicubic", _fidelity(bicubic, truth, protocol) | dict.fromkeys(gain, 0))
            table.add("model", _fidelity(output, truth, protocol) | gain)
            if perceptual:
                perceptual.add_scores(table, {"bicubic": bicubic, "model": output}, truth)
    return _report(table, "upscale", source, f"x{scale} from MATLAB bicubic", protocol, perceptual)


def evaluate_enhance(
    scenes: Iterable[Scene],
    enhancer: Enhancer | nn.Module | SavedResults,
    *,
    qualities: Sequence[int] = QUALITIES,
    chroma: degrade.Chroma = "4:2:0",
    perceptual: Perceptual | None = None,
    second_view: bool = True,
) -> Report:
    """Compress each scene at each JPEG quality, enhance it, and compare that with the JPEG.

    Args:
        scenes: The true pairs.
        enhancer: An `Enhancer`, any module that it accepts, or saved results of one quality.
        qualities: From 1 to 100.
        chroma: JPEG's subsampling: "4:2:0", "4:2:2" or "4:4:4".
        perceptual: Adds LPIPS and SCORE.
        second_view: As for `evaluate_upscale`.

    Returns:
        A report like `evaluate_upscale`'s, with the qualities and the JPEG encoder.

    Example:
        >>> scene = sa.data.Scene("noise", *torch.rand(2, 3, 16, 16))
        >>> report = sa.evaluation.evaluate_enhance([scene], sa.models.MarsSQE("S"), qualities=[30])
        >>> list(report["results"])
        ['JPEG q30', 'model q30']
    """
    source = Enhancer(enhancer) if isinstance(enhancer, nn.Module) else enhancer
    table, qualities = ScoreTable(), sorted(set(map(operator.index, qualities)))
    if isinstance(source, SavedResults) and len(qualities) != 1:
        raise ValueError("saved results of enhancement need the one quality that they came from")
    for scene in scenes:
        with table.scoring(scene):
            truth = _rounded((scene.left, scene.right))
            outputs: dict[str, Tensor] = {}
            for quality in qualities:
                views, sizes = zip(*(degrade.jpeg(v, quality, chroma) for v in truth), strict=True)
                rate, compressed = 8 * sum(sizes) / truth[:, 0].numel(), torch.stack(views)
                output, gain = _restore(source, scene, compressed, truth, "both", second_view)
                jpeg, model = (_fidelity(pair, truth, "both") for pair in (compressed, output))
                table.add(f"JPEG q{quality}", {"bpp": rate} | jpeg | dict.fromkeys(gain, 0))
                table.add(f"model q{quality}", {"bpp": rate} | model | gain)
                outputs |= {f"JPEG q{quality}": compressed, f"model q{quality}": output}
            if perceptual:
                perceptual.add_scores(table, outputs, truth)
    encoder = degrade.jpeg_encoder()
    report = _report(table, "enhance", source, f"{chroma} JPEG from {encoder}", "both", perceptual)
    return report | {"qualities": qualities, "encoder": encoder}


def _restore(
    source: Restorer | SavedResults,
    scene: Scene,
    given: Tensor,
    truth: Tensor,
    protocol: Protocol,
    second_view: bool,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The restored pair, and with `second_view` the gain from the right view."""
    if isinstance(source, SavedResults):
        return _rounded(source.views(scene, truth.shape[-2:]).unbind()), {}
    output = _rounded(source(given[0], given[1]))
    if not second_view:
        return output, {}
    alone, skipped = _rounded(source(given[0], given[0])), _SKIPPED_COLUMNS * (protocol == "left")
    real, twice = (
        metrics.psnr(p[0, ..., skipped:], truth[0, ..., skipped:]) for p in (output, alone)
    )
    return output, {_GAIN: torch.where(real == twice, 0, real - twice)}


def _rounded(views: Sequence[Tensor]) -> Tensor:
    """A pair as it would be saved: in 8 bits."""
    return degrade.to_bytes(torch.stack(list(views))) / 255


def _fidelity(output: Tensor, truth: Tensor, protocol: Protocol) -> dict[str, Any]:
    if protocol == "left" and truth.shape[3] <= _SKIPPED_COLUMNS:
        raise ValueError(f"the left protocol skips 64 columns, and there are only {truth.shape[3]}")
    scores = {}
    for name, metric in ("PSNR", metrics.psnr), ("SSIM", metrics.ssim):
        if protocol == "left":
            scores[name] = metric(*(pair[0, ..., _SKIPPED_COLUMNS:] for pair in (output, truth)))
        else:
            left, right = map(metric, output, truth)
            scores |= {name: (left + right) / 2, f"{name} left": left, f"{name} right": right}
    return scores


def _report(
    table: ScoreTable,
    task: str,
    source: Restorer | SavedResults,
    inputs: str,
    protocol: Protocol,
    perceptual: Perceptual | None,
) -> Report:
    report = table.report(task=task, protocol="", model=source.describe())
    description = f"{inputs}; PSNR and SSIM (7x7 uniform window) on {PROTOCOLS[protocol]}"
    if any(_GAIN in scores for scores in report["results"].values()):
        description += f"; {_GAIN} is the dB that the left view gains from the real right view"
    if perceptual:
        matcher, levels = perceptual.matcher, perceptual.levels
        description += (
            f"; LPIPS (VGG) on both whole views; SCORE with disparities {levels.start} to "
            f"{levels.stop} from {matcher.source}, not from RAFT-Stereo as published"
        )
    return report | {"protocol": description}
