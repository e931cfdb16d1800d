"""One call from a stereo pair to its upscaled or enhanced views, its disparity or its depth."""

from typing import Any

from stereo_accel.inference.matching import (
    AlignmentWarning,
    Match,
    Matcher,
    MosaicWarning,
    RangeWarning,
    SwapWarning,
)
from stereo_accel.inference.precision import Precision
from stereo_accel.inference.restoring import Enhancer, Upscaler
from stereo_accel.inference.running import Device, WeightsLike
from stereo_accel.inference.triangulation import (
    CalibrationWarning,
    calibration_for,
    choose_calibration,
)
from stereo_accel.io.calibration import Calibration
from stereo_accel.io.files import PathLike
from stereo_accel.io.views import View

__all__ = [
    "AlignmentWarning",
    "CalibrationWarning",
    "Enhancer",
    "Match",
    "Matcher",
    "MosaicWarning",
    "RangeWarning",
    "SwapWarning",
    "Upscaler",
    "depth",
    "disparity",
    "enhance",
    "upscale",
]


def upscale(
    left: View,
    right: View | None = None,
    *,
    weights: WeightsLike = None,
    scale: int | None = None,
    ensemble: bool = False,
    device: Device = None,
    precision: Precision = "auto",
    bits: int | None = None,
) -> tuple[Any, Any]:
    """Upscale both views.

    Args:
        left: A path, Pillow image, `[H, W, C]` array, or `[C, H, W]` or `[B, C, H, W]` tensor.
            It holds uint8, uint16, or floats in [0, 1].
        right: The same, or None if `left` holds both views: an MPO file, or side by side.
        weights: Anything that `sa.load` takes, or a module that turns two `[B, 3, H, W]` views in
            [0, 1] into two that are a whole number of times as large. By default, bundled.
        scale: 4 or 2 with the bundled weights, and otherwise that of `weights`.
        ensemble: Whether to average over four flips, which raises PSNR and worsens LPIPS.
        device: By default the GPU if there is one, or where a given model already is.
        precision: "auto" is bf16 on a GPU that has it, and fp32 elsewhere.
        bits: The views' bit depth, if it is not to be read from their files or values.

    Returns:
        Both views, `scale` times as tall and as wide, each in the form that it came in.

    Example:
        >>> left, right = sa.upscale(*torch.rand(2, 3, 8, 12), scale=2)
        >>> left.shape
        torch.Size([3, 16, 24])
    """
    upscaler = Upscaler(
        weights, scale=scale, ensemble=ensemble, device=device, precision=precision, bits=bits
    )
    return upscaler(left, right)


def enhance(
    left: View,
    right: View | None = None,
    *,
    weights: WeightsLike = None,
    ensemble: bool = False,
    device: Device = None,
    precision: Precision = "auto",
    bits: int | None = None,
    guard: bool | None = None,
) -> tuple[Any, Any]:
    """Reduce JPEG artefacts in both views. A view that has none comes back as it is.

    Args:
        left, right: As for `sa.upscale`.
        weights: Anything that `sa.load` takes, or a module that turns two `[B, 3, H, W]` views in
            [0, 1] into two of that size. By default, bundled.
        ensemble: Whether to average over four flips.
        device, precision, bits: As for `sa.upscale`.
        guard: Whether to keep only the part of the model's change that repairs JPEG compression.
            By default yes for MarsSQE, and no for another module.

    Example:
        >>> left, right = sa.enhance(*torch.rand(2, 3, 8, 12))
        >>> left.shape
        torch.Size([3, 8, 12])
    """
    enhancer = Enhancer(
        weights, ensemble=ensemble, device=device, precision=precision, bits=bits, guard=guard
    )
    return enhancer(left, right)


def disparity(
    left: View,
    right: View | None = None,
    *,
    weights: WeightsLike = None,
    min_disparity: int | None = None,
    max_disparity: int | None = None,
    view: str = "left",
    align: bool = True,
    return_mask: bool = False,
    return_confidence: bool = False,
    device: Device = None,
    precision: Precision = "auto",
    bits: int | None = None,
) -> Any:
    """Find a pair's disparity: left pixel `x` with disparity `d` matches right pixel `x - d`.

    Args:
        left, right: As for `sa.upscale`.
        weights: Anything that `sa.load` takes, or a module that turns two `[B, 3, H, W]` views in
            [0, 1] into the left one's `[B, H, W]` disparity. By default, bundled.
        min_disparity: The smallest disparity to search. By default it is lowered to cover the pair.
        max_disparity: The search stops below this. By default it is raised to cover the pair.
        view: The view that the map is for, "left" or "right".
        align: Whether to line up the views' rows, and refuse views that do not match.
        return_mask: Whether to also return a mask of the pixels that can be trusted.
        return_confidence: Whether to also return each pixel's confidence, from 0 to 1.
        device, precision, bits: As for `sa.upscale`.

    Returns:
        The `[H, W]` or `[B, H, W]` float32 map in pixels, with a value everywhere. If more is
        asked for, a tuple of the map, then the boolean mask, then the confidence.

    Example:
        >>> scene = torch.rand(3, 32, 72)
        >>> left, right = scene[..., :64], scene[..., 8:]
        >>> found, mask = sa.disparity(left, right, max_disparity=16, return_mask=True)
        >>> found[mask].median().round()
        tensor(8.)
    """
    matcher = Matcher(
        weights,
        min_disparity=min_disparity,
        max_disparity=max_disparity,
        align=align,
        device=device,
        precision=precision,
        bits=bits,
    )
    found = matcher.estimate(left, right, view)
    more = [found.mask] * bool(return_mask) + [found.confidence] * bool(return_confidence)
    return (found.disparity, *more) if more else found.disparity


def depth(
    left: View,
    right: View | None = None,
    *,
    focal: float | None = None,
    baseline: float | None = None,
    offset: float | None = None,
    centre: tuple[float, float] | None = None,
    calibration: Calibration | PathLike | None = None,
    calibration_size: tuple[int, int] | None = None,
    ply: PathLike | None = None,
    **options: Any,
) -> Any:
    """Estimate each left pixel's depth: `focal * baseline / (d + offset)`.

    Args:
        left, right: As for `sa.upscale`.
        focal: The focal length, in pixels.
        baseline: The distance between the cameras, in the unit that the depth is to have.
        offset: The right principal point's column minus the left one's, by default 0.
        centre: The left principal point's column and row, by default the middle of the view.
        calibration: In place of those four, a `sa.io.Calibration` or a file for
            `sa.io.read_calibration`.
        calibration_size: The width and height that were calibrated, if the views were resized.
        ply: A file to save the trusted pixels in, as coloured points.
        **options: `weights`, `min_disparity`, `max_disparity`, `align`, `device`, `precision` and
            `bits`, as for `sa.disparity`.

    Returns:
        The `[H, W]` or `[B, H, W]` float32 depth, with NaN where it is not trusted.

    Example:
        >>> scene = torch.rand(3, 32, 72)
        >>> left, right = scene[..., :64], scene[..., 8:]
        >>> sa.depth(left, right, focal=100, baseline=0.4, max_disparity=16).nanmedian().round()
        tensor(5.)
    """
    chosen = choose_calibration(focal, baseline, offset, centre, calibration)
    matcher = Matcher(**options)
    pair = matcher.open(left, right)
    return matcher.depth(pair, None, calibration_for(pair, chosen, calibration_size), ply)
