"""Stand-ins for today's stereo models, which `sa.accelerate` knows only by its general rules.

Each has the published model's volumes, lookups and ways of calling its layers, under other names.
The defaults give about the published widths, with smaller feature extractors and one GRU.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import published_helpers as helpers
from tests.support.published import conv, normed, rectified
from tests.support.published_helpers import expectation, grouped_volume, paired_volume

normed3d = partial(normed, dims=3)


class Residual(nn.Module):
    """RAFT's kind: its layers are attributes, and its convolutions have a bias."""

    def __init__(self, inputs, outputs, stride=1, norm=nn.BatchNorm2d):
        super().__init__()
        self.first, self.second = conv(inputs, outputs, 3, stride=stride), conv(outputs, outputs, 3)
        self.first_norm, self.second_norm, self.relu = norm(outputs), norm(outputs), nn.ReLU(True)
        self.shortcut = None
        if stride > 1 or inputs != outputs:
            self.shortcut = nn.Sequential(conv(inputs, outputs, stride=stride), norm(outputs))

    def forward(self, x):
        y = self.relu(self.first_norm(self.first(x)))
        y = self.second_norm(self.second(y))
        if self.shortcut is not None:
            x = self.shortcut(x)
        y += x
        return self.relu(y)


def encoder(c, outputs, norm=nn.BatchNorm2d):
    """To a quarter of the size."""
    blocks = Residual(3, c, 2, norm), Residual(c, 2 * c, 2, norm), Residual(2 * c, 2 * c, 1, norm)
    return nn.Sequential(*blocks, conv(2 * c, outputs))


class Hourglass(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.down = rectified(normed3d(c, 2 * c, stride=2), normed3d(2 * c, 2 * c))
        self.up = nn.Sequential(
            nn.ConvTranspose3d(2 * c, c, 3, 2, 1, 1, bias=False), nn.BatchNorm3d(c)
        )
        self.across = normed3d(c, c, 1)

    def forward(self, x):
        return F.relu(self.up(self.down(x)) + self.across(x), inplace=True)


def head(c):
    return nn.Sequential(normed3d(c, c), nn.ReLU(True), nn.Conv3d(c, 1, 3, 1, 1, bias=False))


class GwcNet(nn.Module):
    def __init__(self, maxdisp=192, c=32, groups=40, stacks=3):
        super().__init__()
        self.maxdisp, self.groups = maxdisp, groups
        self.features, self.narrow = encoder(c, 8 * groups), conv(8 * groups, 12)
        self.stem = rectified(normed3d(groups + 24, c), normed3d(c, c))
        self.glasses = nn.ModuleList(Hourglass(c) for _ in range(stacks))
        self.heads = nn.ModuleList(head(c) for _ in range(stacks))

    def volume(self, left, right):
        correlated = grouped_volume(left, right, self.maxdisp // 4, self.groups)
        paired = paired_volume(self.narrow(left), self.narrow(right), self.maxdisp // 4)
        return torch.cat((correlated, paired), 1)

    def forward(self, left, right):
        x, maps = self.stem(self.volume(self.features(left), self.features(right))), []
        for glass, classify in zip(self.glasses, self.heads, strict=True):
            x = glass(x)
            if self.training or glass is self.glasses[-1]:
                size = [self.maxdisp, left.size(2), left.size(3)]
                cost = F.interpolate(classify(x), size, mode="trilinear")
                cost = torch.squeeze(cost, 1)
                maps.append(expectation(F.softmax(cost, dim=1), self.maxdisp))
        return maps


class ACVNet(GwcNet):
    """Its correlation weights a concatenation whose left half is not masked."""

    def __init__(self, maxdisp=192, c=32, groups=40, stacks=2):
        super().__init__(maxdisp, c, groups, stacks)
        self.narrow, self.stem = conv(8 * groups, c), rectified(normed3d(2 * c, c), normed3d(c, c))
        self.attend = nn.Sequential(normed3d(groups, c), nn.ReLU(), Hourglass(c), head(c))

    def volume(self, left, right):
        weights = self.attend(grouped_volume(left, right, self.maxdisp // 4, self.groups))
        paired = paired_volume(self.narrow(left), self.narrow(right), self.maxdisp // 4, False)
        return F.softmax(weights, dim=2) * paired


class FrozenSum(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.sum = nn.Conv3d(1, 1, (depth, 1, 1), bias=False)
        self.temperature = 1.0
        del self.sum.weight
        self.sum.register_buffer("weight", torch.arange(float(depth)).view(1, 1, depth, 1, 1))

    def forward(self, cost):
        return self.sum(F.softmax(cost * self.temperature, dim=1).unsqueeze(1))[:, 0, 0]


class OpenStereoPSMNet(nn.Module):
    """It binds its builder with `partial`, passes dicts, and regresses with a convolution."""

    def __init__(self, maxdisp=192, c=32, stacks=3):
        super().__init__()
        self.maxdisp, self.build = maxdisp, partial(paired_volume, depth=maxdisp // 4)
        self.features, self.regress = encoder(c, c), FrozenSum(maxdisp)
        stem = rectified(normed3d(2 * c, c), normed3d(c, c))
        self.aggregate = nn.Sequential(stem, *(Hourglass(c) for _ in range(stacks)), head(c))

    def forward(self, left, right):
        cost = self.aggregate(self.build(self.features(left), self.features(right)))
        size = self.maxdisp, *left.shape[2:]
        parts = {"cost": F.interpolate(cost, size, mode="trilinear", align_corners=True)[:, 0]}
        return {"disp_pred": self.regress(parts["cost"])}


class Update(nn.Module):
    def __init__(self, samples, c, masks):
        super().__init__()
        self.motion, self.step, self.mask = conv(samples, c), conv(c, 1, 3), conv(c, masks)
        self.gates, self.proposal = conv(2 * c, 2 * c, 3), conv(2 * c, c, 3)

    def forward(self, state, samples):
        motion = F.relu(self.motion(samples))
        keep, reset = self.gates(torch.cat([state, motion], 1)).sigmoid().chunk(2, 1)
        proposed = self.proposal(torch.cat([reset * state, motion], 1)).tanh()
        state = keep * state + (1 - keep) * proposed
        return state, self.step(state), self.mask(state)


class RAFTStereo(nn.Module):
    def __init__(self, c=64, iterations=12, levels=4):
        super().__init__()
        self.iterations, self.levels, self.halvings = iterations, levels, 2
        self.features, self.context = encoder(c, 4 * c, nn.InstanceNorm2d), encoder(c, 2 * c)
        self.update = Update(9 * levels, 2 * c, 144)

    def enlarge(self, flow, logits):
        factor = 2**self.halvings
        shares = logits.unflatten(1, (1, 9, -1)).softmax(2)
        mixed = (shares * helpers.neighbours(factor * flow)[:, :, :, None]).sum(2)
        return F.pixel_shuffle(mixed.flatten(1, 2), factor)

    def forward(self, left, right):
        state, maps = self.context(left).tanh(), []
        kind = helpers.RowPyramid
        lookup = kind(self.features(left).float(), self.features(right).float(), self.levels)
        flow = torch.zeros_like(state[:, :2], dtype=torch.float32)
        columns = torch.arange(state.shape[3], device=state.device)
        for iteration in range(self.iterations):
            flow = flow.detach()
            state, step, logits = self.update(state, lookup(columns + flow).to(state.dtype))
            step = step.repeat(1, 2, 1, 1)
            step[:, 1] = 0.0
            flow = flow + step
            if self.training or iteration == self.iterations - 1:
                maps.append(self.enlarge(flow, logits)[:, :1])
        return maps


class Switched(nn.Module):
    """IGEV's kind of layer: flags choose its parts, and it makes its activation in each call."""

    def __init__(self, convolution, normed=True, activated=True):
        super().__init__()
        self.convolution, self.norm = convolution, nn.BatchNorm3d(convolution.out_channels)
        self.normed, self.activated = normed, activated

    def forward(self, x):
        x = self.convolution(x)
        if self.normed:
            x = self.norm(x)
        if self.activated:
            x = nn.LeakyReLU()(x)
        return x


class IGEV(nn.Module):
    """With `foundation`, it has FoundationStereo's two volumes, and keeps its taps in a tensor."""

    def __init__(self, maxdisp=192, c=64, iterations=12, foundation=False):
        super().__init__()
        self.maxdisp, self.iterations, self.foundation = maxdisp, iterations, foundation
        self.features, self.context = encoder(c // 2, 96), encoder(c, 2 * c)
        self.narrow = conv(96, 12) if foundation else None
        self.register_buffer("taps", torch.arange(-4.0, 5.0), persistent=False)
        self.stem = Switched(nn.Conv3d(32 if foundation else 8, 8, 3, 1, 1, bias=False))
        self.down = Switched(nn.Conv3d(8, 16, 3, 2, 1, bias=False))
        self.up = Switched(nn.ConvTranspose3d(16, 8, 4, 2, 1, bias=False))
        self.merge, self.classify = Switched(nn.Conv3d(16, 8, 1)), nn.Conv3d(8, 1, 3, 1, 1)
        self.update, self.spread = Update(162, 2 * c, 32), nn.ConvTranspose2d(32, 9, 4, 4)

    def forward(self, left, right):
        state, depth = self.context(left).tanh(), self.maxdisp // 4
        left, right = self.features(left), self.features(right)
        if self.foundation:
            cosines = grouped_volume(left, right, depth, 8, helpers.group_cosines)
            paired = paired_volume(self.narrow(left), self.narrow(right), depth, masked=False)
            volume = torch.cat([cosines, paired], dim=1)
        else:
            volume = grouped_volume(left, right, depth, 8)
        volume = self.stem(volume)
        volume = self.merge(torch.cat((self.up(self.down(volume)), volume), dim=1))
        probability = F.softmax(self.classify(volume).squeeze(1), dim=1)
        disparity = expectation(probability, depth).float()
        taps = self.taps if self.foundation else torch.linspace(-4, 4, 9)
        lookup = helpers.GeometryPyramid(left.float(), right.float(), volume.float(), taps)
        columns = torch.arange(left.shape[3], device=left.device).float()
        columns, maps = columns[:, None].repeat(len(left), left.shape[2], 1, 1), [disparity]
        for iteration in range(self.iterations):
            disparity = disparity.detach()
            state, step, mask = self.update(state, lookup(disparity, columns).to(state.dtype))
            disparity = disparity + step
            if self.training or iteration == self.iterations - 1:
                shares = F.softmax(self.spread(mask), 1)
                maps.append(helpers.mix_at_full_size(disparity * 4.0, shares))
        return maps


class Inverted(nn.Module):
    def __init__(self, c, growth=4):
        super().__init__()
        wide = growth * c
        self.widen = nn.Sequential(conv(c, wide, bias=False), nn.BatchNorm2d(wide), nn.ReLU6(True))
        spatial = conv(wide, wide, 3, groups=wide, bias=False)
        self.spatial = nn.Sequential(spatial, nn.BatchNorm2d(wide), nn.ReLU6(True))
        self.narrow = normed(wide, c, 1)

    def forward(self, x):
        return x + self.narrow(self.spatial(self.widen(x)))


class LightStereo(nn.Module):
    def __init__(self, maxdisp=192, c=24, blocks=7):
        super().__init__()
        self.depth = maxdisp // 4
        self.features = nn.Sequential(encoder(c // 2, c), Inverted(c), Inverted(c))
        self.aggregate = nn.Sequential(*(Inverted(self.depth) for _ in range(blocks)))
        self.spread = nn.ConvTranspose2d(c, 9, 4, 4)

    def forward(self, left, right):
        left, right = self.features(left), self.features(right)
        cost = self.aggregate(helpers.flat_volume(left, right, self.depth))
        disparity = expectation(F.softmax(cost, dim=1), self.depth)
        shares = F.softmax(self.spread(left), 1)
        return helpers.mix_at_full_size(disparity * 4.0, shares.float())
