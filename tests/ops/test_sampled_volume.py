"""`cost_volume` with a tensor of per-pixel hypotheses."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import stereo_accel as sa
from stereo_accel.kernels.disparity.sampled_volume import op, reference
from tests.support.parity import DEVICE, DTYPES, assert_matches_reference, randn

KINDS = ("concat", "difference", "correlation", "cosine")
RAN = ["sampled_volume", "sampled_volume_backward"]


def volume_of(kind, groups=2, mask_left=True):
    groups = groups if kind in KINDS[2:] else 1
    return partial(sa.ops.cost_volume, kind=kind, groups=groups, mask_left=mask_left)


def by_grid_sample(left, right, disparities, kind, mask_left):
    _, depth, height, width = disparities.shape
    x = torch.arange(width) - disparities
    y = torch.linspace(-1, 1, height, dtype=x.dtype)[:, None].expand_as(x)
    grid = torch.stack([2 * x / (width - 1) - 1, y], -1).flatten(1, 2)
    sample = F.grid_sample(right, grid, align_corners=True).unflatten(2, (depth, height))
    left = left[:, :, None].expand_as(sample)
    if kind in KINDS[:2]:
        left = left * ((x >= 0) & (x <= width - 1))[:, None] if mask_left else left
        return torch.cat([left, sample], 1) if kind == "concat" else left - sample
    left, sample = (each.unflatten(1, (2, -1)) for each in (left, sample))
    return (
        (left * sample).mean(2) if kind == "correlation" else F.cosine_similarity(left, sample, 2)
    )


@pytest.mark.parametrize("recomputed", [True, False])
@pytest.mark.parametrize("mask_left", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_agrees_with_grid_sample(kind, mask_left, recomputed, monkeypatch):
    if recomputed:
        monkeypatch.setattr(reference, "CACHED_SAMPLES", 400)
        monkeypatch.setattr(reference, "SAVED_SAMPLES", 0)
    inputs = [*torch.randn(2, 2, 6, 2, 7).double(), 4 * torch.randn(2, 5, 2, 7).double()]
    inputs = [each.requires_grad_() for each in inputs]
    actual = volume_of(kind, 2, mask_left)(*inputs)
    expected = by_grid_sample(*inputs, kind, mask_left)
    torch.testing.assert_close(actual, expected)
    weights = torch.randn_like(actual)
    torch.testing.assert_close(
        *(torch.autograd.grad(v, inputs, weights) for v in (actual, expected))
    )


@pytest.mark.parametrize("backend", ["reference", "kernel"])
@pytest.mark.parametrize("kind", KINDS)
def test_whole_hypotheses_give_the_volume_of_a_range(kind, backend):
    left, right, levels = randn(1, 6, 2, 5), randn(1, 6, 2, 5), range(-6, 7, 2)
    hypotheses = torch.tensor(levels, device=DEVICE).float().view(1, -1, 1, 1).expand(1, -1, 2, 5)
    with sa.backend("reference"):
        expected = volume_of(kind)(left, right, levels)
    with sa.backend(backend):
        torch.testing.assert_close(volume_of(kind)(left, right, hypotheses), expected)
    assert_matches_reference(volume_of(kind), left, right, hypotheses, ran=RAN)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("kind", "channels", "groups", "last"),
    [
        ("concat", 12, 1, False),
        ("difference", 72, 1, True),
        ("correlation", 96, 12, True),
        ("correlation", 130, 1, False),
        ("cosine", 15, 5, False),
    ],
)
def test_kernels_match_the_reference(kind, channels, groups, last, dtype):
    views = [randn(1, channels, 1, 70, dtype=dtype, channels_last=last) for _ in range(2)]
    hypotheses = 10 + 9 * randn(1, 2, 1, 70)
    assert_matches_reference(volume_of(kind, groups, last), *views, hypotheses, ran=RAN)


@given(
    kind=st.sampled_from(KINDS),
    shape=st.tuples(st.integers(0, 2), st.sampled_from([1, 3, 9]), st.integers(1, 2)),
    width=st.sampled_from([1, 2, 9, 33]),
    spread=st.sampled_from([0.5, 30]),
)
def test_any_size_with_an_expanded_gradient(kind, shape, width, spread):
    batch, _, height = shape
    views = [randn(batch, 6, height, width) for _ in range(2)]
    hypotheses = spread * randn(*shape, width)
    assert_matches_reference(lambda *x: volume_of(kind)(*x).sum(2), *views, hypotheses, ran=RAN)


def test_every_pixel_of_a_long_row_may_sample_one_column():
    hypotheses = torch.arange(150, device=DEVICE).view(1, 1, 1, -1) - 63.5
    views = [randn(1, 6, 1, 150) for _ in range(2)]
    function = partial(volume_of("correlation"), disparities=hypotheses)
    assert_matches_reference(function, *views, ran=RAN)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, under the interpreter
@pytest.mark.parametrize("backend", ["reference", "kernel"])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_infinite_hypotheses_give_zero_and_a_nan_stays_in_its_pixel(kind, backend):
    hypotheses = torch.tensor([[[[torch.inf, -torch.inf, 3e9, torch.nan, 1]]]], device=DEVICE)
    with sa.backend(backend):
        volume = volume_of(kind)(randn(1, 6, 1, 5), randn(1, 6, 1, 5), hypotheses)
    assert volume[..., :3].count_nonzero() == 0
    assert volume[..., 3].isnan().all()
    assert volume[..., 4].isfinite().all()


def test_registration_the_module_compiling_and_flops():
    inputs = [randn(1, channels, 2, 5).requires_grad_() for channels in (6, 6, 3)]
    torch.library.opcheck(op.sampled_volume.registered, (*inputs, "correlation", 2, False))
    module = sa.nn.CostVolume(kind="correlation", groups=2)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    with sa.backend("kernel"):
        with FlopCounterMode(display=False) as counter:
            module(*(x.view_as(x) for x in inputs)).sum().backward()
        torch.testing.assert_close(compiled(*inputs), volume_of("correlation")(*inputs))
    assert counter.get_total_flops() == 6 * inputs[0].numel() * 3


@pytest.mark.parametrize("backend", ["reference", "kernel"])
def test_hypotheses_stay_in_float32_under_autocast(backend):
    right = torch.zeros(1, 6, 1, 1100, device=DEVICE)
    right[..., 1] = 1
    hypotheses = torch.full((1, 1, 1, 1100), 1098.25, device=DEVICE)
    with sa.backend(backend), torch.autocast(DEVICE, torch.float16):
        volume = sa.ops.cost_volume(right, right, hypotheses)
    assert (volume.dtype, volume[0, 6, 0, 0, -1].item()) == (torch.float16, 0.75)


@pytest.mark.parametrize(
    ("disparities", "message"),
    [
        (torch.zeros(1, 2, 4), r"disparities must be \[B, D, H, W\], got \[1, 2, 4\]"),
        (torch.zeros(1, 3, 2, 5), r"left and disparities differ in size.*\[1, 3, 2, 5\]"),
        (torch.zeros(1, 0, 2, 4), "disparities must not be empty"),
        (torch.zeros(1, 3, 2, 4, device="meta"), "different devices"),
        (None, "pass disparities to CostVolume"),
    ],
)
def test_bad_hypotheses_are_named(disparities, message):
    with pytest.raises(ValueError, match=message):
        sa.nn.CostVolume()(torch.zeros(1, 6, 2, 4), torch.zeros(1, 6, 2, 4), disparities)
