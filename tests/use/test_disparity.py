import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stereo_accel as sa
from stereo_accel.inference import (
    AlignmentWarning,
    Matcher,
    MosaicWarning,
    RangeWarning,
    SwapWarning,
    tiling,
)
from stereo_accel.inference.confidence import Confidence
from stereo_accel.inference.preprocessing import is_mosaic, without_borders
from tests.use.conftest import livened

ROWS = slice(200, 264)


@pytest.fixture(scope="module")
def bundled():
    return sa.load("sled-net", max_disparity=48).without_idle_parts()


def shifted(scene, disparity, rows=0):
    """A flat scene at one disparity, whose right view may be some rows off."""
    right = scene.left[:, 200 + rows : 264 + rows, 300 + disparity : 428 + disparity]
    return scene.left[:, ROWS, 300:428], (right + 0.003 * torch.randn_like(right)).clamp(0, 1)


def texture(height, width):
    noise = torch.rand(1, height + 2, width + 2, generator=torch.Generator().manual_seed(0))
    return (3 * F.avg_pool2d(noise, 3, 1) - 1).clamp(0.1, 0.9).expand(3, -1, -1)


def photographed(*views):
    return [(view + 0.004 * torch.randn(view.shape[1:])).clamp(0, 1) for view in views]


def trusted_pixels(left, right, disparity, range_length=64):
    found = torch.stack([disparity, torch.ones_like(disparity)])
    return Confidence()(left, right, found, range_length)[0] >= 0.5


def error(found, truth):
    return (found - truth).abs().nanmean()


@pytest.mark.parametrize("disparity", [0, 1])
def test_a_far_scene_is_read_correctly(scene, bundled, disparity):
    with warnings.catch_warnings(action="error"):
        found = sa.disparity(*shifted(scene, disparity), weights=bundled)
    assert abs(found.median() - disparity) < 0.25


def test_a_wide_range_costs_no_accuracy(scene, bundled):
    left, right, truth = (x[..., ROWS, 330:586] for x in (scene.left, scene.right, scene.disparity))
    narrow, wide = (
        error(sa.disparity(left, right, weights=bundled, max_disparity=most)[:, 64:], truth[:, 64:])
        for most in (64, 384)
    )
    assert wide < 1.3 * narrow


def test_rows_are_lined_up_and_the_map_stays_on_its_view(scene, bundled):
    pair, matcher = shifted(scene, 12, rows=5), Matcher(bundled)
    for view, other, unseen in ("left", "right", slice(5)), ("right", "left", slice(-5, None)):
        with pytest.warns(AlignmentWarning, match=f"rows of {other} by up to 5.0 px"):
            found = matcher.estimate(*pair, view)
        assert error(found.disparity[found.mask], 12) < 0.3
        assert found.mask.float().mean() > 0.7 and not found.mask[unseen].any()
    assert Matcher(bundled, align=False).estimate(*pair).mask.float().mean() < 0.5


def test_the_range_follows_the_pair_but_for_the_ends_that_are_given(scene, bundled):
    near, swapped = shifted(scene, 60), shifted(scene, -20)
    found = Matcher(bundled, min_disparity=np.int64(8)).estimate(*near)
    assert found.range == range(8, 96) and abs(found.disparity.median() - 60) < 0.5
    with pytest.warns(SwapWarning, match="left and right look swapped"):
        assert abs(sa.disparity(*swapped, weights=bundled, max_disparity=8).median() + 20) < 0.5
    with pytest.warns(RangeWarning, match="from 60 to 60, and only 0 to 16"):
        assert sa.disparity(*near, weights=bundled, max_disparity=16).max() < 16
    assert (bundled.min_disparity, bundled.max_disparity) == (0, 48)


def test_each_pair_of_a_batch_is_lined_up_by_itself(scene, bundled):
    views = map(torch.stack, zip(shifted(scene, 9), shifted(scene, 20, rows=-3), strict=True))
    with pytest.warns(AlignmentWarning):
        found, mask = sa.disparity(*views, weights=bundled, return_mask=True)
    assert found.flatten(1).median(1).values.tolist() == pytest.approx([9, 20], abs=0.4)
    assert mask[0, -3:].any() and not mask[1, -3:].any()


@pytest.mark.parametrize("noise", [0, 0.01])
def test_sky_is_not_trusted(scene, bundled, noise):
    sky = torch.linspace(0.7, 0.8, 128).expand(3, 48, -1)
    left, right = (
        torch.cat([sky + noise * torch.randn_like(sky), view], 1) for view in shifted(scene, 6)
    )
    found, mask, confidence = sa.disparity(
        left, right, weights=bundled, return_mask=True, return_confidence=True
    )
    assert torch.equal(mask, confidence >= 0.5) and 0 <= confidence.min() < confidence.max() <= 1
    assert not mask[:42].any() and mask[54:, 8:].float().mean() > 0.9
    assert found.isfinite().all()


def test_a_blank_sign_at_the_top_keeps_its_disparity(bundled):
    wall = texture(96, 230)
    left, right = wall[..., :224].clone(), wall[..., 6:].clone()
    left[:, :40, 90:180] = right[:, :40, 60:150] = 0.88
    found = sa.disparity(*photographed(left, right), weights=bundled)
    assert found[:36, 96:174].median() == pytest.approx(30, abs=3)


@pytest.mark.parametrize("period", [4, 21, 48, 100])
@pytest.mark.parametrize("bars", [False, True])
def test_repeating_texture_is_not_trusted_unless_the_range_holds_one_period(period, bars):
    tile = (torch.arange(period) < 2).expand(3, 40, -1) * 0.5 + 0.2 if bars else texture(40, period)
    wall = tile.repeat(1, 1, 400 // period + 1)
    left, right = (view[None] for view in photographed(wall[..., :300], wall[..., 3:303]))
    disparity = torch.full((1, 40, 300), 3.0)
    assert trusted_pixels(left, right, disparity, 128).float().mean() < 0.02
    if period > 32 and not bars:
        assert trusted_pixels(left, right, disparity, 32).float().mean() > 0.9


@pytest.mark.parametrize(
    ("curved", "fill", "noise"),
    [(False, 0, 0.008), (True, 0, 0), (True, 16 / 255, 0), (False, 1, 0)],
)
def test_borders_are_not_trusted_and_do_no_harm_inside(scene, bundled, curved, fill, noise):
    left, right = shifted(scene, 12)
    y, x = torch.meshgrid(torch.linspace(-1, 1, 64), torch.linspace(-1, 1, 128), indexing="ij")
    border = (y.abs() > 0.8 + 0.15 * curved * x**2) | (x.abs() > 0.85)
    views = (v.where(~border, fill + noise * torch.randn_like(v)).clamp(0) for v in (left, right))
    found, _, mask, searched = Matcher(bundled).estimate(*views)
    assert searched.start == 0
    inside = ~border & ~border.roll(12, 1)
    assert not mask[border].any() and mask[inside].float().mean() > 0.7
    assert error(found[inside], 12) < 0.25


@pytest.mark.parametrize(
    ("fill", "places", "is_border"),
    [
        (16 / 255, [np.s_[:6]], True),
        (0.5, [np.s_[:, :9]], True),
        (0.5, [np.s_[:6], np.s_[-6:]], True),
        (1, [np.s_[:12]], False),  # a sky
        (1, [np.s_[:30], np.s_[-6:]], False),  # a sky above snow
    ],
)
def test_a_flat_colour_is_a_border_only_if_it_frames_the_picture(fill, places, is_border):
    view, flat = texture(64, 128)[None].clone(), torch.zeros(1, 64, 128, dtype=torch.bool)
    for place in places:
        flat[0][place] = True
    filled, border = without_borders(view.masked_fill_(flat, fill))
    if is_border:
        assert border[flat].all() and not border[0, 16:48, 16:].any()
    else:
        assert border is None and filled is view


def test_a_black_object_at_the_edge_is_not_a_border():
    view = texture(64, 128)[None].clone()
    view[..., :20, 40:80] = 0
    filled, border = without_borders(view)
    assert torch.equal(filled, view) and not border.any()


def test_an_object_on_a_black_ground_keeps_its_outline(scene):
    view = F.pad(scene.left[None, :, ROWS, 300:364], (40,) * 4)
    filled, border = without_borders(view)
    assert (
        torch.equal(filled, view) and border[0, :40].all() and not border[0, 44:100, 44:100].any()
    )


@pytest.mark.parametrize("disparity", [8, 9])
def test_a_bayer_mosaic_is_named_and_matched_at_any_disparity(scene, bundled, disparity):
    def mosaic(view):
        colour = (0.6 + 0.25 * view) * torch.tensor([1, 0.84, 0.62])[:, None, None]
        raw = colour[1].clone()
        raw[::2, 1::2], raw[1::2, ::2] = colour[0, ::2, 1::2], colour[2, 1::2, ::2]
        return raw

    with pytest.warns(MosaicWarning, match="Bayer"):
        found = Matcher(max_disparity=32).estimate(*map(mosaic, shifted(scene, disparity)))
    assert abs(found.disparity.median() - disparity) < 0.3
    assert found.mask[:, 16:].float().mean() > 0.7


def test_grey_pictures_are_not_taken_for_mosaics(scene):
    lines = (torch.arange(99) % 9 == 0).float().expand(64, -1)
    for grey in scene.left[1], torch.rand(33, 35), lines, lines.T, torch.zeros(32, 32):
        assert not is_mosaic(grey.expand(1, 3, -1, -1))


def test_what_one_camera_cannot_see_is_not_trusted_even_if_the_map_is_right():
    wall, box = torch.rand(1, 3, 40, 104), torch.rand(1, 3, 40, 30)
    left, right, truth = (
        wall[..., :100].clone(),
        wall[..., 4:].clone(),
        torch.full((1, 40, 100), 4.0),
    )
    left[..., 50:80], right[..., 30:60], truth[..., 50:80] = box, box, 20
    trusted = trusted_pixels(left, right, truth)
    assert not trusted[:, :4].any() and not trusted[:, 34:50].any()
    assert trusted[:, 8:30].all() and trusted[:, 54:].all()
    assert not trusted_pixels(left, right, truth + 3).any()


class Flat(nn.Module):
    """A user's model, which finds the one best disparity from 0 to 31."""

    def forward(self, left, right):
        costs = [(left - right.roll(d, -1))[..., 32:].abs().mean() for d in range(32)]
        return torch.stack(costs).argmin().float().expand_as(left[:, :1])


@pytest.mark.filterwarnings("ignore::stereo_accel.inference.SwapWarning")
@pytest.mark.parametrize("disparity", [11, -11])
def test_any_module_will_do(scene, disparity):
    arrays = (view.permute(1, 2, 0).numpy() for view in shifted(scene, disparity))
    found, mask = sa.disparity(*arrays, weights=Flat(), return_mask=True)
    assert (found.dtype, mask.dtype, found.shape) == (np.float32, bool, (64, 128))
    assert (found == disparity).all() and 0.8 < mask.mean() < 0.92


class Strided(nn.Module):
    """Like most published networks, it works only on sizes that `multiple` divides."""

    def __init__(self, multiple, wrap):
        super().__init__()
        self.multiple, self.wrap, self.sizes = multiple, wrap, []

    def forward(self, left, right):
        self.sizes.append(tuple(left.shape[2:]))
        coarse = F.avg_pool2d(right[:, :1], self.multiple)
        return self.wrap(left[:, :1] + 0 * F.interpolate(coarse, scale_factor=self.multiple))


@pytest.mark.parametrize(
    ("multiple", "size", "wrap"),
    [
        (1, (75, 130), lambda found: found),
        (16, (80, 144), lambda found: [found[..., ::2, ::2], found]),
        (32, (96, 160), lambda found: (found[:, 0], found[..., ::4, ::4])),
        (48, (96, 144), lambda found: {"disp_pred": found, "confidence": 1 - found}),
        (64, (128, 192), lambda found: {"disp_preds": [found + 1, found]}),
    ],
)
def test_a_module_gets_the_padding_that_it_needs(multiple, size, wrap):
    model, (left, right) = Strided(multiple, wrap), torch.rand(2, 1, 3, 75, 130)
    matcher = Matcher(model)
    assert torch.equal(matcher.match(left, right, None), left[:, 0]) and model.sizes[-1] == size
    model.sizes.clear()
    assert torch.equal(matcher(left, right), left[:, 0]) and model.sizes == [size]


class Careless(nn.Module):
    """It changes its input in place, and takes it to be contiguous."""

    def __init__(self):
        super().__init__()
        self.level = nn.Parameter(torch.full((3,), 2.0))

    def forward(self, left, right):
        return (self.level @ left.fill_(1).view(1, 3, -1)).view_as(left[:, 0])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("change", [nn.Module.double, nn.Module.bfloat16, torch.jit.script])
def test_a_module_may_be_careless_scripted_or_of_another_dtype(scene, change):
    left, right = (view.movedim(0, 2).contiguous().movedim(2, 0) for view in shifted(scene, 6))
    before = left.clone()
    found, mask = sa.disparity(left, right, weights=change(Careless()), return_mask=True)
    assert (found == 6).all() and mask.float().mean() > 0.8 and torch.equal(left, before)


def test_deep_data_with_a_black_level_and_a_hot_pixel_matches_as_well(scene):
    views = [view[:, ROWS, 330:490] for view in (scene.left, scene.right)]
    raw = [(view.permute(1, 2, 0).numpy() * 1020).round().astype(np.uint16) + 64 for view in views]
    raw[0][0, 0] = 65535
    matcher = Matcher(max_disparity=64)
    assert np.median(np.abs(matcher(*raw) - matcher(*views).numpy())) < 0.1


def test_a_module_whose_range_falls_short_gets_a_warning(scene):
    with pytest.warns(RangeWarning, match="up to 50, and the given model found none over"):
        sa.disparity(*shifted(scene, 50), weights=Flat())


def test_bad_choices_are_named(views):
    with pytest.raises(ValueError, match=r"gives a map of \[1, 36, 44\].* gave \[\]"):
        sa.disparity(*views, weights=nn.L1Loss())
    with pytest.raises(TypeError, match=r"max_disparity must be an integer, got 1\.5"):
        sa.disparity(*views, max_disparity=1.5)
    with pytest.raises(ValueError, match="view must be left or right"):
        sa.disparity(*views, weights=Flat(), view="top")


def test_a_hook_on_the_model_takes_part(models, views):
    model = copy.deepcopy(models["disparity"])
    model.register_forward_hook(lambda *call: torch.full_like(call[2], 3))
    assert (sa.disparity(*views, weights=model) == 3).all()


def test_a_model_in_training_is_run_in_eval_mode_and_left_as_it_was(models, views):
    model = copy.deepcopy(models["disparity"]).train()
    expected = sa.disparity(*views, weights=models["disparity"])
    torch.testing.assert_close(sa.disparity(*views, weights=model), expected)
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), models["disparity"].state_dict())


@pytest.mark.parametrize("align_corners", [False, True])
def test_a_sharp_peak_reads_as_in_the_models_own_forward(scene, bundled, align_corners):
    model = type(bundled)(**bundled.settings | {"align_corners": align_corners}).eval()
    model.load_state_dict(bundled.state_dict())
    left, right = (view[None, :, 200:250, 300:450] for view in (scene.left, scene.right))
    with torch.no_grad():
        expected = model(left, right, range(16, 80))
    gap = (Matcher(model).match(left, right, range(16, 80)) - expected).abs().median()
    # With aligned corners, `forward` samples a sharp peak on another grid.
    assert gap < (0.15 if align_corners else 0.04)


@pytest.mark.parametrize(("rows", "columns"), [(330, 64), (40, 420)])
def test_tiles_give_the_whole_pairs_result(scene, bundled, monkeypatch, rows, columns):
    left, right = (view[None, :, 100 : 100 + rows, 200:] for view in (scene.left, scene.right))
    pair, levels = (left[..., 30 : 30 + columns], right[..., :columns]), range(-32, 32)
    whole, calls, costs = Matcher(bundled).match(*pair, levels), [], bundled.costs
    monkeypatch.setattr(bundled, "costs", lambda *given: calls.append(given) or costs(*given))
    monkeypatch.setattr(tiling, "memory_budget", lambda *_: 1 << 20)
    assert error(Matcher(bundled).match(*pair, levels), whole) < 0.02 and len(calls) > 1


@pytest.mark.parametrize(("rows", "columns"), [(330, 40), (36, 700)])
def test_a_pooling_pyramid_sees_the_whole_view_in_tiles_too(scene, monkeypatch, rows, columns):
    pair = [view[None, :, 100 : 100 + rows, :columns] for view in (scene.left, scene.right)]
    model = livened(sa.models.SLEDNet(16, feature_blocks=(1, 1, 1, 0)), *pair)
    whole = Matcher(model).match(*pair, range(16))
    monkeypatch.setattr(tiling, "memory_budget", lambda *_: 1 << 20)
    assert error(Matcher(model).match(*pair, range(16)), whole) < 0.1 and whole.std() > 1


def test_the_command_writes_a_mask_and_says_what_it_did(cli, here, scene, bundled):
    sa.save(bundled, "w.safetensors")
    for name, view in zip("lr", shifted(scene, 12, rows=3), strict=True):
        sa.io.write_image(f"{name}.png", view)
    said = cli("disparity l.png r.png -o map.npy --mask --weights w.safetensors")
    assert said.err.count("\n") == 1 and "moved the rows of r.png by up to 3.0 px" in said.err
    mask = sa.io.read_image("map.npy.mask.png")[0] == 1
    assert f"{mask.float().mean():.0%} trusted" in said.out
    assert error(sa.io.read_disparity("map.npy")[mask], 12) < 0.3
    assert "same picture" in cli("disparity l.png l.png -o a.pfm", status=1).err
    said = cli("disparity r.png l.png -o a.png --weights w.safetensors", status=1)
    assert "look swapped" in said.err and "use .pfm" in said.err
