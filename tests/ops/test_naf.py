import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stereo_accel as sa
from stereo_accel.kernels.restoration import tiling
from stereo_accel.kernels.restoration.naf import (
    bands,
    chain,
    chain_backward,
    naf_chain,
    op,
    reference,
)
from stereo_accel.kernels.restoration.naf.pooling import window_mean
from tests.support.parity import (
    DEVICE,
    DTYPES,
    GPU,
    OperatorLog,
    assert_matches_reference,
    randn,
    randomised,
    relative_error,
)

CHAIN = ["naf_chain", "naf_chain_backward"]
HALVES = DTYPES[1:]


class Body(torch.nn.Module):
    def __init__(self, channels, depth, **options):
        super().__init__()
        self.blocks = torch.nn.ModuleList(sa.nn.NAFBlock(channels) for _ in range(depth))
        self.fusions = torch.nn.ModuleList(sa.nn.SCAM(channels) for _ in range(depth))
        self.options = options

    def weights(self):
        return [[each.fused_tensors() for each in kind] for kind in (self.blocks, self.fusions)]

    def forward(self, x):
        return naf_chain(x, *self.weights(), **self.options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "window", "channels_last"),
    [((2, 48, 3, 7), None, True), ((1, 10, 18, 5), (4, 3), False), ((1, 96, 1, 1), (2, 2), True)],
)
def test_block(shape, window, channels_last, dtype):
    block = randomised(sa.nn.NAFBlock(shape[1], pool_window=window)).to(dtype)
    x = randn(*shape, dtype=dtype, channels_last=channels_last)
    assert_matches_reference(block, x, ran=CHAIN)


@pytest.mark.gpu
def test_every_row_of_a_depthwise_filter_gets_its_gradient():
    """Only the compiled kernel can lose a variable that its loop should carry."""
    block, x = randomised(sa.nn.NAFBlock(48)), randn(1, 48, 6, 20)
    gradients = []
    for backend in ("kernel", "reference"):
        with sa.backend(backend):
            gradients += torch.autograd.grad(block(x).square().sum(), block.conv2.weight)
    for ours, expected in zip(*(gradient.unbind(2) for gradient in gradients), strict=True):
        assert relative_error(ours, expected) < 1e-4


@pytest.mark.gpu
def test_the_widest_block_fits_shared_memory_with_tf32_off():
    block, x = randomised(sa.nn.NAFBlock(128, pool_window=(2, 9))), randn(1, 128, 4, 20)
    with torch.no_grad():
        with sa.backend("kernel"):
            ours = block(x)
        with sa.backend("reference"):
            assert relative_error(ours, block(x)) < 1e-5


@pytest.mark.parametrize("autocast", [None, *HALVES])
@pytest.mark.parametrize("shape", [(2, 12, 2, 37), (1, 128, 1, 3)])
def test_scam(shape, autocast):
    scam = randomised(sa.nn.SCAM(shape[1]))
    assert_matches_reference(scam, randn(*shape), randn(*shape), ran=CHAIN, autocast=autocast)


@pytest.mark.parametrize("autocast", [None, *HALVES])
@pytest.mark.parametrize(
    ("depth", "options"),
    [
        (2, {"window": (2, 9), "return_queries": True}),
        (3, {"gains": torch.tensor([1.5, 0, 1.5], device=DEVICE), "return_queries": True}),
    ],
)
def test_chain(depth, options, autocast):
    body = randomised(Body(8, depth, **options))
    assert_matches_reference(body, randn(2, 8, 3, 11), ran=CHAIN, autocast=autocast)


@pytest.mark.parametrize("dtype", DTYPES)
def test_blocks_too_wide_to_fuse_still_use_the_spatial_kernels(dtype):
    body = randomised(Body(136, 1)).to(dtype)
    ran = ["depthwise_gate", "depthwise_gate_backward", "attention"]
    assert_matches_reference(body, randn(2, 136, 2, 3, dtype=dtype), ran=ran)


@pytest.mark.parametrize(
    ("shape", "depth", "window", "dtype"),
    [
        ((2, 8, 2, 70), 2, (1, 50), torch.half),
        ((2, 32, 2, 3), 3, None, torch.half),
        ((2, 48, 3, 5), 2, (2, 2), torch.float),
    ],
)
def test_inference_in_place_or_not(shape, depth, window, dtype, monkeypatch):
    """Under autocast. Inference stores no queries, so its attention is not training's."""
    monkeypatch.setattr(chain, "FOLDED_AT_ONCE", 1)
    body, x = randomised(Body(shape[1], depth, window=window)), randn(*shape, dtype=dtype)
    with torch.no_grad():
        with sa.backend("reference"):
            expected, given = body(x.float())[0], x.clone()
        with sa.backend("kernel"), torch.autocast(DEVICE, torch.half), OperatorLog() as log:
            out = body(x)[0]
            assert relative_error(out, expected) < 2e-3 and torch.equal(x, given)
            body.options["overwrite"] = True
            assert torch.equal(body(x)[0], out)
    assert log.names == ["naf_chain", "naf_chain_in_place"]


@pytest.mark.filterwarnings("ignore:overflow")  # NumPy's, in the pass that is then repeated
@pytest.mark.parametrize("folded_keys", [False, True])
@pytest.mark.parametrize("score", [-400, -70, -45, 45, 70, 400])
def test_scores_beyond_the_range_of_a_softmax_without_a_maximum(score, folded_keys, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", folded_keys)
    body, x = randomised(Body(16, 1)), randn(2, 16, 2, 21)
    x[:, 0] += 40  # so every pixel's first channel is nearly 4 after LayerNorm
    scam = body.fusions[0]
    with torch.no_grad():
        scam.norm_r.weight[0], scam.r_proj1.weight[0, 0], scam.l_proj1.bias[0] = 1, 1, score
        with sa.backend("kernel"):
            ours = body(x)[0]
        with sa.backend("reference"):
            error = relative_error(ours, body.double()(x.double())[0])
    assert error < (3e-3 if folded_keys and GPU else 1e-5)


def test_a_chain_of_blocks_alone_adds_its_partial_sums_in_groups(monkeypatch):
    class Blocks(Body):
        def weights(self):
            return super().weights()[0], []

    # Room for the partial sums of two blocks.
    monkeypatch.setattr(chain_backward, "PARTIAL_BYTES", 2 * 800)
    blocks, x = randomised(Blocks(4, 3, window=(1, 2))), randn(1, 4, 2, 3)
    assert_matches_reference(blocks, x, ran=CHAIN)
    expected = blocks(x)
    with sa.backend("kernel"), torch.no_grad():
        torch.testing.assert_close(blocks(x), expected)


@pytest.mark.unchecked
@pytest.mark.parametrize("backend", ["kernel", "auto"])
def test_a_skipped_block_is_not_computed_and_gets_gradients_of_zero(backend):
    gains = torch.tensor([0.0, 2.0], device=DEVICE)
    body, x = randomised(Body(4, 2, gains=gains, return_queries=True)), randn(2, 4, 2, 3)
    skipped = [*body.blocks[0].parameters(), *body.fusions[0].parameters()]
    expected = body(x)
    with torch.no_grad():  # any use of these would spread
        body.blocks[0].conv2.weight.fill_(torch.nan), body.fusions[0].l_proj1.bias.fill_(torch.nan)
    with sa.backend(backend):
        out, queries = body(x.requires_grad_())
    torch.testing.assert_close((out, queries), expected)
    d_x, *d_skipped = torch.autograd.grad(out.sum() + queries[0].sum(), [x, *skipped])
    assert d_x.isfinite().all() and not any(gradient.any() for gradient in d_skipped)


@given(
    size=st.tuples(st.integers(1, 9), st.integers(1, 6)),
    window=st.none() | st.tuples(st.integers(1, 7), st.integers(1, 7)),
    rows=st.sampled_from([1, 2, 4, 20]),
)
def test_bands_of_rows_give_the_whole_image(size, window, rows):
    body, x = randomised(Body(4, 2, window=window)).cpu(), torch.randn(4, 4, *size)
    expected, given = body(x)[0], x.clone()
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(tiling, "TILE_PIXELS", 0)
        patch.setattr(bands, "BAND_VALUES", rows * size[1] * 4)
        patch.setattr(bands, "MOST_THREADS", 1), patch.setattr(bands, "FEWEST_GATED_ROWS", 1)
        patch.delattr(reference, "naf_chain")
        torch.testing.assert_close(body(x)[0], expected)
    assert torch.equal(x, given)


@given(length=st.integers(1, 150), size=st.integers(1, 140), dim=st.sampled_from([1, 2]))
def test_windows_shift_to_stay_inside_the_image(length, size, dim):
    x = randn(1, length, 2, 3, channels_last=False).transpose(1, dim).contiguous().requires_grad_()
    side = min(size, length)
    starts = [min(max(i - (side - 1) // 2, 0), length - side) for i in range(length)]
    expected = torch.stack([x.narrow(dim, start, side).mean(dim) for start in starts], dim)
    window = (size, 1) if dim == 1 else (1, size)
    torch.testing.assert_close(reference.local_mean(x, window).expand_as(x), expected)
    torch.testing.assert_close(window_mean(x.detach(), dim, size, "tf32x3"), expected)
    grad = torch.randn_like(x)
    transposed = window_mean(grad, dim, size, "tf32x3", transposed=True)
    torch.testing.assert_close(transposed, torch.autograd.grad(expected, x, grad)[0])


@pytest.mark.parametrize("dtype", HALVES)
def test_local_pooling_survives_sums_past_the_largest_half(dtype):
    x = (3000 + 100 * randn(1, 1, 200, 8, channels_last=False)).to(dtype)
    exact = reference.local_mean(x.double(), (1, 135))
    for pooled in (window_mean(x, 2, 135, "tf32"), reference.local_mean(x, (1, 135))):
        assert relative_error(pooled, exact) < torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", HALVES)
def test_updates_below_half_precision_accumulate_in_the_residual_stream(dtype):
    update, body = torch.finfo(dtype).eps / 8, Body(8, 6).to(DEVICE)
    with torch.no_grad():
        for block in body.blocks:
            block.conv5.weight.zero_(), block.conv5.bias.fill_(update), block.gamma.fill_(1)
        with sa.backend("kernel"), torch.autocast(DEVICE, dtype):
            out = body(torch.ones(2, 8, 1, 2, device=DEVICE))[0]
    torch.testing.assert_close(out - 1, torch.full_like(out, 6 * update), atol=0, rtol=0.01)


def test_folded_weights_never_go_stale():
    block, other = (randomised(sa.nn.NAFBlock(8)) for _ in range(2))
    optimiser, x = torch.optim.Adam(block.parameters(), 0.1, fused=True), randn(1, 8, 2, 3)
    changes = (optimiser.step, lambda: block.load_state_dict(other.state_dict()), block.half)
    for change in changes:
        with sa.backend("kernel"):
            block(x).sum().backward()
            change()
            x = x.to(block.beta.dtype)
            ours = block(x)
        with sa.backend("reference"):
            assert relative_error(ours, block(x)) < 4 * torch.finfo(x.dtype).eps + 1e-5


def test_training_keeps_five_tensors_a_block():
    body, x, kept = Body(16, 3).to(DEVICE), randn(2, 16, 2, 20), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t)
    with sa.backend("kernel"), hooks:
        body(x)
    assert sum(t.numel() for t in kept if t.shape[-3:] == (2, 20, 16)) == 3 * 5 * x.numel()


def test_registration():
    blocks, fusions = randomised(Body(4, 1)).weights()
    x = randn(2, 1, 3, 4, channels_last=False).requires_grad_()
    settings = 1, None, x.dtype, x.dtype
    parameters = [tensor for layer in (*blocks, *fusions) for tensor in layer]
    torch.library.opcheck(op.naf_chain.registered, (x, parameters, *settings, None, True, True))
    arguments = x.detach(), None, [tensor.detach() for tensor in parameters], *settings[:3]
    torch.library.opcheck(op.naf_chain_in_place.registered, arguments, test_utils="test_schema")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sa.nn.NAFBlock(5)(x), r"5 channels, got \[1, 4, 2, 3\]"),
        (lambda x: sa.nn.NAFBlock(4)(x.half()), "float16 and the weights are torch.float32"),
        (lambda x: sa.nn.NAFBlock(4).to("meta")(x), "weights are on meta"),
        (lambda x: sa.nn.NAFBlock(4, pool_window=(0, 3)), r"pool_window .* \(0, 3\)"),
        (lambda x: sa.nn.SCAM(4)(x, x[..., 1:]), "left and right differ in size"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.zeros(1, 4, 2, 3))
