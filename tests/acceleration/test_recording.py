"""A replayed `forward` means what it meant, however it is written."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.acceleration.support import FUSED, assert_same, fast_and_plain, pair
from tests.support import published
from tests.support.parity import DEVICE, randomised


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.other = nn.Conv3d(2, 2, 3, padding=1), nn.Conv3d(2, 3, 2, stride=2)
        self.norm, self.relu, self.__gain = nn.BatchNorm3d(2), nn.ReLU(inplace=True), 2

    def forward(self, x):
        return self.__gain * self.norm(self.conv(x))


class ChangesTheInput(Layers):
    def forward(self, x):
        x = x.detach().clone()
        with torch.no_grad():
            y = self.norm(self.conv(x))
            self.relu(x)
            z = self.norm(self.conv(x))
            x[0] = 1
            w = self.norm(self.conv(x))
            x += 1
        return y, z, w


class KeepsAnAlias(Layers):
    def forward(self, x):
        y = self.norm(self.conv(x))
        alias = y
        y += x
        self.relu(y)
        return alias


class UsesEveryStage(Layers):
    def forward(self, x):
        a = self.conv(x)
        b = self.norm(a)
        c = F.relu(b)
        return a, b, c, self.other(c).new_ones(c.shape)


class AsksForAnEarlierShape(Layers):
    def forward(self, x):
        y = self.norm(self.conv(x))
        z = self.other(y)
        return torch.ones(y.shape), torch.ones(z.size()), z


class ReadsTheStatistics(Layers):
    def forward(self, x):
        first, second = self.norm(self.conv(x)), self.norm(self.conv(2 * x))
        self.norm(x)
        return self.norm.running_mean * 1, second.relu() + first.relu()


class NeedsContiguity(Layers):
    def forward(self, x):
        y = self.norm(self.conv(x))
        return torch.cat([y, y + x], 1).view(-1), y.view(len(y), -1)


class Loops(Layers):
    def forward(self, x, *rest, scale=3, **options):
        kept = []
        for index in range(4):
            y = self.norm(self.conv(x))
            if index == 1:
                continue
            x = self.relu(y) if index else y + x
            kept.append(y)
            if index == 2:
                break
        while len(kept) < 4:
            kept += [F.leaky_relu(y, 0.2) * scale]
        return kept


class HasOtherScopes(Layers):
    def forward(self, x):
        y = self.norm(self.conv(x))
        try:
            z = super().forward(y)
        finally:
            later = lambda: y + z  # noqa: E731
        return [later(), super().forward(x), *(self.norm(each) for each in (y, z))]


class Comprehends(Layers):
    def forward(self, x):
        y = self.norm(self.conv(x))
        return [layer(y) for layer in (self.conv, self.other, self.norm)]


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient


class HandsItOn(Layers):
    def step(self, x):
        return self.conv(x).relu()

    def forward(self, x):
        y = Scaled.apply(self.norm(self.conv(x)))
        return checkpoint(self.step, self.norm(y), use_reentrant=False)


class Decorated(Layers):
    @torch.no_grad()
    def forward(self, x):
        return self.norm(self.conv(x))


class Regresses(Layers):
    def forward(self, x):
        cost = F.interpolate(self.norm(x)[:, :1], scale_factor=2, mode="trilinear")
        values = torch.arange(8, device=x.device).view(1, -1, 1, 1).square()
        first = (F.softmax(-cost[:, 0], dim=1) * values).sum(1)
        probability = cost.squeeze(1).softmax(1)
        second = torch.sum(values * probability, 1, keepdim=True)
        across = (x[:, 0].softmax(1) * torch.arange(6, device=x.device)).sum(1)
        return first, second, probability.amax(1), across


class ChangesItsLogits(Layers):
    def forward(self, x):
        logits = self.norm(x)[:, 0].clone()
        probability = logits.softmax(1)
        logits.zero_()
        return (probability * torch.arange(4, device=x.device)[:, None, None]).sum(1)


class AddsToTheShortcut(Layers):
    def forward(self, x):
        shortcut = 2 * x
        flat = shortcut.flatten()
        shortcut += self.norm(self.conv(x))
        return self.relu(shortcut), flat


class AsksForTypes(Layers):
    def forward(self, x):
        y = super(self.__class__, self).forward(x)
        return y * (type(self) is AsksForTypes) * (type(self.norm) is nn.BatchNorm3d)


class ReusesABuffer(Layers):
    def frames(self, x):
        buffer = torch.empty_like(x)
        for gain in (1, 2, 3):
            yield buffer.copy_(gain * x)

    @torch.no_grad()
    def forward(self, x):
        return [self.norm(self.conv(frame)) for _, frame in enumerate(self.frames(x))]


@pytest.mark.parametrize("kind", Layers.__subclasses__())
def test_it_gives_plain_pytorchs_result(kind):
    x = torch.randn(2, 2, 4, 4, 6, dtype=torch.float64, device=DEVICE)
    report = assert_same(*fast_and_plain(randomised(kind()).double()), [x])
    left = UsesEveryStage, HasOtherScopes, HandsItOn, ChangesItsLogits
    assert bool(report.accelerated) != (kind in left), report


class NormAndActivation(nn.BatchNorm2d):
    """Like timm's `BatchNormAct2d`, it asserts, counts and normalises by itself."""

    def __init__(self, channels):
        super().__init__(channels)
        self.drop, self.act = nn.Identity(), nn.ReLU6(inplace=True)

    def forward(self, x):
        torch._assert(x.ndim == 4, f"{x.ndim} axes")
        if self.training:
            self.num_batches_tracked.add_(1)
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        x = F.batch_norm(x, *tensors, self.training, self.momentum, self.eps)
        return self.act(self.drop(x))


@pytest.mark.parametrize("norm", [NormAndActivation, nn.SyncBatchNorm])
def test_other_kinds_of_batch_norm_are_fused(norm):
    model = randomised(nn.Sequential(published.conv(3, 4, 3), norm(4))).double()
    for mode in (True, False):
        report = assert_same(*fast_and_plain(model), pair()[:1], [mode])
        assert (report.accelerated, report.left) == ({FUSED: 1}, [])


class Weighing(nn.Module):
    """PSMNet makes such a layer in each call."""

    def __init__(self, depth, step):
        super().__init__()
        self.values = torch.tensor(range(0, depth * step, step), device=DEVICE).view(1, -1, 1, 1)

    def forward(self, probability):
        return torch.sum(probability * self.values.data, 1)


class MakesItsRegression(nn.Module):
    step = 1

    def forward(self, cost):
        probability = F.softmax(cost, dim=1)
        return Weighing(cost.shape[1], self.step)(probability)


def test_a_layer_that_is_made_in_each_call_follows_its_settings():
    fast, plain = fast_and_plain(MakesItsRegression())
    for step in (1, 2):
        fast.step = plain.step = step
        report = assert_same(fast, plain, pair(5)[:1])
        assert report.accelerated == {"disparity regression": 1}, report
