"""Every public operator and module in one form: a module, and its inputs at any size."""

import pytest
import torch
from torch import nn

import stereo_accel as sa
from tests.support.parity import GPU, randn, randomised


class Call(nn.Module):
    """Calls `function(*modules, *inputs)` and returns the tensors among its results."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *inputs):
        results = self.function(*self.parts, *inputs)
        results = results if isinstance(results, tuple) else (results,)
        return [result for result in results if result is not None]


def module(build):
    return lambda: Call(lambda layer, *inputs: layer(*inputs), build())


def operator(function, **options):
    return lambda: Call(lambda *inputs: function(*inputs, **options))


def volume_conv():
    layer = nn.Conv3d(16, 8, 3, bias=False)
    return Call(lambda conv, *views: sa.ops.cost_volume_conv(*views, conv.weight, 3), layer)


def lookup(scores, x):
    return sa.ops.correlation_lookup([scores.permute(0, 2, 3, 1)], x + 3, 1)


def biased(position, *views):
    return sa.ops.stereo_attention(*views, heads=2, bias=position(views[0].shape[3]))


def likeliest(cost, values):
    return sa.ops.soft_argmin(cost, values=values, top_k=2)


# Name: how to build it, and the channels of each input.
SUBJECTS = {
    "epipolar_attention": (operator(sa.ops.epipolar_attention), [8, 8, 3]),
    "stereo_attention": (operator(sa.ops.stereo_attention, disparities=range(-1, 3)), [8] * 4),
    "patch_attention": (operator(sa.ops.patch_attention, patch=4), [8] * 3),
    "cost_volume_conv": (volume_conv, [8, 8]),
    "correlation_lookup": (operator(lookup), [7, 1]),
    "convex_upsample": (operator(sa.ops.convex_upsample, factor=2), [1, 36]),
    "stereo_consistency": (operator(sa.losses.stereo_consistency), [8, 8, 3, 3]),
    "CostVolume": (module(lambda: sa.nn.CostVolume(3, kind="correlation", groups=2)), [8, 8]),
    "sampled volume": (operator(sa.ops.cost_volume, kind="correlation", groups=2), [8, 8, 3]),
    "SoftArgmin": (module(sa.nn.SoftArgmin), [5]),
    "likeliest hypotheses": (operator(likeliest), [5, 5]),
    "biased attention": (lambda: Call(biased, sa.nn.PositionBias(2, 1)), [8] * 4),
    "ConvNorm2d": (module(lambda: sa.nn.ConvNorm2d(8, 8, activation=nn.LeakyReLU(0.5))), [8, 8]),
    "NAFBlock": (module(lambda: sa.nn.NAFBlock(8)), [8]),
    "SCAM": (module(lambda: sa.nn.SCAM(8)), [8, 8]),
    "PatchAttention": (module(lambda: sa.nn.PatchAttention(8, 4)), [8, 8]),
    "PixelAttention": (module(lambda: sa.nn.PixelAttention(8)), [8, 8]),
    "ParallaxAttention": (module(lambda: sa.nn.ParallaxAttention(8)), [8, 8]),
    "ResidualDenseBlock": (module(lambda: sa.nn.ResidualDenseBlock(8, 1, 8)), [8]),
}


class Subject:
    def __init__(self, name):
        build, self.channels = SUBJECTS[name]
        self.name, self.module = name, randomised(build())
        # The interpreter cannot run CUDA C++, whose own tests run it on the host instead.
        self.has_kernel = GPU or name != "CostVolume"

    def inputs(self, batch=1, height=2, width=3, **options):
        return [randn(batch, channels, height, width, **options) for channels in self.channels]

    def kernels(self):
        return sa.backend("kernel" if self.has_kernel else "reference")

    def results(self, inputs, call=None):
        """Outputs, then gradients. Those of `sum` arrive expanded, with strides of 0."""
        inputs = [x.detach().requires_grad_() for x in inputs]
        # FlopCounterMode cannot follow autograd.grad into a module that is given leaves.
        outputs = (self.module if call is None else call)(*(x.view_as(x) for x in inputs))
        leaves = [*inputs, *self.module.parameters()]
        total = sum(output.sum() for output in outputs)
        return [*outputs, *torch.autograd.grad(total, leaves, materialize_grads=True)]

    def expected(self, inputs):
        with sa.backend("reference"):
            return self.results(inputs)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-3)


@pytest.fixture(params=SUBJECTS)
def subject(request):
    return Subject(request.param)
