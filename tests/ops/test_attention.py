import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stereo_accel as sa
from stereo_accel.kernels.attention.softmax import op, reference
from tests.support.parity import DEVICE, DTYPES, assert_matches_reference, randn


def by_definition(query, key, value, scale, disparities=None):
    width = query.shape[-1]
    scores = torch.einsum("bchi,bchj->bhij", query, key) * scale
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


def test_the_reference_joins_its_chunks_of_channels_first_rows(monkeypatch):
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
    ran = name if stereo else "attention"
    assert_matches_reference(
        lambda *x: getattr(sa.ops, name)(*x, disparities=band),
        *inputs,
        ran=[ran, f"{ran}_backward"],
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


def test_registrations():
    q, k, v, w = (randn(1, 4, 2, 5).requires_grad_() for _ in range(4))
    torch.library.opcheck(op.attention.registered, (q, k, v, 0.5, 2, 2, None))
    torch.library.opcheck(op.stereo_attention.registered, (q, k, v, w, 0.5, [0, 2, 1]))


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
        (lambda x: sa.ops.patch_attention(x, x, x, patch=0), "patch .* got 0"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(randn(1, 4, 2, 5))
