from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from stereo_accel.kernels.convolution.activation import LayerOutput
from stereo_accel.kernels.convolution.layer import conv_norm_resized
from stereo_accel.kernels.convolution.resample import average_pool, reference, resize
from stereo_accel.kernels.runtime.backend import selected
from tests.support.parity import DTYPES, assert_matches_reference, randn, randomised

POOLING, RESIZING = ["average_pool", "average_pool_backward"], ["resize", "resize_backward"]
sizes = st.lists(st.integers(1, 11), min_size=2, max_size=3)


@given(sizes, st.sampled_from([2, 3, 16]), st.sampled_from([1, 20]), st.booleans())
def test_average_pool(size, window, channels, layout):
    x = randn(2, channels, *size, channels_last=layout)
    assert_matches_reference(partial(average_pool, window=window), x, ran=POOLING)


@given(sizes, st.sampled_from([2, 3, 16]))
def test_the_exported_pooling_is_the_same(size, window):
    x = randn(2, 3, *size)
    expected = reference.average_pool(x, window)
    torch.testing.assert_close(reference._average_pool_any_size(x, window), expected)


@settings(max_examples=10)
@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 13)), min_size=2, max_size=3),
    st.booleans(),
    st.booleans(),
)
def test_resize(sides, align_corners, layout):
    source, target = zip(*sides, strict=True)
    function = partial(resize, size=target, align_corners=align_corners)
    assert_matches_reference(function, randn(2, 3, *source, channels_last=layout), ran=RESIZING)


@pytest.mark.parametrize("dtype", DTYPES)
def test_model_shapes(dtype):
    volume, context = randn(1, 32, 2, 3, 4, dtype=dtype), randn(1, 32, 1, 3, dtype=dtype)
    assert_matches_reference(partial(average_pool, window=2), volume, ran=POOLING)
    assert_matches_reference(partial(resize, size=(4, 6, 8)), volume, ran=RESIZING)
    assert_matches_reference(partial(resize, size=(2, 200)), context, ran=RESIZING)


class Merge(torch.nn.Module):
    """Its meaning is the order of the reference: resize first."""

    def __init__(self, align_corners):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv3d(3, 5, 1, bias=False), torch.nn.BatchNorm3d(5)
        self.align_corners = align_corners

    def forward(self, x, skip):
        if selected() == "reference":
            large = F.interpolate(
                x, skip.shape[2:], mode="trilinear", align_corners=self.align_corners
            )
            return self.norm(self.conv(large)) + skip
        parts = LayerOutput(x), self.conv, self.norm, LayerOutput(skip)
        return conv_norm_resized(*parts, self.align_corners).value


@pytest.mark.parametrize(
    ("size", "large", "training", "align_corners", "ran"),
    [
        ((3, 2, 4), (6, 4, 8), True, False, "smooth_by_doubling"),
        ((1, 1, 1), (2, 2, 2), True, False, "smooth_by_doubling"),
        ((1, 2, 3), (2, 4, 6), True, True, "normalise_by_batch"),
        ((1, 2, 3), (2, 5, 6), True, False, "normalise_by_batch"),
        ((1, 2, 3), (2, 4, 6), False, False, "normalise_by_running"),
    ],
)
def test_a_projection_and_its_norm_run_before_resizing(size, large, training, align_corners, ran):
    module = randomised(Merge(align_corners)).train(training)
    x, skip = randn(4, 3, *size) + 1, randn(4, 5, *large, channels_last=False)
    assert_matches_reference(module, x, skip, ran=[ran, *RESIZING])


def test_registration():
    x = randn(1, 3, 2, 4, 5).requires_grad_()
    torch.library.opcheck(torch.ops.stereo_accel.average_pool, (x, 2))
    torch.library.opcheck(torch.ops.stereo_accel.resize, (x, [3, 5, 7], False, None))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="window"):
        average_pool(randn(1, 1, 2, 2), 0)
    with pytest.raises(ValueError, match=r"to \[0, 2\]"):
        resize(randn(1, 1, 2, 2), (0, 2))
