import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from stereo_accel.losses import parallax, smooth_l1
from stereo_accel.losses.disparity import level_cross_entropy


@given(st.integers(-8, 0), st.integers(2, 12))
def test_smooth_l1_counts_known_pixels_inside_the_range(lowest, highest):
    truth = torch.arange(-10.0, 14).view(1, 4, 6).where(torch.arange(6) != 2, torch.nan)
    disparity = torch.randn(1, 4, 6, requires_grad=True)
    valid = (truth >= lowest) & (truth < highest)
    loss = smooth_l1(disparity, truth, highest, lowest)
    torch.testing.assert_close(loss, F.smooth_l1_loss(disparity[valid], truth[valid]))
    loss.backward()
    assert torch.equal(disparity.grad != 0, valid)


def test_smooth_l1_without_truth_is_zero():
    disparity = torch.randn(1, 4, 6, requires_grad=True)
    loss = smooth_l1(disparity, torch.full((1, 4, 6), torch.nan))
    loss.backward()
    assert loss == 0 and not disparity.grad.any()
    with pytest.raises(ValueError, match=r"\[1, 4, 6\] and \[1, 1, 4, 6\]"):
        smooth_l1(disparity, disparity[None])


def test_level_cross_entropy_shares_a_fraction_between_its_two_levels():
    scores, level = torch.randn(2, 5, 3, 4), torch.rand(2, 6, 8) * 4
    level[0, 0] = torch.nan
    target = (1 - (level[:, None] - torch.arange(5)[:, None, None]).abs()).clamp(min=0)
    each = F.cross_entropy(F.interpolate(scores, scale_factor=2), target, reduction="none")
    torch.testing.assert_close(level_cross_entropy(scores, level), each.nanmean())


def test_parallax_compares_the_two_maps():
    left, right, true_left, true_right = (torch.rand(1, 3, 4, 4).requires_grad_() for _ in range(4))
    loss = parallax(lambda a, b: (a - b).sum(1), left, right, true_left, true_right)
    torch.testing.assert_close(loss, (left - right - true_left + true_right).sum(1).abs().mean())
    loss.backward()
    assert left.grad.any() and true_left.grad is None
