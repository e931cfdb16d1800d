import numpy as np
import pytest
import skimage.data
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from stereo_accel.data import degrade


def psnr(image, truth):
    return -10 * (image - truth).square().mean().log10().item()


@pytest.fixture(scope="module")
def motorcycle():
    views = skimage.data.stereo_motorcycle()[:2]
    return torch.from_numpy(np.stack(views)).permute(0, 3, 1, 2) / 255


def test_the_baselines_on_motorcycle(motorcycle):
    truth = degrade.crop_to_multiple(motorcycle, 4)
    bicubic = degrade.upscale_bicubic(degrade.downscale(motorcycle, 4), 4)
    assert psnr(bicubic, truth) == pytest.approx(23.82, abs=0.02)
    compressed, sizes = zip(*(degrade.jpeg(view, 30) for view in motorcycle), strict=True)
    assert psnr(torch.stack(compressed), motorcycle) == pytest.approx(29.09, abs=0.02)
    assert sizes[0] < degrade.jpeg(motorcycle[0], 60)[1]


@given(st.integers(2, 4), st.integers(6, 12), st.integers(6, 12))
def test_away_from_the_border_it_is_pillows_bicubic_with_height_first(scale, height, width):
    levels = torch.randint(256, (height * scale, width * scale), dtype=torch.uint8)
    expected = Image.fromarray(levels.numpy())
    for size in ((width * scale, height), (width, height)):
        expected = expected.resize(size, Image.Resampling.BICUBIC)
    actual = degrade.downscale(levels.expand(3, -1, -1) / 255, scale)[0] * 255
    assert np.abs(actual.numpy() - np.array(expected))[2:-2, 2:-2].max() < 1.001


def test_the_border_is_mirrored():
    image = torch.rand(3, 8, 12)
    mirrored = torch.cat([image.flip(-1), image, image.flip(-1)], -1)
    assert torch.equal(degrade.downscale(image, 4), degrade.downscale(mirrored, 4)[..., 3:6])


def test_autocast_changes_nothing():
    image = torch.rand(3, 16, 16)
    with torch.autocast("cpu", torch.bfloat16):
        inside = degrade.downscale(image, 2)
    assert torch.equal(inside, degrade.downscale(image, 2))


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"size \(3, 9\) by 4"):
        degrade.downscale(torch.rand(3, 3, 9), 4)
    with pytest.raises(ValueError, match="quality must be from 1 to 100, got 0"):
        degrade.jpeg(torch.rand(3, 8, 8), 0)
