"""NAFSSR's blocks and iPASSR's dense blocks."""

import numpy as np
import pytest
import torch
from torch import nn

import stereo_accel as sa
from tests.acceleration.support import assert_same, fast_and_plain, operators
from tests.support import published
from tests.support.golden import golden_state_dict, golden_views, load_golden
from tests.support.parity import DEVICE, assert_matches_reference, randn, randomised


def image(channels=3, *size):
    return torch.rand(2, channels, *(size or (8, 12)), device=DEVICE, dtype=torch.float64)


MODELS = {
    "NAFSSR": (lambda: published.NAFSSR(2, 8, 2, 0.01, (3, 5)), [6], {"NAFBlock": 4, "SCAM": 2}),
    "SC-NAFSSR": (lambda: published.NAFSSR(2, 8, 2, 0.01, None, True), [6], {"NAFBlock": 4}),
    "NAFNet": (lambda: published.NAFNet(4, 1), [3], {"NAFBlock": 3}),
    "iPASSR": (lambda: published.IPASSR(2, 8), [3, 3], {"dense block": 18}),
}


class WithMode(nn.Module):
    """PASSRnet and iPASSR take the mode as an argument."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *views):
        return self.model(*views, *[int(self.training)] * (len(views) - 1))


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_stay_the_same(name):
    build, channels, swapped = MODELS[name]
    fast, plain = fast_and_plain(WithMode(randomised(build()).double()))
    report = assert_same(fast, plain, [image(c) for c in channels])
    assert report.accelerated == swapped


def test_the_stand_in_nafssr_is_the_published_one():
    golden, model = load_golden("nafssr"), published.NAFSSR(blocks=3).eval()
    model.load_state_dict(golden_state_dict(golden))
    with torch.no_grad():
        out = model(torch.cat(golden_views(golden), 1))
    np.testing.assert_allclose(out[0, :, ::5, ::5], golden["output"], atol=1e-4)


def test_the_stages_of_a_body_run_as_one_chain():
    model, x = published.NAFSSR(2, 8, 3, window=None).to(DEVICE).eval(), image(6, 2, 3)[:1].float()
    assert len(operators(model, x)) == 1
    model.body[1].module.blk.norm1.eps = 0.1
    assert len(operators(model, x)) == 3  # a stage, the edited stage's SCAM, a stage


class Clamped(published.NAFBlock):
    def forward(self, inp):
        return super().forward(inp).clamp(-100, 100)


class Detached(published.NAFBlock):
    def forward(self, inp):
        return super().forward(inp.detach())


class Normalising(torch.autograd.Function):
    """NAFNet's norm has a backward pass of its own."""

    @staticmethod
    def forward(ctx, x):
        centred = x - x.mean(1, keepdim=True)
        scale = (centred.square().mean(1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(y := centred * scale, scale)
        return y

    @staticmethod
    def backward(ctx, g):
        y, scale = ctx.saved_tensors
        return scale * (g - g.mean(1, keepdim=True) - y * (g * y).mean(1, keepdim=True))


class Clipping(Normalising):
    @staticmethod
    def backward(ctx, g):
        return Normalising.backward(ctx, g).clamp(-1e4, 1e4)


class OwnNorm(published.ChannelNorm):
    def __init__(self, function):
        super().__init__(8)
        self.function = function

    def forward(self, x):
        return self.function.apply(x) * self.weight[:, None, None] + self.bias[:, None, None]


def edited(edit):
    block = published.NAFBlock(8)
    edit(block)
    return block


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Clamped(8), "also runs clamp"),
        (lambda: Detached(8), "also runs detach"),
        (lambda: edited(lambda b: b.sca.append(nn.Sigmoid())), "also runs sigmoid"),
        (lambda: edited(lambda b: b.sca.append(nn.Dropout(1e-9))), "also runs dropout"),
        (lambda: edited(lambda b: setattr(b.norm2, "eps", 1e-5)), "values differ"),
        (lambda: edited(lambda b: setattr(b, "norm1", OwnNorm(Clipping))), "more than a formula"),
    ],
)
def test_an_edited_block_is_left_and_named_although_its_gains_are_still_zero(build, reason):
    model = nn.Sequential(edited(lambda b: setattr(b, "norm1", OwnNorm(Normalising))), build())
    report = assert_same(*fast_and_plain(model.double()), [image(8)], [True])
    assert report.accelerated == {"NAFBlock": 1}
    assert reason in next(each.reason for each in report.left if each.kind == "NAFBlock")


class Weighing(published.SCAM):
    def __init__(self, weigh):
        super().__init__(8)
        self.weigh = weigh

    def forward(self, x_l, x_r):
        queries = self.l_proj1(self.norm_l(x_l)), self.r_proj1(self.norm_r(x_r))
        scores = self.scale * published.row_scores(*queries)
        to_left = published.warp(self.weigh(scores).softmax(-1), self.r_proj2(x_r))
        to_right = published.warp(self.weigh(scores.mT).softmax(-1), self.l_proj2(x_l))
        return x_l + self.beta * to_left, x_r + self.gamma * to_right


def banded(scores):
    columns = torch.arange(scores.shape[-1], device=scores.device)
    return scores.masked_fill((columns[:, None] - columns).abs() > 16, -1e4)


def best_sixteen(scores):
    return scores.masked_fill(scores < scores.topk(min(16, scores.shape[-1]))[0][..., -1:], -1e4)


@pytest.mark.parametrize(("weigh", "when_narrow"), [(banded, {"SCAM": 1}), (best_sixteen, {})])
def test_a_scam_keeps_a_limit_on_its_search(weigh, when_narrow):
    fast, plain = fast_and_plain(randomised(Weighing(weigh)).double())
    for width, swapped in ((12, when_narrow), (30, {})):
        views = [image(8, 2, width) for _ in "lr"]
        assert assert_same(fast, plain, views, [False]).accelerated == swapped


class Crossing(published.Stages):
    def forward(self, *views):
        first = self[0](*views)
        return *self[2](*self[1](*first)[::-1]), first[0]


def test_stages_whose_views_are_crossed_or_returned_are_not_chained():
    model = randomised(Crossing(*published.NAFSSR(2, 4, 3).body)).double()
    report = assert_same(*fast_and_plain(model), [image(4), image(4)], [False])
    assert report.accelerated == {"NAFBlock": 6, "SCAM": 3}


@pytest.mark.parametrize("bidirectional", [False, True])
def test_parallax_attention_loads_the_published_layers_and_runs_the_kernels(bidirectional):
    theirs = randomised(published.BiPAM(4) if bidirectional else published.PAM(4)).eval()
    ours = sa.nn.ParallaxAttention(4, bidirectional=bidirectional).to(DEVICE).eval()
    ours.load_state_dict(theirs.state_dict())
    inputs = [3 * randn(1, c, 2, 14) for c in (4, 4, 16, 16)[: 2 + 2 * bidirectional]]
    result, expected = ours(*inputs), theirs(*inputs, 1)
    torch.testing.assert_close(
        (result.left, result.valid_left), (expected[0], expected[-1][0]), atol=1e-4, rtol=1e-4
    )

    class Tensors(nn.Sequential):
        def forward(self, *views):
            return [tensor for tensor in self[0](*views) if tensor is not None]

    assert_matches_reference(Tensors(ours), *inputs, ran=["match_statistics"], floor=1e-4)
