"""Volumes, lookups and regressions that look alike are told apart."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.acceleration.support import assert_same, fast_and_plain, pair
from tests.support import published_helpers as helpers
from tests.support.parity import DEVICE


class Calls(nn.Module):
    def __init__(self, helper, *settings):
        super().__init__()
        self.helper, self.settings = helper, settings

    def forward(self, *tensors):
        return self.helper(*tensors, *self.settings)


def check(model, inputs, kind, swapped):
    """It is proved on tame numbers, and must then hold for larger ones too."""
    fast, plain = fast_and_plain(model)
    report = assert_same(fast, plain, inputs, [True], 1e-4)
    assert any(kind in each for each in report.accelerated) == swapped, str(report)
    assert_same(fast, plain, [30 * tensor for tensor in inputs], [True], 2e-3)
    return report


def views(**options):
    return pair(8, 4, 20, dtype=torch.float32, **options)


def shifted(left, right, levels, compare):
    planes = []
    for d in levels:
        moved = torch.roll(right, d, 3)
        source = torch.arange(left.shape[3], device=left.device) - d
        planes.append(compare(left, moved) * ((source >= 0) & (source < left.shape[3])))
    return torch.stack(planes, -3)


def joined(a, b):
    return torch.cat([a, b], 1)


def subtracted(a, b):
    return b - a


def distance(a, b):
    return (a - b).abs().sum(1)


def summed(a, b):
    return (a * b).sum(1, keepdim=True) / 8**0.5


def cosine_with_a_constant(a, b):
    a, b = (x / (x.norm(dim=1, keepdim=True) + 1e-5) for x in (a, b))
    return (a * b).mean(1, keepdim=True)


def cosine_under_the_root(a, b):
    a, b = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (a, b))
    return (a * b).sum(1)


def cosine_with_a_tiny_constant(a, b):
    return (a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1) + 1e-12)


def cosine_with_a_second_constant(a, b):
    return cosine_with_a_constant(a + 1e-12, b)


def never_zero(a, b):
    return (a - b).square().sum(1) + 1e-10


def clamped(a, b):
    return (a * b).mean(1).clamp(-500, 500)


def detached(a, b):
    return (a * b.detach()).mean(1)


def rectified(a, b):
    return F.relu((a * b).mean(1))


def across_the_batch(a, b):
    return (a * b.flip(0)).mean(1)


def noisy(a, b):
    return F.dropout((a * b).mean(1), 1e-9)


def sanitised(a, b):
    return (a * b).mean(1).nan_to_num()


def a_row_off(a, b):
    return (a * b.roll(1, 2)).mean(1)


def without_sky(a, b):
    return F.pad((a * b).mean(1)[:, 1:], (0, 0, 1, 0))


def without_bonnet(a, b):
    return F.pad((a * b).mean(1)[:, :-1], (0, 0, 0, 1))


def slightly_biased(a, b):
    return (a * b).mean(1) + 1e-6


def in_half_precision(a, b):
    return (a * b).half().float().mean(1)


@pytest.mark.parametrize(
    ("compare", "swapped"),
    [
        *((f, True) for f in (joined, subtracted, distance, summed)),
        (cosine_with_a_constant, True),
        *((f, False) for f in (clamped, detached, rectified, across_the_batch, noisy, sanitised)),
        *((f, False) for f in (a_row_off, without_sky, without_bonnet, slightly_biased)),
        *((f, False) for f in (in_half_precision, cosine_under_the_root, never_zero)),
        *((f, False) for f in (cosine_with_a_tiny_constant, cosine_with_a_second_constant)),
    ],
)
def test_volumes_of_every_kind(compare, swapped):
    report = check(Calls(shifted, range(6), compare), views(), "volume", swapped)
    assert any("volume" in each.kind for each in report.left) != swapped, report


@pytest.mark.parametrize(
    ("levels", "swapped"),
    [
        (range(0, 12, 2), True),
        (range(-2, 3), True),
        (range(0, -30, -1), True),
        (range(3, 9), False),
    ],
)
def test_ranges_of_disparities(levels, swapped):
    check(Calls(shifted, levels, joined), views(), "volume", swapped)


def through_an_early_view(left, right):
    volume = left.new_zeros(len(left), 4, *left.shape[2:])
    flat = volume.flatten(1)
    for d in range(4):
        volume[:, d, :, d:] = (left[..., d:] * right[..., : left.shape[3] - d]).mean(1)
    return flat


def keeping_a_plane(left, right):
    planes = [(left * F.pad(right, (d, -d))).mean(1) for d in range(4)]
    return torch.stack(planes, 1), planes[1]


def changing_a_view(left, right):
    left, planes = left.clone(), []
    for d in range(4):
        planes.append(left - F.pad(right, (d, -d)))
    left.zero_()
    return torch.stack(planes, 2), left


@pytest.mark.parametrize("helper", [through_an_early_view, keeping_a_plane, changing_a_view])
def test_a_volume_whose_parts_are_seen_elsewhere_is_left(helper):
    check(Calls(helper), views(), "volume", False)


def warped(left, right, hypotheses, compare, mode="bilinear"):
    """CasStereo's volume."""
    depth, height, width = hypotheses.shape[1:]
    x = torch.arange(width, device=left.device) - hypotheses
    y = torch.arange(height, device=left.device)[:, None].expand_as(x)
    grid = torch.stack([2 * x / (width - 1) - 1, 2 * y / (height - 1) - 1], -1).flatten(1, 2)
    samples = F.grid_sample(right, grid, mode, align_corners=True).unflatten(2, (depth, height))
    return compare(left[:, :, None].expand_as(samples), samples)


@pytest.mark.parametrize(
    ("settings", "swapped"),
    [((joined,), True), ((summed,), True), ((joined, "nearest"), False), ((detached,), False)],
)
def test_volumes_over_each_pixels_own_hypotheses(settings, swapped):
    inputs = [*views(), torch.randn(2, 3, 4, 20, device=DEVICE)]
    check(Calls(warped, *settings), inputs, "per-pixel", swapped)


def test_a_cascades_first_stage_has_the_same_hypotheses_in_every_call():
    def first_stage(left, right):
        levels = torch.linspace(0, 7, 3, device=DEVICE)[:, None, None]
        return warped(left, right, levels.repeat(2, 1, 4, 20), joined)

    check(Calls(first_stage), views(), "per-pixel", True)


def over_hypotheses(cost, hypotheses):
    return (cost.softmax(1) * hypotheses).sum(1)


def of_the_best_two(cost, hypotheses):
    best = cost.sort(dim=1, descending=True, stable=True)[1][:, :2]
    return (cost.gather(1, best).softmax(1) * hypotheses.gather(1, best)).sum(1)


def of_the_best_levels(cost, _):
    best = cost.sort(dim=1, descending=True, stable=True)[1][:, :2]
    return (cost.gather(1, best).softmax(1) * best).sum(1)


def breaking_ties_upwards(cost, _):
    best = cost.sort(dim=1, stable=True)[1][:, -2:]
    return (cost.gather(1, best).softmax(1) * best).sum(1)


@pytest.mark.parametrize(
    ("helper", "swapped"),
    [
        *((f, True) for f in (over_hypotheses, of_the_best_two, of_the_best_levels)),
        (breaking_ties_upwards, False),
    ],
)
def test_regressions(helper, swapped):
    check(Calls(helper), views(), "regression", swapped)


class Attends(nn.Module):
    """With two heads, and a bias for the offsets up to 5. A `skew` ties it to the place."""

    def __init__(self, skew):
        super().__init__()
        columns = torch.arange(20)
        self.table = nn.Parameter(torch.randn(11, 2))
        self.places = ((skew * columns[:, None] - columns).clamp(-5, 5) + 5).tolist()

    def forward(self, left, right):
        query, key = (
            x.permute(0, 2, 3, 1).unflatten(3, (2, 4)).transpose(2, 3) for x in (left, right)
        )
        bias = self.table[torch.tensor(self.places, device=left.device)].permute(2, 0, 1)
        return ((query @ key.mT * 0.01 + bias).softmax(-1) @ key).transpose(2, 3).flatten(3)


@pytest.mark.parametrize("skew", [1, 2])
def test_attention_with_heads_and_a_relative_bias(skew):
    check(Attends(skew), views(), "attention", skew == 1)


class Unfolding(nn.Module):
    """CoEx's volume is a module without a loop."""

    def __init__(self, depth):
        super().__init__()
        self.depth, self.pad, self.unfold = (
            depth,
            nn.ZeroPad2d((depth - 1, 0, 0, 0)),
            nn.Unfold((1, depth)),
        )

    def forward(self, left, right):
        batch, channels, height, width = left.shape
        windows = self.unfold(self.pad(right)).view(batch, channels, self.depth, height, width)
        return (left[:, :, None] * windows).sum(1, keepdim=True).flip(2)


class Inline(nn.Module):
    def forward(self, left, right):
        batch, channels, height, width = left.shape
        volume = torch.zeros(batch, channels, 5, height, width, device=left.device)
        for d in range(5):
            volume[:, :, d, :, d:] = left[..., d:] - right[..., : width - d]
        return volume.sin()


def as_in_psmnet(left, right):
    volume = torch.autograd.Variable(torch.FloatTensor(2, 16, 4, 4, 20).zero_()).to(DEVICE)
    for d in range(4):
        volume[:, :8, d, :, d:], volume[:, 8:, d, :, d:] = left[..., d:], right[..., : 20 - d]
    return volume.contiguous()


@pytest.mark.parametrize("build", [lambda: Unfolding(5), Inline, lambda: Calls(as_in_psmnet)])
def test_a_volume_that_is_a_module_or_inline(build):
    check(build(), views(), "volume", True)


def with_repeated_borders(coarse, shares):
    around = F.unfold(F.pad(coarse, (1, 1, 1, 1), "replicate"), 3).view(
        len(coarse), 9, *coarse.shape[2:]
    )
    return (F.interpolate(around, shares.shape[2:]) * shares).sum(1)


def with_its_own_softmax(coarse, logits):
    return 4 * helpers.mix_at_full_size(coarse, logits.softmax(1))[:, None]


@pytest.mark.parametrize(
    ("helper", "swapped"),
    [
        (helpers.mix_at_full_size, True),
        (with_its_own_softmax, True),
        (with_repeated_borders, False),
    ],
)
def test_upsamplings(helper, swapped):
    inputs = [torch.randn(2, 1, 2, 3, device=DEVICE), torch.randn(2, 9, 8, 12, device=DEVICE)]
    check(Calls(helper), inputs, "upsampling", swapped)


class Looks(nn.Module):
    def __init__(self, taps):
        super().__init__()
        self.taps, self.norm = taps, nn.BatchNorm2d(8)

    def forward(self, left, right):
        geometry = self.norm(left)[:, None].expand(-1, 2, -1, -1, -1)
        lookup = helpers.GeometryPyramid(left, right, geometry, torch.tensor(self.taps))
        return lookup(3 * left[:, :1].detach() + 4, 5 * right[:, :1].detach().movedim(1, 3) + 9)


@pytest.mark.parametrize(
    ("taps", "swapped"),
    [([-1.0, 0, 1], True), ([-2.0, 0, 2], False), ([1.0, 0, -1], False), ([-0.5, 0.5], False)],
)
def test_lookups(taps, swapped):
    check(Looks(taps), views(), "lookup", swapped)
