"""One call from a stereo pair to its upscaled views, its disparity or its enhanced views.

Views are paths, Pillow images, NumPy arrays (`[H, W]` or `[H, W, C]`, RGB) or tensors (`[C, H, W]`
or `[B, C, H, W]`), holding uint8, uint16, or floats in [0, 1]. Arrays give arrays, and all else
gives float32 tensors.

`weights` is a model or anything that `sa.load` takes; by default, bundled weights. `device` is by
default the GPU if there is one, or where a given model already is. `precision` is by default bf16
on a GPU that has it, and fp32 elsewhere.
"""

from typing import Any

from stereo_accel.inference.matching import Matcher
from stereo_accel.inference.restoring import Enhancer, Upscaler
from stereo_accel.inference.running import Device, Precision, WeightsLike
from stereo_accel.inference.views import View

__all__ = ["Enhancer", "Matcher", "Upscaler", "disparity", "enhance", "upscale"]


def upscale(
    left: View,
    right: View,
    *,
    weights: WeightsLike = None,
    scale: int | None = None,
    ensemble: bool = False,
    device: Device = None,
    precision: Precision = "auto",
) -> tuple[Any, Any]:
    """Both views, `scale` times larger: 4 or 2 with the bundled weights.

    `ensemble` averages over four flips, which raises PSNR and worsens LPIPS.
    """
    return Upscaler(weights, scale=scale, ensemble=ensemble, device=device, precision=precision)(
        left, right
    )


def enhance(
    left: View,
    right: View,
    *,
    weights: WeightsLike = None,
    ensemble: bool = False,
    device: Device = None,
    precision: Precision = "auto",
) -> tuple[Any, Any]:
    """Both views with JPEG artefacts reduced."""
    return Enhancer(weights, ensemble=ensemble, device=device, precision=precision)(left, right)


def disparity(
    left: View,
    right: View,
    *,
    weights: WeightsLike = None,
    min_disparity: int | None = None,
    max_disparity: int | None = None,
    view: str = "left",
    device: Device = None,
    precision: Precision = "auto",
) -> Any:
    """The disparity in pixels, `[H, W]`, of the left or right `view` of a rectified pair.

    With no `weights` and no range, the range grows to cover the pair. Otherwise it is the one
    given or stored, and a warning says if the pair lies outside it.
    """
    matcher = Matcher(
        weights,
        min_disparity=min_disparity,
        max_disparity=max_disparity,
        device=device,
        precision=precision,
    )
    return matcher(left, right, view)
