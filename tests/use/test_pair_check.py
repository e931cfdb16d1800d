"""What is learnt of a pair without a network: its rows' offsets, its range, and if it is one."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from stereo_accel.inference.pair_check import CoarseSearch, check_pair, halves_match
from stereo_accel.inference.preprocessing import stretch_contrast

CROP = ..., slice(180, 308), slice(200, 584)


def checked(left, right, align=True):
    return check_pair(left[None], right[None], ("a.png", "b.png"), CoarseSearch(), align)


def with_rows_moved(view, offset, tilt, stretch):
    height, width = view.shape[1:]
    y, x = torch.meshgrid(*(torch.linspace(-1, 1, n) for n in (height, width)), indexing="ij")
    rows = y + (offset + tilt * x + stretch * y) * 2 / (height - 1)
    grid = torch.stack([x, rows], -1)[None]
    return F.grid_sample(view[None], grid, "bicubic", "border", align_corners=True)[0].clamp(0, 1)


def test_a_rectified_pair_is_untouched(scene):
    found = checked(scene.left, scene.right)
    assert found.offsets is None and found.right.data_ptr() == scene.right.data_ptr()
    assert found.span.covering(range(96)) == range(96) and not found.span.looks_swapped
    assert 7 < found.span.low < 12 and 56 < found.span.high < 64


@given(offset=st.floats(1.5, 12), sign=st.sampled_from([-1, 1]), seed=st.integers(0, 99))
def test_offset_tilt_and_stretch_are_removed(scene, offset, sign, seed):
    tilt, stretch = torch.rand(2, generator=torch.Generator().manual_seed(seed)) * 6 - 3
    left, right = scene.left[CROP], scene.right[CROP]
    found = checked(left, 0.8 * with_rows_moved(right, sign * offset, tilt, stretch))
    inner = ..., slice(20, -20), slice(None)
    half_a_row = (with_rows_moved(right, 0.5, 0, 0) - right)[inner].abs().mean()
    assert (found.right[0] / 0.8 - right)[inner].abs().mean() < half_a_row
    assert torch.equal(found.left[0][:, found.shared[0]], left[:, found.shared[0]])
    assert found.shared[inner].all()


def test_offsets_are_measured_finely_in_a_large_pair(scene):
    large = F.interpolate(scene.left[None], scale_factor=3, mode="bicubic")[0]
    found = checked(large[:, :-1, :-90], large[:, 1:, 90:])
    assert found.offsets.terms == pytest.approx((-1,), abs=0.05)
    assert found.span[:2] == pytest.approx((90, 90), abs=2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda left, right: left.clone(), "a.png and b.png are the same picture"),
        (lambda left, right: right.flip(1, 2), "do not match: only"),
        (lambda left, right: torch.rand_like(right), "do not match: only"),
        (lambda left, right: right.flip(2), "do not match: one is mirrored"),
    ],
)
def test_views_that_are_no_pair_are_refused(scene, change, cause):
    with pytest.raises(ValueError, match=cause):
        checked(scene.left, change(scene.left, scene.right))


def test_cameras_one_above_the_other_are_refused(scene):
    with pytest.raises(ValueError, match="turn both by 90 degrees"):
        checked(scene.left[CROP].mT, scene.right[CROP].mT)


@pytest.mark.parametrize("rows", [1, 5])
def test_fine_texture_is_lined_up_at_any_offset(rows):
    grain = torch.rand(1, 1, 320, 480, generator=torch.Generator().manual_seed(0))
    grain = (F.avg_pool2d(grain, 2, 1) - F.avg_pool2d(grain, 4, 1, 1) + 0.5)[0].expand(3, -1, -1)
    found = checked(grain[:, :310, :464], grain[:, rows : rows + 310, 10:474])
    assert found.offsets.terms[0] == pytest.approx(-rows, abs=0.2)


def test_swapped_cameras_that_converge_are_told_by_the_ground(scene):
    left = scene.left[CROP]
    rows = [scene.left[:, 180 + row, 192 + row // 4 :][:, :384] for row in range(128)]
    ground = torch.stack(rows, 1)
    assert not checked(left, ground).span.looks_swapped
    assert checked(ground, left).span.looks_swapped


def test_dim_views_are_stretched_and_noise_is_not(scene):
    views = scene.left[CROP][None], scene.right[CROP][None]
    assert stretch_contrast(*views)[0] is views[0]
    dim = [view / 40 + 0.1 for view in views]
    dim[0][..., 0, 0] = 1  # a hot pixel
    assert (stretch_contrast(*dim)[1] - views[1]).abs().mean() < 0.05
    noise = (0.5 + 0.01 * torch.randn(2, 1, 3, 64, 64)).unbind()
    assert stretch_contrast(*noise)[0] is noise[0]


def test_the_check_can_be_left_out(scene):
    assert checked(scene.left[CROP], scene.right[CROP].flip(1), align=False).offsets is None


@pytest.mark.parametrize("blur", [1, 25])
def test_only_halves_that_match_are_a_pair(scene, blur):
    left, right = (F.avg_pool2d(view[None, :, :300], blur, 1) for view in (scene.left, scene.right))
    assert halves_match(left[..., :300], right[..., :300])
    assert not halves_match(left[..., :300], left[..., 300:600])
    assert not halves_match(left[..., :64, :64], left[..., :64, 64:128])


def test_halves_may_be_out_of_line_but_not_blank(scene):
    assert halves_match(scene.left[None, :, 180:308], scene.right[None, :, 187:315])
    assert not halves_match(*torch.full((2, 1, 3, 64, 64), 0.5))
    horizon = 0.3 + 0.4 * (torch.arange(90) > 40)[:, None] + torch.randn(2, 1, 3, 90, 300) / 255
    assert not halves_match(*horizon)


def test_the_range_is_guarded_only_at_an_end_that_the_pair_comes_close_to(scene):
    span = checked(scene.left[CROP], scene.left[:, 180:308, 220:604]).span
    assert span.padded(range(64)) == range(64)
    assert span.padded(range(18, 64)) == range(10, 64) and span.padded(range(22)) == range(30)


def test_small_plain_and_repeating_pairs_are_not_refused():
    board = (
        ((torch.arange(200)[:, None] // 8 + torch.arange(310) // 8) % 2).float().expand(3, -1, -1)
    )
    for left, right in (
        torch.rand(2, 3, 48, 96),
        torch.full((2, 3, 200, 300), 0.5),
        0.5 + 0.01 * torch.randn(2, 3, 150, 200),
        (board[..., :300], board[..., 5:305]),
    ):
        assert checked(left, right).offsets is None


def test_the_range_covers_a_small_near_object(scene):
    left, right = scene.left.clone(), scene.right.clone()
    patch = scene.left[:, 240:290, 380:440].flip(1)  # under 1% of the view
    left[:, 400:450, 600:660], right[:, 400:450, 350:410] = patch, patch
    covering = checked(left, right).span.covering(range(192))
    assert covering.start == 0 and 250 < covering.stop <= 320


def test_the_range_covers_a_converged_pair_and_a_swapped_one(scene):
    converged = checked(scene.left[CROP], scene.right[:, 180:308, 165:549]).span
    assert -32 <= converged.covering(range(64)).start <= -20 and not converged.looks_swapped
    swapped = checked(scene.right, scene.left).span
    assert swapped.looks_swapped and -80 <= swapped.covering(range(64)).start <= -60
