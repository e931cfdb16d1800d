"""Image quality. Each image gets one value."""

from torch import Tensor
from torch.nn.functional import avg_pool2d

from stereo_accel.metrics.arrays import Values, as_images, as_tensors

SSIM_WINDOW = 7


def _checked(output: Values, truth: Values) -> tuple[Tensor, Tensor]:
    output, truth = as_images(output, truth)
    if output.shape != truth.shape or output.dim() < 3:
        raise ValueError(
            "output and truth must be [..., C, H, W] and of one size, "
            f"got {list(output.shape)} and {list(truth.shape)}"
        )
    if not (output.is_floating_point() and truth.is_floating_point()):
        raise TypeError(f"images must be floats in [0, 1], got {output.dtype} and {truth.dtype}")
    return output, truth


def psnr(output: Values, truth: Values) -> Tensor:
    """Each image's peak signal-to-noise ratio in dB, over all its channels, in float64.

    Args:
        output: A `[..., C, H, W]` tensor of floats in [0, 1], or an `[H, W]` or `[..., H, W, C]`
            array of such floats, uint8 or uint16.
        truth: An image of the same size.

    Example:
        >>> round(float(sa.metrics.psnr(np.full((4, 4, 3), 0.1), np.zeros((4, 4, 3)))))
        20
    """
    output, truth = _checked(output, truth)
    return -10 * (output.double() - truth.double()).square().mean((-3, -2, -1)).log10()


def ssim(output: Values, truth: Values) -> Tensor:
    """Each image's structural similarity, with a uniform 7x7 window as in scikit-image.

    Args:
        output, truth: As for `psnr`.

    Example:
        >>> image = torch.rand(3, 8, 8)
        >>> round(float(sa.metrics.ssim(image, image)), 3)
        1.0
    """
    output, truth = _checked(output, truth)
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


def score(lpips: Values, output_disparity: Values, true_disparity: Values) -> Tensor:
    """One pair's SCORE in NTIRE 2023's stereo super-resolution challenge: 1 at best.

    Args:
        lpips: `[2]`, both views' LPIPS.
        output_disparity: `[H, W]`, a disparity model's map of the restored pair.
        true_disparity: The same model's map of the true pair.

    Example:
        >>> float(sa.metrics.score(np.array([0.25, 0.25]), np.ones((4, 4)), np.ones((4, 4))))
        0.75
    """
    lpips, output_disparity, true_disparity = as_tensors(lpips, output_disparity, true_disparity)
    return 1 - lpips.mean() - 0.1 * (output_disparity - true_disparity).abs().mean()
