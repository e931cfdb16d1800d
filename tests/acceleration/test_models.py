"""Whole models that `accelerate` knows only by its general rules."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import stereo_accel as sa
from stereo_accel.kernels.runtime.recorder import Recorder
from tests.acceleration.support import FUSED, assert_same, fast_and_plain, operators, pair
from tests.support import published
from tests.support import published_models as models
from tests.support.golden import golden_state_dict, golden_views, load_golden
from tests.support.parity import DEVICE, randomised, relative_error

CORRELATION, CONCATENATION = "correlation volume", "concatenation volume"
LOOKUP, REGRESSION, CONTEXT = "correlation lookup", "disparity regression", "context upsampling"
# How to build it, what must be swapped besides its layers, and operators that must then run.
MODELS = {
    "GwcNet": (
        lambda: models.GwcNet(16, 4, 2, 1),
        {CORRELATION, CONCATENATION, REGRESSION},
        {"cost_volume", "soft_argmin"},
    ),
    "ACVNet": (
        lambda: models.ACVNet(16, 4, 2, 1),
        {CORRELATION, CONCATENATION, REGRESSION},
        {"cost_volume", "soft_argmin"},
    ),
    "OpenStereo": (
        lambda: models.OpenStereoPSMNet(16, 4, 1),
        {CONCATENATION, REGRESSION},
        {"expand_taps_folded", "soft_argmin"},
    ),
    "RAFT-Stereo": (
        lambda: models.RAFTStereo(2, 2, 2),
        {LOOKUP, "convex upsampling"},
        {"correlation_lookup", "convex_upsample"},
    ),
    "IGEV": (
        lambda: models.IGEV(16, 2, 2),
        {CORRELATION, LOOKUP, CONTEXT, REGRESSION},
        {"cost_volume", "correlation_lookup", "convex_upsample", "soft_argmin"},
    ),
    "FoundationStereo": (
        lambda: models.IGEV(16, 2, 1, foundation=True),
        {"cosine volume", CONCATENATION, CONTEXT, REGRESSION},
        {"cost_volume"},
    ),
    "LightStereo": (
        lambda: models.LightStereo(16, 4, 1),
        {CORRELATION, CONTEXT, REGRESSION},
        {"cost_volume", "convex_upsample", "soft_argmin"},
    ),
}


def never(*_, **__):
    """The convolutions' kernels have tests of their own, and are slow to interpret."""
    return False


@pytest.mark.parametrize("name", MODELS)
def test_one_line_keeps_keys_outputs_and_gradients_and_runs_the_kernels(name, monkeypatch):
    build, swapped, wanted = MODELS[name]
    fast, plain = fast_and_plain(randomised(build()))
    assert list(fast.state_dict()) == list(plain.state_dict())
    for mode in (True, False):
        report = assert_same(fast, plain, pair(dtype=torch.float32), [mode], 2e-3)
        assert set(report.accelerated) == {FUSED, *swapped}, report

    monkeypatch.setattr("stereo_accel.kernels.convolution.layer.use_kernel", never)
    assert wanted <= set(operators(fast, *pair(batch=1, width=16, dtype=torch.float32)))


def test_psmnet_gives_the_published_numbers():
    golden = load_golden("psmnet")
    model = published.PSMNet(int(golden["max_disparity"])).eval()
    model.load_state_dict(golden_state_dict(golden))
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    views = [((view - mean) / deviation).to(DEVICE) for view in golden_views(golden)]
    sa.accelerate(model.to(DEVICE), verbose=False)
    with torch.no_grad():
        model(*views)
        out = model(*views)
    assert {FUSED, CONCATENATION, REGRESSION} == set(sa.acceleration_report(model).accelerated)
    np.testing.assert_allclose(out[0, 0, ::3, ::3].cpu(), golden["output"], atol=0.01)


@pytest.mark.parametrize("name", ["GwcNet", "IGEV"])
def test_under_autocast_it_keeps_the_dtypes_and_is_as_accurate(name):
    fast, plain = fast_and_plain(randomised(MODELS[name][0]()).eval())
    views = pair(dtype=torch.float32)
    with torch.no_grad():
        exact = tree_leaves(plain(*views))
        with torch.autocast(DEVICE, torch.bfloat16):
            theirs, _, ours = (tree_leaves(model(*views)) for model in (plain, fast, fast))
    assert set(sa.acceleration_report(fast).accelerated) == {FUSED, *MODELS[name][1]}
    for mine, other, truth in zip(ours, theirs, exact, strict=True):
        assert mine.dtype == other.dtype
        assert relative_error(mine, truth) <= 2 * relative_error(other, truth)


@pytest.fixture
def recordings(monkeypatch):
    """Each function that a recording of a whole call was compiled to, or None."""
    found, compile_ = [], Recorder._compile
    monkeypatch.setattr(Recorder, "_compile", lambda *a: found.append(compile_(*a)) or found[-1])
    return found


@pytest.mark.gpu
def test_inference_on_the_compiled_kernels_and_in_a_cuda_graph(recordings):
    fast, plain = fast_and_plain(randomised(models.IGEV(16, 2, 1)).eval())
    graphed = sa.graphed(fast, warmup=4)
    with torch.no_grad():
        for _ in range(6):
            views = pair(batch=1, width=16, dtype=torch.float32)
            plain.classify.weight.mul_(1.1), fast.classify.weight.mul_(1.1)
            torch.testing.assert_close(graphed(*views), plain(*views), rtol=1e-3, atol=1e-3)
    report = sa.acceleration_report(fast)
    assert (set(report.accelerated), report.no_kernels) == ({FUSED, *MODELS["IGEV"][1]}, None)
    assert recordings[-1] is not None


ON_THE_KERNELS = {
    **{name: MODELS[name][0] for name in ("GwcNet", "OpenStereo", "RAFT-Stereo", "LightStereo")},
    "NAFSSR": lambda: published.NAFSSR(2, 16, 2, window=None),
}


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ON_THE_KERNELS)
def test_training_and_inference_on_the_compiled_kernels(name, recordings):
    """Each call has new views, and the last ones replay recorded launches."""
    fast, plain = fast_and_plain(randomised(ON_THE_KERNELS[name]()))
    for training in [True] * 5 + [False] * 4:
        views, found = pair(width=16, dtype=torch.float32), []
        for model in (fast, plain):
            with torch.set_grad_enabled(training):
                inputs = [torch.cat(views, 1)] if name == "NAFSSR" else views
                results = tree_leaves(model.train(training)(*inputs))
            if training:
                weights = [each for each in model.parameters() if each.requires_grad]
                loss = sum(result.square().mean() for result in results)
                gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
                results.append(torch.cat([gradient.flatten() for gradient in gradients]))
            found.append([*results, *model.buffers()])
        for ours, theirs in zip(*found, strict=True):
            assert relative_error(ours, theirs.double()) < 2e-3
    report = sa.acceleration_report(fast)
    assert report.accelerated
    assert report.no_kernels is None
    assert None not in recordings


class TwoHeads(nn.Module):
    def __init__(self, chained):
        super().__init__()
        self.chained, self.body = chained, published.rectified(published.normed(3, 4))
        self.first, self.second = published.conv(4, 4), published.conv(4, 4)

    def forward(self, x):
        first = self.first(features := self.body(x))
        return first, self.second(first if self.chained else features)


@pytest.mark.gpu
@pytest.mark.parametrize("chained", [False, True])
def test_training_on_the_compiled_kernels_when_the_loss_drops_an_output(chained):
    fast, plain = fast_and_plain(randomised(TwoHeads(chained)))
    for step in range(6):
        x, found = pair(height=4, width=8, dtype=torch.float32)[0], []
        for model in (fast, plain):
            outputs = model(x)
            loss = sum(output.sin().sum() for output in outputs[: 1 if step == 4 else 2])
            wanted = [outputs[0], *model.parameters()]
            found.append([torch.autograd.grad(loss, wanted, allow_unused=True), model.state_dict()])
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
    assert sa.acceleration_report(fast).accelerated == {FUSED: 1}
    assert ("Segment" in fast(x)[0].grad_fn.name()) != chained  # the backward pass is replayed
