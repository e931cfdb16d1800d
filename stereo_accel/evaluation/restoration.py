"""Scores super-resolution against bicubic, and enhancement against JPEG."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from stereo_accel import metrics
from stereo_accel.data import Scene, degrade
from stereo_accel.evaluation.tally import Report, Tally
from stereo_accel.inference import Enhancer, Matcher, Upscaler
from stereo_accel.inference.restoring import Restorer

Protocol = Literal["both", "left"]
PROTOCOLS = {
    "both": "RGB, 8 bits, mean of both views",
    "left": "RGB, 8 bits, left view without its first 64 columns",
}
QUALITIES = (30, 40, 50, 60)
_SKIPPED_COLUMNS = 64


@dataclass(frozen=True)
class Perceptual:
    """The networks behind LPIPS (`load_lpips`'s) and SCORE, on one device."""

    lpips: nn.Module
    matcher: Matcher

    @torch.no_grad()
    def scores(self, outputs: Sequence[Tensor], truth: Tensor) -> list[dict[str, Tensor]]:
        """LPIPS and SCORE of each `[2, 3, H, W]` pair in `outputs`."""
        true_map, results = self._match(truth), []
        for output in outputs:
            views = torch.stack([output, truth], 1).to(self.matcher.device)
            distances = torch.cat([self.lpips(*view.split(1)) for view in views])
            score = metrics.score(distances, self._match(output), true_map)
            results.append({"LPIPS": distances.mean(), "SCORE": score})
        return results

    def _match(self, pair: Tensor) -> Tensor:
        return self.matcher.match(*self.matcher.prepare(pair[0], pair[1]), self.matcher.range)


def evaluate_upscale(
    scenes: Iterable[Scene],
    upscaler: Upscaler,
    *,
    protocol: Protocol = "both",
    perceptual: Perceptual | None = None,
) -> Report:
    """Shrink each scene as MATLAB does, upscale it again, and score it beside bicubic."""
    if protocol not in PROTOCOLS:
        raise ValueError(f"protocol must be one of {list(PROTOCOLS)}, got {protocol!r}")
    tally, scale = Tally(), upscaler.scale
    for scene in scenes:
        with tally.scoring(scene):
            truth = degrade.crop_to_multiple(torch.stack([scene.left, scene.right]), scale)
            small = degrade.downscale(truth, scale)
            outputs = {
                "bicubic": degrade.upscale_bicubic(small, scale),
                "model": _restore(upscaler, small),
            }
            for row, output in outputs.items():
                tally.add(row, _fidelity(output, truth, protocol))
            _add_perceptual(tally, perceptual, outputs, truth)
    return _report(tally, upscaler, f"x{scale} from MATLAB bicubic", protocol, perceptual)


def evaluate_enhance(
    scenes: Iterable[Scene],
    enhancer: Enhancer,
    *,
    qualities: Sequence[int] = QUALITIES,
    perceptual: Perceptual | None = None,
) -> Report:
    """Compress each scene at each JPEG quality, enhance it, and score it beside the JPEG."""
    tally, qualities = Tally(), sorted(set(qualities))
    for scene in scenes:
        with tally.scoring(scene):
            truth, outputs = torch.stack([scene.left, scene.right]), {}
            for quality in qualities:
                views, sizes = zip(*(degrade.jpeg(view, quality) for view in truth), strict=True)
                rate = 8 * sum(sizes) / truth[:, 0].numel()
                compressed = torch.stack(views)
                for name, output in ("JPEG", compressed), ("model", _restore(enhancer, compressed)):
                    outputs[f"{name} q{quality}"] = output
                    tally.add(f"{name} q{quality}", {"bpp": rate} | _per_view(output, truth))
            _add_perceptual(tally, perceptual, outputs, truth)
    return _report(tally, enhancer, "4:2:0 JPEG", "both", perceptual) | {"qualities": qualities}


def _restore(restorer: Restorer, pair: Tensor) -> Tensor:
    """The restored pair as it would be saved: rounded to 8 bits."""
    return degrade.to_bytes(torch.stack(restorer(pair[0], pair[1]))) / 255


def _per_view(output: Tensor, truth: Tensor) -> dict[str, Tensor]:
    scores: dict[str, Tensor] = {}
    for name, metric in ("PSNR", metrics.psnr), ("SSIM", metrics.ssim):
        left, right = map(metric, output, truth)
        scores |= {name: (left + right) / 2, f"{name} left": left, f"{name} right": right}
    return scores


def _fidelity(output: Tensor, truth: Tensor, protocol: Protocol) -> dict[str, Tensor]:
    if protocol == "both":
        return _per_view(output, truth)
    if truth.shape[3] <= _SKIPPED_COLUMNS:
        raise ValueError(f"the left protocol skips 64 columns, and there are only {truth.shape[3]}")
    output, truth = output[0, ..., _SKIPPED_COLUMNS:], truth[0, ..., _SKIPPED_COLUMNS:]
    return {"PSNR": metrics.psnr(output, truth), "SSIM": metrics.ssim(output, truth)}


def _add_perceptual(
    tally: Tally, perceptual: Perceptual | None, outputs: dict[str, Tensor], truth: Tensor
) -> None:
    if perceptual:
        for row, scores in zip(outputs, perceptual.scores([*outputs.values()], truth), strict=True):
            tally.add(row, scores)


def _report(
    tally: Tally, restorer: Restorer, inputs: str, protocol: Protocol, perceptual: Perceptual | None
) -> Report:
    description = f"{inputs}; PSNR and SSIM (7x7 uniform window) on {PROTOCOLS[protocol]}"
    if perceptual:
        matcher = perceptual.matcher
        description += (
            f"; LPIPS (VGG) on both whole views; SCORE with disparities {matcher.range.start} to "
            f"{matcher.range.stop} from {matcher.source}, not from RAFT-Stereo as published"
        )
    return tally.report(task=restorer.task, protocol=description, model=restorer.describe())
