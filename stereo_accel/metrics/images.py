"""Image quality. Images are `[..., C, H, W]` floats in [0, 1], and each gets one value."""

from torch import Tensor
from torch.nn.functional import avg_pool2d

SSIM_WINDOW = 7


def _check(output: Tensor, truth: Tensor) -> None:
    if output.shape != truth.shape or output.dim() < 3:
        raise ValueError(
            "output and truth must be [..., C, H, W] and of one size, "
            f"got {list(output.shape)} and {list(truth.shape)}"
        )
    if not (output.is_floating_point() and truth.is_floating_point()):
        raise TypeError(f"images must be floats in [0, 1], got {output.dtype} and {truth.dtype}")


def psnr(output: Tensor, truth: Tensor) -> Tensor:
    """Peak signal-to-noise ratio in dB, over all channels together."""
    _check(output, truth)
    return -10 * (output.double() - truth.double()).square().mean((-3, -2, -1)).log10()


def ssim(output: Tensor, truth: Tensor) -> Tensor:
    """Structural similarity with a uniform 7x7 window, as scikit-image computes it by default."""
    _check(output, truth)
    height, width = truth.shape[-2:]
    if min(height, width) < SSIM_WINDOW:
        raise ValueError(f"SSIM needs images of at least 7x7, got {width}x{height}")

    def mean(image: Tensor) -> Tensor:
        return avg_pool2d(avg_pool2d(image, (SSIM_WINDOW, 1), 1), (1, SSIM_WINDOW), 1)

    x, y = (image.double().reshape(-1, *truth.shape[-3:]) for image in (output, truth))
    mean_x, mean_y = mean(x), mean(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    unbiased = SSIM_WINDOW**2 / (SSIM_WINDOW**2 - 1)
    covariance = unbiased * (mean(x * y) - product)
    variances = unbiased * (mean(x * x + y * y) - squares)
    luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
    structure = (2 * covariance + 0.03**2) / (variances + 0.03**2)
    return (luminance * structure).mean((1, 2, 3)).reshape(truth.shape[:-3])


def score(lpips: Tensor, output_disparity: Tensor, true_disparity: Tensor) -> Tensor:
    """The SCORE of NTIRE 2023's stereo super-resolution challenge, for one pair.

    `lpips` holds both views' LPIPS. The maps are one model's, of the output and of the true pair.
    """
    return 1 - lpips.mean() - 0.1 * (output_disparity - true_disparity).abs().mean()
