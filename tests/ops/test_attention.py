import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stereo_accel as sa
from stereo_accel.kernels.attention.softmax import op, reference
from tests.support.parity import DEVICE, DTYPES, assert_matches_reference, randn, randomised


def by_definition(query, key, value, scale, disparities=None, bias=None):
    width = query.shape[-1]
    scores = torch.einsum("bchi,bchj->bhij", query, key) * scale
    if bias is not None:
        x = torch.arange(width, device=DEVICE)
        scores = scores + bias[x[:, None] - x + width - 1]
    if disparities is not None:
        allowed = [[i - j in disparities for j in range(width)] for i in range(width)]
        scores = scores.masked_fill(~torch.tensor(allowed, device=DEVICE), -torch.inf)
    return torch.einsum("bhij,bchj->bchi", scores.softmax(-1).nan_to_num(), value)


bands = st.builds(
    lambda start, count, step: range(start, start + count * step, step),
    st.integers(-30, 30),
    st.integers(1, 20),
    st.sampled_from([1, 1, 2, 3, -1, -2]),
)


@given(width=st.integers(1, 40), band=st.none() | bands, scale=st.floats(-1, 1))
def test_both_backends_follow_the_definition(width, band, scale):
    ql, qr = randn(2, 5, 1, width), randn(2, 5, 1, width)
    vl, vr = randn(2, 3, 1, width), randn(2, 3, 1, width)
    mirrored = None if band is None else [-d for d in band]
    expected = by_definition(ql, qr, vr, scale, band), by_definition(qr, ql, vl, scale, mirrored)
    for backend in ("reference", "kernel"):
        with sa.backend(backend):
            both = sa.ops.stereo_attention(ql, qr, vl, vr, scale=scale, disparities=band)
            one = sa.ops.epipolar_attention(ql, qr, vr, scale=scale, disparities=band)
        torch.testing.assert_close((*both, one), (*expected, expected[0]), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.parametrize("band", [None, range(-3, 9, 2)])
def test_each_head_adds_its_bias_at_the_disparity(band, recomputed, monkeypatch):
    if recomputed:
        monkeypatch.setattr(reference, "SAVED_SCORES", 500)
        monkeypatch.setattr(reference, "FEW_KEYS", 0)
    features = [randn(2, channels, 2, 13) for channels in (6, 6, 4, 4)]
    inputs = [each.requires_grad_() for each in (*features, randn(2, 25))]
    mirrored, per_head = None if band is None else [-d for d in band], []
    for ql, qr, vl, vr, bias in zip(*(t.chunk(2, 1) for t in features), inputs[4], strict=True):
        left = by_definition(ql, qr, vr, 3**-0.5, band, bias)
        per_head.append((left, by_definition(qr, ql, vl, 3**-0.5, mirrored, bias.flip(0))))
    expected = [torch.cat(parts, 1) for parts in zip(*per_head, strict=True)]
    with sa.backend("reference"):
        actual = sa.ops.stereo_attention(*features, disparities=band, heads=2, bias=inputs[4])
    torch.testing.assert_close(list(actual), expected)
    weights = [torch.randn_like(each) for each in expected]
    torch.testing.assert_close(
        *(torch.autograd.grad(r, inputs, weights) for r in (actual, expected))
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "shape", "heads", "band"),
    [
        ("epipolar_attention", (1, 16, 3, 70), 2, None),
        ("stereo_attention", (1, 6, 1, 130), 1, range(-2, 40)),
        ("stereo_attention", (2, 24, 1, 9), 3, None),
    ],
)
def test_kernels_with_heads_and_a_learned_bias(name, shape, heads, band, dtype):
    def attend(*inputs):
        return getattr(sa.ops, name)(*inputs[:-1], disparities=band, heads=heads, bias=inputs[-1])

    stereo = name == "stereo_attention"
    features = [randn(*shape, dtype=dtype) for _ in range(3 + stereo)]
    bias = randn(2 * shape[3] - 1, heads).T
    assert_matches_reference(attend, *features, bias, ran=["attention_backward"])


def test_a_position_bias_repeats_its_outermost_entries():
    bias = sa.nn.PositionBias(1, 2)
    bias.weight.data[0] = torch.arange(5)
    assert bias(2).tolist() == [[1, 2, 3]]
    assert bias(5).tolist() == [[0, 0, 0, 1, 2, 3, 4, 4, 4]]


@pytest.mark.parametrize(
    ("module", "options"),
    [
        (sa.nn.SCAM, {"heads": 2}),
        (sa.nn.SCAM, {"max_offset": 2}),
        (sa.nn.PixelAttention, {"heads": 2}),
        (sa.nn.PixelAttention, {"max_offset": 2}),
        (sa.nn.PatchAttention, {"heads": 2}),
    ],
)
def test_modules_pass_on_their_heads_and_bias(module, options):
    changed, standard = randomised(module(8, **options)), module(8).to(DEVICE)
    standard.load_state_dict(changed.state_dict(), strict=False)
    for name, parameter in changed.named_parameters():
        if "position_bias" in name:
            parameter.data.normal_()
    views = randn(1, 8, 1, 5), randn(1, 8, 1, 5)
    with sa.backend("kernel"):
        result = changed(*views)
    with sa.backend("reference"):
        torch.testing.assert_close(result, changed(*views), atol=1e-4, rtol=1e-4)
        assert not torch.allclose(result[0], standard(*views)[0], atol=1e-3)
    with pytest.raises(ValueError, match="heads=3 must divide the 8 channels"):
        module(8, heads=3)


def test_an_infinite_bias_masks_like_a_band_and_one_result_may_go_unused():
    q, k = randn(1, 4, 2, 9), randn(1, 4, 2, 9)
    bias = torch.full((2, 17), -torch.inf, device=DEVICE)
    bias[:, 8 + 2 : 8 + 5] = 0

    def attend(q, k, bias):
        return sa.ops.stereo_attention(q, k, q, k, heads=2, bias=bias)[1]

    assert_matches_reference(attend, q, k, bias, ran=["attention_backward"])
    with sa.backend("kernel"):
        banded = sa.ops.stereo_attention(q, k, q, k, heads=2, disparities=range(2, 5))[1]
        torch.testing.assert_close(attend(q, k, bias), banded)


def test_the_reference_joins_its_chunks_of_rows(monkeypatch):
    monkeypatch.setattr(reference, "CACHED_SCORES", 4 * 7 * 7)
    q, k, v = (randn(2, channels, 3, 7, channels_last=False) for channels in (4, 4, 3))
    (actual,) = reference.along_rows((q, k, v), 0.5, None)
    torch.testing.assert_close(actual, by_definition(q, k, v, 0.5))


@pytest.mark.parametrize("band", [range(3, 9), range(-20, -11, 4), range(40, 50), range(-50, -40)])
def test_the_reference_joins_its_chunks_of_a_band(band, monkeypatch):
    monkeypatch.setattr(reference, "MASKED_QUERIES", 7)
    monkeypatch.setattr(reference, "FEW_KEYS", 0)
    q, k, v = (randn(1, 4, 2, 30) for _ in range(3))
    with sa.backend("reference"):
        out = sa.ops.epipolar_attention(q, k, v, disparities=band)
    torch.testing.assert_close(out, by_definition(q, k, v, 0.5, band))


def test_the_patch_reference_attends_inside_each_tile_and_head():
    q, k, v = randn(2, 6, 5, 7), randn(2, 6, 5, 7), randn(2, 4, 5, 7)
    with sa.backend("reference"):
        out = sa.ops.patch_attention(q, k, v, patch=3, heads=2)
    for y in range(0, 5, 3):
        for x in range(0, 7, 3):
            tiles = [t[..., y : y + 3, x : x + 3].flatten(2)[:, :, None] for t in (q, k, v, out)]
            for *head, result in zip(*(t.chunk(2, 1) for t in tiles), strict=True):
                torch.testing.assert_close(result, by_definition(*head, 3**-0.5))


ROWS = [  # shape, value channels, disparities, channels last
    ((2, 48, 1, 70), 48, None, True),
    ((1, 7, 2, 33), 3, None, False),
    ((1, 16, 1, 150), 20, range(-5, 12), True),
    ((1, 8, 1, 40), 8, range(30, 60, 4), False),
    ((1, 200, 1, 19), 256, None, True),
    ((2, 4, 2, 1), 4, None, True),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["epipolar_attention", "stereo_attention"])
@pytest.mark.parametrize(("shape", "value_channels", "band", "channels_last"), ROWS)
def test_row_kernels(name, shape, value_channels, band, channels_last, dtype):
    stereo, value_shape = name == "stereo_attention", (shape[0], value_channels, *shape[2:])
    shapes = [shape, shape] + [value_shape] * (1 + stereo)
    inputs = [randn(*s, dtype=dtype, channels_last=channels_last) for s in shapes]
    assert_matches_reference(
        lambda *x: getattr(sa.ops, name)(*x, disparities=band),
        *inputs,
        ran=["attention", "attention_backward"],
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "patch", "heads"),
    [((1, 24, 17, 18), 16, 1), ((2, 12, 4, 7), 5, 2), ((1, 3, 2, 1), 1, 3)],
)
def test_patch_kernels_read_slices_of_one_qkv(shape, patch, heads, dtype):
    def attend(qkv):
        return sa.ops.patch_attention(*qkv.chunk(3, 1), patch=patch, heads=heads)

    qkv = randn(shape[0], 3 * shape[1], *shape[2:], dtype=dtype)
    assert_matches_reference(attend, qkv, ran=["attention", "attention_backward"])


@pytest.mark.parametrize("backend", ["reference", "kernel"])
@pytest.mark.parametrize("sign", [1, -1])
def test_half_precision_scores_past_the_largest_half(backend, sign):
    q = (100 + 30 * randn(1, 16, 1, 21)).half().requires_grad_()
    k, v = (sign * q.detach().flip(3)).requires_grad_(), randn(1, 16, 1, 21).half()
    with sa.backend(backend):
        left, right = sa.ops.stereo_attention(q, k, v, v, scale=1.0)
    expected = by_definition(q.double(), k.double(), v.double(), 1.0)
    torch.testing.assert_close(left.double(), expected, atol=2e-2, rtol=0)
    assert all(g.isfinite().all() for g in torch.autograd.grad((left + right).sum(), (q, k)))


@pytest.mark.parametrize("score", [-300, -90, -50, 50, 90, 300])
def test_scores_on_both_sides_of_the_range_that_needs_no_maximum(score):
    q, k, v = (randn(1, 16, 2, 21) for _ in range(3))
    q[:, 0, 0, 3], k[:, 0] = score, 1  # one query's scores all move by this much
    with sa.backend("kernel"):
        ours = sa.ops.epipolar_attention(q, k, v, scale=1.0)
    expected = by_definition(q.double(), k.double(), v.double(), 1.0)
    torch.testing.assert_close(ours.double(), expected, atol=1e-3, rtol=0)


def test_registrations():
    q, k, v, w = (randn(1, 4, 2, 5).requires_grad_() for _ in range(4))
    torch.library.opcheck(op.attention.registered, (q, k, v, None, None, 0.5, 2, 2, None, True))
    bias = randn(2, 9).requires_grad_()
    torch.library.opcheck(op.attention.registered, (q, k, v, w, bias, 0.5, 0, 2, [0, 2, 1], True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sa.ops.epipolar_attention(x, x[..., 1:], x), r"query and key .*\[1, 4, 2, 4\]"),
        (lambda x: sa.ops.epipolar_attention(x, x, x.half()), "key and value .*float16"),
        (lambda x: sa.ops.epipolar_attention(x, x.to("meta"), x), "different devices"),
        (lambda x: sa.ops.epipolar_attention(x[0], x, x), r"query must be \[B, C, H, W\]"),
        (lambda x: sa.ops.stereo_attention(x, x, x, x[:, :1]), "value_left and value_right"),
        (lambda x: sa.ops.stereo_attention(x, x, x, x, disparities=range(3, 3)), r"range\(3, 3\)"),
        (lambda x: sa.ops.patch_attention(x, x, x, heads=3), "heads=3 .* 4 channels"),
        (lambda x: sa.ops.epipolar_attention(x, x, x[:, :3], heads=2), "value's 3 channels"),
        (lambda x: sa.ops.epipolar_attention(x, x, x, bias=x[0, 0]), r"bias .*\[1, 9\].*\[2, 5\]"),
        (lambda x: sa.ops.epipolar_attention(x, x, x, bias=x.bool()), "bias .* torch.bool"),
        (lambda x: sa.ops.patch_attention(x, x, x, patch=0), "patch .* got 0"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(randn(1, 4, 2, 5))
