from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import stereo_accel as sa
from stereo_accel.kernels.disparity.soft_argmin import op, reference
from tests.support.parity import DEVICE, DTYPES, assert_matches_reference, randn

RAN = ["soft_argmin", "soft_argmin_backward"]


def stored_whole(cost, size, align_corners):
    logits = F.interpolate(cost[:, None], size, mode="trilinear", align_corners=align_corners)
    return (logits[:, 0].softmax(1) * torch.arange(size[0])[:, None, None]).sum(1)


@settings(max_examples=30)
@given(
    shape=st.tuples(*[st.integers(1, 5)] * 3),
    size=st.tuples(*[st.integers(1, 13)] * 3),
    align_corners=st.booleans(),
)
def test_reference_is_interpolate_softmax_and_mean(shape, size, align_corners):
    cost = torch.randn(2, *shape, dtype=torch.float64)
    actual = sa.nn.SoftArgmin(align_corners=align_corners)(cost, size)
    torch.testing.assert_close(actual, stored_whole(cost, size, align_corners))


def test_reference_recomputes_a_large_volume_instead_of_keeping_it(monkeypatch):
    monkeypatch.setattr(reference, "CACHED_ELEMENTS", 2000)
    monkeypatch.setattr(reference, "STORED_ELEMENTS", 2000)
    cost, size = torch.randn(1, 8, 6, 8, dtype=torch.float64, requires_grad=True), (32, 24, 32)
    saved = {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() // 8
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        result = sa.ops.soft_argmin(cost, size)
    assert sum(saved.values()) < 32 * 24 * 32 / 8
    gradients = [
        torch.autograd.grad(r.sum(), cost) for r in (result, stored_whole(cost, size, False))
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("align_corners", [False, True])
def test_four_times_larger(dtype, align_corners):
    function = partial(sa.ops.soft_argmin, size=(12, 8, 20), align_corners=align_corners)
    assert_matches_reference(function, 3 * randn(1, 3, 2, 5, dtype=dtype), ran=RAN, floor=1e-5)


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((2, 16, 1, 33), (21, 1, 40)),  # several backward tiles along levels and columns
        ((1, 2, 9, 1), (3, 11, 1)),  # and along rows
        ((1, 9, 5, 7), (4, 2, 3)),  # shrinking leaves cells with no output
        ((1, 1, 1, 1), (5, 2, 3)),
        ((1, 3, 3, 3), (1, 1, 1)),
        ((0, 3, 2, 2), (6, 4, 4)),
    ],
)
@pytest.mark.parametrize("align_corners", [False, True])
def test_awkward_sizes(shape, size, align_corners):
    function = partial(sa.ops.soft_argmin, size=size, align_corners=align_corners)
    assert_matches_reference(function, 2 * randn(*shape, channels_last=False), ran=RAN)


@given(
    shape=st.tuples(st.integers(2, 9), st.integers(1, 3), st.integers(1, 6)),
    size=st.tuples(st.integers(2, 14), st.integers(1, 4), st.integers(1, 9)),
    align_corners=st.booleans(),
)
def test_any_ratio_with_an_expanded_gradient(shape, size, align_corners):
    def function(cost):
        return sa.ops.soft_argmin(cost, size, align_corners=align_corners).sum(2)

    assert_matches_reference(function, randn(1, *shape), ran=RAN)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize("shape", [(2, 37, 5, 7), (1, 2, 1, 1), (0, 3, 2, 2)])
def test_without_resizing(shape, last, dtype):
    cost = 3 * randn(*shape, dtype=dtype, channels_last=last)
    assert_matches_reference(sa.ops.soft_argmin, cost, ran=RAN, floor=1e-5)


@pytest.mark.parametrize("size", [None, (11, 3, 5)])
def test_values_take_the_place_of_the_indices(size):
    cost, depth = randn(2, 4, 2, 3), size[0] if size else 4
    values = torch.randn(2 * depth, device=DEVICE)[::2] * 10
    assert_matches_reference(partial(sa.ops.soft_argmin, size=size, values=values), cost, ran=RAN)
    shifted = sa.ops.soft_argmin(cost, size, values=torch.arange(depth, device=DEVICE) * 2 - 5)
    torch.testing.assert_close(shifted, sa.ops.soft_argmin(cost, size) * 2 - 5)
    with pytest.raises(ValueError, match=rf"values must be \[{depth}\]"):
        sa.ops.soft_argmin(cost, size, values=values[1:])


@pytest.mark.parametrize("top_k", [None, 3])
@pytest.mark.parametrize("size", [None, (9, 5, 4)])
def test_the_reference_gathers_the_likeliest_hypotheses(size, top_k, monkeypatch):
    monkeypatch.setattr(reference, "CACHED_ELEMENTS", 150)
    cost = torch.randn(2, 5, 3, 2, dtype=torch.float64)
    logits = F.interpolate(cost[:, None], size or (5, 3, 2), mode="trilinear", align_corners=True)
    values = torch.randn_like(logits[:, 0])
    kept = logits[:, 0].topk(top_k or values.shape[1], 1)
    expected = (kept.values.softmax(1) * values.gather(1, kept.indices)).sum(1)
    actual = sa.nn.SoftArgmin(align_corners=True, top_k=top_k)(cost, size, values)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("top_k", [None, 3])
@pytest.mark.parametrize(
    ("shape", "size", "last"),
    [
        ((2, 19, 5, 14), None, False),
        ((1, 24, 3, 5), None, True),
        ((2, 9, 2, 33), (14, 3, 40), False),  # several backward tiles along levels and columns
        ((1, 2, 9, 1), (5, 11, 2), True),  # and along rows
    ],
)
def test_each_pixel_has_its_own_values(shape, size, last, top_k, dtype):
    def function(cost, values):
        return sa.ops.soft_argmin(cost, size, values=values, top_k=top_k)

    cost = 2 * randn(*shape, dtype=dtype, channels_last=last)
    values = 10 * randn(shape[0], *(size or shape[1:]), channels_last=not last)
    assert_matches_reference(function, cost, values, ran=RAN, floor=1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, under the interpreter
@pytest.mark.parametrize("backend", ["reference", "kernel"])
def test_top_k_with_ties_masked_levels_and_nan(backend):
    cost = torch.full((1, 20, 1, 4), -torch.inf, device=DEVICE)
    cost[0, [3, 9, 18], 0, 0], cost[0, 17, 0, 1], cost[..., 2:] = 1, 5, 0
    cost[0, 11, 0, 3] = torch.nan
    with sa.backend(backend):
        result = sa.ops.soft_argmin(cost.requires_grad_(), top_k=2)
        resized = sa.ops.soft_argmin(cost[..., 2:3], (50, 1, 1), top_k=4)
    assert result[0, 0, :3].tolist() == [6, 17, 0.5]
    assert result[0, 0, 3].isnan()
    assert resized.item() == 1.5
    result.sum().backward()
    assert cost.grad[0, :, 0, 0].nonzero().flatten().tolist() == [3, 9]


@pytest.mark.parametrize("size", [None, (8, 3, 5)])
def test_the_result_may_be_changed_in_place(size):
    assert_matches_reference(
        lambda cost: sa.ops.soft_argmin(cost, size).mul_(4), randn(1, 4, 2, 3), ran=RAN
    )


def test_masked_levels_weigh_nothing():
    cost = randn(1, 40, 2, 6)[..., ::2]
    cost[:, :20] = -torch.inf
    assert_matches_reference(sa.ops.soft_argmin, cost, ran=RAN)


def test_a_peak_far_above_every_resized_logit():
    cost = torch.full((1, 4, 1, 1), -60000.0, device=DEVICE).half()
    cost[:, 2] = 60000
    with sa.backend("kernel"):
        result = sa.ops.soft_argmin(cost.requires_grad_(), (16, 1, 1))
    result.sum().backward()
    assert result.item() == pytest.approx(9.5)
    assert cost.grad.isfinite().all()


@pytest.mark.parametrize("backend", ["reference", "kernel"])
def test_result_is_float32_under_autocast(backend):
    cost = torch.full((1, 200, 1, 1), -torch.inf, device=DEVICE).half()
    cost[:, 198:] = 0
    with sa.backend(backend), torch.autocast(DEVICE, torch.bfloat16):
        result = sa.ops.soft_argmin(cost)
    assert (result.dtype, result.item()) == (torch.float32, 198.5)


@pytest.mark.parametrize("size", [None, (3, 2, 3)])
def test_registration(size):
    cost, values = (randn(1, *shape).requires_grad_() for shape in ((3, 2, 2), size or (3, 2, 2)))
    torch.library.opcheck(op.soft_argmin.registered, (cost, values, size, False, 2, True))


@pytest.mark.parametrize("backend", ["reference", "kernel"])
def test_compiles_once_for_every_image_size(backend):
    def function(cost):
        return sa.ops.soft_argmin(cost, (5, cost.shape[2], 2 * cost.shape[3]))

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    with sa.backend(backend):
        for cost, stance in (
            (randn(1, 4, 2, 3), "default"),
            (randn(1, 4, 3, 5), "fail_on_recompile"),
        ):
            with torch.compiler.set_stance(stance):
                torch.testing.assert_close(compiled(cost), function(cost))


@pytest.mark.parametrize(
    ("shape", "size", "message"),
    [
        ((1, 1, 4, 2, 2), None, r"cost must be \[B, D, H, W\], got \[1, 1, 4, 2, 2\]"),
        ((1, 0, 2, 2), None, r"cost must have a disparity and a pixel, got \[1, 0, 2, 2\]"),
        ((1, 4, 2, 2), (8, 8), r"size must be three positive integers .* got \(8, 8\)"),
        ((1, 4, 2, 2), (8, 0, 8), "size must be three positive integers"),
    ],
)
def test_bad_arguments_are_named(shape, size, message):
    with pytest.raises(ValueError, match=message):
        sa.ops.soft_argmin(torch.zeros(shape), size)
