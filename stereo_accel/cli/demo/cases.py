"""What each model is given, and how its result is scored and shown."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from stereo_accel import io, metrics
from stereo_accel.data import Scene, degrade
from stereo_accel.inference import Enhancer, Matcher, Upscaler
from stereo_accel.inference.running import Runner

# Motorcycle's largest disparity is 60.
_MAX_DISPARITY = 64
_QUALITY = 30

# Times a named model on a `[2, 3, H, W]` pair, and returns its output.
TimedRun = Callable[[str, Runner, Tensor], Tensor]


class Row(NamedTuple):
    """Three titled pictures (input, output and truth) and the output's absolute error."""

    heading: str
    summary: str
    pictures: dict[str, Tensor]
    error: Tensor
    error_title: str
    error_limit: float


def _disparity(scene: Scene, device: torch.device, run: TimedRun) -> Row:
    truth = scene.disparity
    assert truth is not None
    matcher = Matcher(min_disparity=0, max_disparity=_MAX_DISPARITY, device=device)
    disparity = run("SLED-Net disparity", matcher, torch.stack([scene.left, scene.right]))
    error, bad = metrics.end_point_error(disparity, truth), metrics.bad_pixels(disparity, truth, 3)
    pictures = {
        "Left view": scene.left,
        f"SLED-Net: mean error {error:.2f} px": io.colourise(disparity, 0, _MAX_DISPARITY),
        "Ground truth (black: unknown)": io.colourise(truth, 0, _MAX_DISPARITY),
    }
    summary = f"mean error {error:.2f} px, and {bad:.1f}% of pixels over 3 px"
    return Row("Disparity", summary, pictures, (disparity - truth).abs(), "Error (px)", 8)


def _upscaling(scene: Scene, device: torch.device, run: TimedRun) -> Row:
    truth = degrade.crop_to_multiple(torch.stack([scene.left, scene.right]), 4)
    small, upscaler = degrade.downscale(truth, 4), Upscaler(scale=4, device=device)
    output = run("NAFSSR-T x4", upscaler, small)
    views = {"Bicubic": degrade.upscale_bicubic(small, 4), "NAFSSR-T": output}
    row = _restoration_row("4x super-resolution", views, truth, (140, 290, 200))
    alone = upscaler(small[0], small[0])[0]
    gain = metrics.psnr(output[0].clamp(0, 1), truth[0]) - metrics.psnr(alone, truth[0])
    return row._replace(summary=f"{row.summary}; the second view adds {gain:.2f} dB")


def _enhancement(scene: Scene, device: torch.device, run: TimedRun) -> Row:
    truth = torch.stack([scene.left, scene.right])
    heading, window = f"JPEG {_QUALITY} repair", (160, 352, 88)
    if device.type != "cuda":
        # The whole pair would take a CPU most of a minute. The crop keeps to JPEG's block grid.
        truth, window = truth[..., 128:288, 256:512], (32, 96, 88)
        heading += " (crop)"
    compressed = torch.stack([degrade.jpeg(view, _QUALITY)[0] for view in truth])
    output = run("MarsSQE-S enhancement", Enhancer(device=device), compressed)
    return _restoration_row(heading, {"JPEG": compressed, "MarsSQE-S": output}, truth, window)


def _restoration_row(
    heading: str, views: dict[str, Tensor], truth: Tensor, window: tuple[int, int, int]
) -> Row:
    """`views` are the baseline's and the model's. Only `window` (top, left, height) is shown."""
    top, left, height = window

    def detail(pair: Tensor) -> Tensor:
        return pair[0, :, top : top + height, left : left + round(height * 741 / 500)]

    views = {name: degrade.to_bytes(pair) / 255 for name, pair in views.items()}
    scores = {name: metrics.psnr(pair, truth).mean() for name, pair in views.items()}
    pictures = {f"{name}: {scores[name]:.2f} dB": detail(pair) for name, pair in views.items()}
    baseline, model = views
    summary = f"{scores[model]:.2f} dB, against {scores[baseline]:.2f} dB for {baseline} alone"
    error = 255 * detail(views[model] - truth).abs().mean(0)
    pictures["Original (detail)"] = detail(truth)
    return Row(heading, summary, pictures, error, "Error (8-bit levels)", 64)


CASES = (_disparity, _upscaling, _enhancement)
