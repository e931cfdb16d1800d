import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stereo_accel as sa
from stereo_accel.kernels.attention import consistency
from stereo_accel.kernels.attention.match_statistics import match_statistics, op, reference
from stereo_accel.kernels.attention.valid_mask import valid_mask
from tests.support.golden import golden_views, load_golden
from tests.support.parity import (
    DEVICE,
    DTYPES,
    OperatorLog,
    assert_matches_reference,
    randn,
    relative_error,
)
from tests.support.published import cleaned

BACKENDS = ["reference", "kernel"]


def assert_cleaned_like_scipy(valid):
    expected = np.stack([cleaned(sample) for sample in valid])
    for backend in BACKENDS:
        with sa.backend(backend), OperatorLog() as log:
            actual = valid_mask(torch.from_numpy(valid).float().to(DEVICE))
        assert log.names == ["clean_occlusions"] * (backend == "kernel")
        np.testing.assert_array_equal(actual.cpu(), expected)
    # Unwatched, a CPU labels the regions directly.
    np.testing.assert_array_equal(valid_mask(torch.from_numpy(valid).float()), expected)


@given(st.integers(0, 99), st.integers(1, 30), st.integers(1, 30), st.floats(0.55, 0.85))
def test_masks_are_cleaned_sample_by_sample(seed, height, width, share):
    assert_cleaned_like_scipy(np.random.default_rng(seed).random((1, height, width)) < share)


def test_thin_regions_on_either_side_of_the_limit_and_in_neighbouring_samples():
    valid = np.ones((2, 17, 60), bool)
    valid[:, 0, :19] = valid[0, 8, :20] = valid[1, 8] = valid[0, 16, :10] = valid[1, 16, 10:20] = (
        False
    )
    assert_cleaned_like_scipy(valid)


def test_the_loss_matches_the_published_code():
    golden = load_golden("consistency")
    queries = [torch.from_numpy(golden[f"query_{v}"])[None].float() for v in ("left", "right")]
    queries = [query.to(DEVICE).requires_grad_() for query in queries]
    loss = sa.losses.stereo_consistency(*queries, *(v.to(DEVICE) for v in golden_views(golden)))
    for name, term in loss._asdict().items():
        assert term.item() == pytest.approx(float(golden[name]), abs=1e-6)
    gradient = torch.autograd.grad(loss.total, queries[0])[0][0].cpu()
    assert relative_error(gradient, torch.from_numpy(golden["gradient_left"])) < 1e-3
    received = match_statistics(*queries, 0.25).received[:, 0]
    for index, view in enumerate(("left", "right")):
        np.testing.assert_array_equal(received[index].cpu() > 0.1, golden[f"raw_valid_{view}"])
        np.testing.assert_array_equal(valid_mask(received)[index].cpu(), golden[f"valid_{view}"])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "reach"), [((2, 6, 2, 5), 0), ((1, 20, 1, 35), 0), ((1, 4, 1, 9), 2)]
)
def test_statistics_kernels(shape, reach, dtype):
    assert_matches_reference(
        lambda left, right: match_statistics(left, right, 0.7, reach=reach),
        *(randn(*shape, dtype=dtype) for _ in range(2)),
        ran=["match_statistics"] + ["match_statistics_backward"] * (reach == 0),
    )


@pytest.mark.parametrize("shape", [(1, 8, 3, 12), (1, 4, 1, 1)])
def test_loss_kernels(shape):
    images = [torch.rand(1, 3, *shape[2:], device=DEVICE) for _ in range(2)]
    ran = ["match_statistics_backward", "attention_backward", "clean_occlusions"]
    inputs = (3 * randn(*shape), 3 * randn(*shape), *images)
    assert_matches_reference(sa.losses.stereo_consistency, *inputs, ran=ran)


def test_the_reference_joins_its_chunks_of_rows(monkeypatch):
    left, right = randn(2, 4, 5, 6), randn(2, 4, 5, 6)
    whole = reference.match_statistics(left, right, 0.5, 0)
    monkeypatch.setattr(reference, "CHUNK_SCORES", 3 * 36)
    torch.testing.assert_close(reference.match_statistics(left, right, 0.5, 0), whole)
    torch.testing.assert_close(reference.attention_received(left, right, 0.5), whole[0][1])


@given(st.integers(1, 3), st.integers(1, 7), st.integers(0, 3))
def test_agreement_counts_coming_back_within_reach(height, width, reach):
    left, right = torch.randn(2, 2, 4, height, width)
    scores = torch.einsum("bchi,bchj->bhij", left, right)
    there, back = scores.softmax(-1), scores.mT.softmax(-1)
    near = (torch.arange(width)[:, None] - torch.arange(width)).abs() <= reach
    expected = torch.stack([(p @ q * near).sum(-2) for p, q in ((there, back), (back, there))])
    torch.testing.assert_close(reference.agreement(left, right, 1.0, reach), expected)


def test_stored_maps_in_recomputed_chunks_give_the_loss_of_rows(monkeypatch):
    inputs = [*3 * torch.randn(2, 3, 4, 4, 9), *torch.rand(2, 3, 3, 4, 9)]
    monkeypatch.setattr(consistency, "CHUNK_SCORES", 2 * 4 * 81)
    monkeypatch.setattr(consistency, "KEPT_SCORES", 0)
    inputs = [x.requires_grad_() for x in inputs]
    results = []
    for scores in (reference.CHUNK_SCORES, 3 * 81):
        monkeypatch.setattr(reference, "CHUNK_SCORES", scores)
        loss = sa.losses.stereo_consistency(*inputs)
        results.append([*loss, *torch.autograd.grad(loss.total, inputs)])
    torch.testing.assert_close(*results)


def test_kernels_leave_out_the_samples_that_are_not_kept():
    left, right = (randn(2, 4, 2, 5).requires_grad_() for _ in range(2))
    kept = torch.tensor([0.0, 1.0], device=DEVICE)
    results = []
    for backend in BACKENDS:
        with sa.backend(backend):
            statistics = torch.stack(match_statistics(left, right, 0.5, kept=kept))
        statistics = statistics * kept[:, None, None] if backend == "reference" else statistics
        results.append([statistics, *torch.autograd.grad(statistics.square().sum(), (left, right))])
    torch.testing.assert_close(*results)


def test_registration():
    left, right = (randn(1, 1, 3, 4, channels_last=False).requires_grad_() for _ in range(2))
    torch.library.opcheck(op.match_statistics.registered, (left, right, 0.5, 0, None))


def test_images_of_another_size_are_named():
    query, image = randn(1, 4, 2, 6), randn(1, 3, 8, 24)
    with pytest.raises(ValueError, match=r"query_left and left .*\[1, 3, 8, 24\]"):
        sa.losses.stereo_consistency(query, query, image, image)
