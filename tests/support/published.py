"""Stand-ins for users' code: eager models with the published structure, names and signatures.

They follow the papers' mathematics in the obvious way, and share nothing with the library.
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import nn


def conv(inputs, outputs, size=1, **options):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)


def gain(channels):
    return nn.Parameter(torch.zeros(1, channels, 1, 1))


def row_scores(query, key):
    return torch.einsum("bchi,bchj->bhij", query, key)


def warp(attention, value):
    return torch.einsum("bhij,bchj->bchi", attention, value)


def cleaned(valid):
    """PASSRnet's clean-up of one `[H, W]` NumPy mask."""

    def without_small(mask, size):
        labels = ndimage.label(mask, np.ones((3, 3)))[0]
        return mask & (np.bincount(labels.ravel())[labels] >= size)

    occluded = ~without_small(~without_small(~valid, 20), 10)
    y, x = np.mgrid[-3:4, -3:4]
    return ~ndimage.binary_closing(np.pad(occluded, 6), x * x + y * y <= 9)[6:-6, 6:-6]


def attended_pixels(attention):
    masks = (attention.detach().sum(2) > 0.1).cpu().numpy()
    return torch.from_numpy(np.stack([cleaned(mask) for mask in masks]))[:, None].to(attention)


class ChannelNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(torch.ones(channels)),
            nn.Parameter(torch.zeros(channels)),
        )
        self.eps = 1e-6

    def forward(self, x):
        x = x - x.mean(1, keepdim=True)
        x = x / (x.square().mean(1, keepdim=True) + self.eps).sqrt()
        return x * self.weight[:, None, None] + self.bias[:, None, None]


class LocalPool(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.kernel_size = list(window)

    def forward(self, x):
        rows, columns = map(min, self.kernel_size, x.shape[2:])
        if (rows, columns) == x.shape[2:]:
            return x.mean((2, 3), keepdim=True)
        sums = F.pad(x.cumsum(2).cumsum(3), (1, 0, 1, 0))
        sums = sums[:, :, rows:] - sums[:, :, :-rows]
        means = (sums[..., columns:] - sums[..., :-columns]) / (rows * columns)
        return F.pad(
            means, ((columns - 1) // 2, columns // 2, (rows - 1) // 2, rows // 2), "replicate"
        )


class NAFBlock(nn.Module):
    def __init__(self, c, window=None):
        super().__init__()
        self.conv1, self.conv2, self.conv3 = (
            conv(c, 2 * c),
            conv(2 * c, 2 * c, 3, groups=2 * c),
            conv(c, c),
        )
        self.sca = nn.Sequential(
            LocalPool(window) if window else nn.AdaptiveAvgPool2d(1), conv(c, c)
        )
        self.conv4, self.conv5 = conv(c, 2 * c), conv(c, c)
        self.norm1, self.norm2, self.beta, self.gamma = (
            ChannelNorm(c),
            ChannelNorm(c),
            gain(c),
            gain(c),
        )

    def forward(self, inp):
        gated = torch.mul(*self.conv2(self.conv1(self.norm1(inp))).chunk(2, 1))
        y = inp + self.beta * self.conv3(gated * self.sca(gated))
        return y + self.gamma * self.conv5(torch.mul(*self.conv4(self.norm2(y)).chunk(2, 1)))


class SCAM(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.scale, self.norm_l, self.norm_r = c**-0.5, ChannelNorm(c), ChannelNorm(c)
        self.l_proj1, self.r_proj1, self.beta, self.gamma = conv(c, c), conv(c, c), gain(c), gain(c)
        self.l_proj2, self.r_proj2 = conv(c, c), conv(c, c)

    def attend(self, x_l, x_r):
        scores = self.scale * row_scores(
            self.l_proj1(self.norm_l(x_l)), self.r_proj1(self.norm_r(x_r))
        )
        p, q = scores.softmax(-1), scores.mT.softmax(-1)
        views = (
            x_l + self.beta * warp(p, self.r_proj2(x_r)),
            x_r + self.gamma * warp(q, self.l_proj2(x_l)),
        )
        return views, p, q

    def forward(self, x_l, x_r):
        return self.attend(x_l, x_r)[0]


class SCAMWithLoss(SCAM):
    def forward(self, x_l, x_r, LR_left, LR_right, loss):
        views, p, q = self.attend(x_l, x_r)
        for own, other, image, source in ((p, q, LR_left, LR_right), (q, p, LR_right, LR_left)):
            valid, identity = attended_pixels(other), torch.eye(own.shape[-1]).to(own)
            photometric = (valid * (image - warp(own, source))).abs().mean()
            smoothness = own.diff(dim=1).abs().mean() + F.l1_loss(
                own[..., 1:, 1:], own[..., :-1, :-1]
            )
            cycle = ((own @ other - identity) * valid.transpose(1, 2)).abs().mean()
            loss = loss + 0.0025 * (photometric + 0.1 * smoothness + cycle)
        return *views, LR_left, LR_right, loss


class Stage(nn.Module):
    def __init__(self, block, fusion):
        super().__init__()
        self.blk, self.fusion = block, fusion

    def forward(self, left, right, *rest):
        return self.fusion(self.blk(left), self.blk(right), *rest)


class StochasticDepth(nn.Module):
    def __init__(self, drop_rate, module):
        super().__init__()
        self.drop_rate, self.module = drop_rate, module

    def forward(self, *inputs):
        if self.training and np.random.rand() < self.drop_rate:
            return inputs
        outputs = self.module(*inputs)
        if not (self.training and self.drop_rate):
            return outputs
        views = (torch.lerp(inputs[i], outputs[i], 1 / (1 - self.drop_rate)) for i in range(2))
        return *views, *outputs[2:]


class Stages(nn.Sequential):
    def forward(self, *inputs):
        for stage in self:
            inputs = stage(*inputs)
        return inputs


class NAFSSR(nn.Module):
    """Takes and gives both views stacked on the channel axis; SC-NAFSSR also gives its loss."""

    def __init__(
        self, scale=4, width=48, blocks=16, drop_rate=0.0, window=(45, 135), consistency=False
    ):
        super().__init__()
        self.scale, self.consistency, fusion = (
            scale,
            consistency,
            SCAMWithLoss if consistency else SCAM,
        )
        self.intro = conv(3, width, 3)
        stages = (Stage(NAFBlock(width, window), fusion(width)) for _ in range(blocks))
        self.body = Stages(*(StochasticDepth(drop_rate, stage) for stage in stages))
        self.up = nn.Sequential(conv(width, 3 * scale**2, 3), nn.PixelShuffle(scale))

    def forward(self, inp):
        views = inp.chunk(2, 1)
        results = self.body(*map(self.intro, views), *((*views, 0.0) if self.consistency else ()))
        out = torch.cat([self.up(results[0]), self.up(results[1])], 1)
        out = out + F.interpolate(inp, scale_factor=self.scale, mode="bilinear")
        return (out, results[-1]) if self.consistency else out


class NAFNet(nn.Module):
    def __init__(self, width=32, levels=2):
        super().__init__()
        widths = [width << level for level in range(levels)]
        self.intro, self.ending, self.middle = (
            conv(3, width, 3),
            conv(width, 3, 3),
            NAFBlock(width << levels),
        )
        self.encoders, self.decoders = (nn.ModuleList(map(NAFBlock, widths)) for _ in range(2))
        self.downs = nn.ModuleList(nn.Conv2d(c, 2 * c, 2, 2) for c in widths)
        self.ups = nn.ModuleList(conv(2 * c, 4 * c, bias=False) for c in widths)

    def forward(self, inp):
        x, skips = self.intro(inp), []
        for encoder, down in zip(self.encoders, self.downs, strict=True):
            skips.append(encoder(x))
            x = down(skips[-1])
        x = self.middle(x)
        for decoder, up in zip(self.decoders[::-1], self.ups[::-1], strict=True):
            x = decoder(F.pixel_shuffle(up(x), 2) + skips.pop())
        return inp + self.ending(x)


class Residual(nn.Module):
    def __init__(self, c, **options):
        super().__init__()
        self.body = nn.Sequential(
            conv(c, c, 3, **options), nn.LeakyReLU(0.1), conv(c, c, 3, **options)
        )

    def forward(self, x):
        return x + self.body(x)


class PAM(nn.Module):
    """PASSRnet's attention. As published, it overrides `__call__` and has no `forward`."""

    def __init__(self, c=64):
        super().__init__()
        self.b1, self.b2, self.b3 = conv(c, c), conv(c, c), conv(c, c)
        self.rb, self.fusion = Residual(c, bias=False), conv(2 * c + 1, c)

    def __call__(self, x_left, x_right, is_training):
        left, right = self.rb(x_left), self.rb(x_right)
        p, q = (
            row_scores(self.b1(a), self.b2(b)).softmax(-1)
            for a, b in ((left, right), (right, left))
        )
        valid = attended_pixels(q)
        out = self.fusion(torch.cat([warp(p, self.b3(x_right)), x_left, valid], 1))
        return (out, (p, q), (p @ q, q @ p), (valid, attended_pixels(p))) if is_training else out


class BiPAM(nn.Module):
    """iPASSR's attention."""

    def __init__(self, c=64):
        super().__init__()
        self.bq, self.bs = conv(4 * c, c, groups=4), conv(4 * c, c, groups=4)
        self.rb, self.bn = Residual(4 * c, groups=4), nn.BatchNorm2d(4 * c)

    def __call__(self, x_left, x_right, catfea_left, catfea_right, is_training):
        queries = self.bq(self.rb(self.bn(catfea_left))), self.bs(self.rb(self.bn(catfea_right)))
        scores = row_scores(*(query - query.mean(3, keepdim=True) for query in queries))
        p, q = scores.softmax(-1), scores.mT.softmax(-1)
        views, masks = [], []
        for own, other, x, source in ((p, q, x_left, x_right), (q, p, x_right, x_left)):
            relaxed = F.pad(own, (0, 0, 2, 2)).unfold(2, 5, 1).sum(-1)
            masks.append(torch.tanh(5 * (relaxed * other.mT).sum(-1).detach())[:, None])
            views.append(x * (1 - masks[-1]) + warp(own, source) * masks[-1])
        return (*views, (p, q), tuple(masks)) if is_training else tuple(views)


class DenseLayer(nn.Module):
    def __init__(self, inputs, growth):
        super().__init__()
        self.conv, self.relu = conv(inputs, growth, 3), nn.LeakyReLU(0.1)

    def forward(self, x):
        return torch.cat([x, self.relu(self.conv(x))], 1)


class DenseBlock(nn.Module):
    def __init__(self, c=64, layers=4, growth=24):
        super().__init__()
        self.conv = nn.Sequential(*(DenseLayer(c + i * growth, growth) for i in range(layers)))
        self.LFF = conv(c + layers * growth, c)

    def forward(self, x):
        return x + self.LFF(self.conv(x))


class PASSRnet(nn.Module):
    """With residual blocks in place of the published feature extractor, which is not replaced."""

    def __init__(self, scale=4, c=64):
        super().__init__()
        self.init_feature = nn.Sequential(conv(3, c, 3), *(Residual(c) for _ in range(3)))
        self.pam = PAM(c)
        tail = conv(c, c * scale**2), nn.PixelShuffle(scale), conv(c, 3, 3)
        self.upscale = nn.Sequential(*(Residual(c) for _ in range(4)), *tail)

    def forward(self, x_left, x_right, is_training):
        out = self.pam(self.init_feature(x_left), self.init_feature(x_right), is_training)
        return (self.upscale(out[0]), *out[1:]) if is_training else self.upscale(out)


class IPASSR(nn.Module):
    """Without the published channel attention and image skip, which are not replaced."""

    def __init__(self, scale=4, c=64):
        super().__init__()
        self.init_feature, self.merge, self.pam = conv(3, c, 3), conv(4 * c, c), BiPAM(c)
        self.deep_feature = nn.ModuleList(DenseBlock(c) for _ in range(4))
        fusion, tail = (DenseBlock(2 * c, 4, 32), conv(2 * c, c)), conv(c, c * scale**2)
        blocks = (DenseBlock(c) for _ in range(4))
        self.reconstruct = nn.Sequential(
            *fusion, *blocks, tail, nn.PixelShuffle(scale), conv(c, 3, 3)
        )

    def forward(self, x_left, x_right, is_training):
        stacks = []
        for x in map(self.init_feature, (x_left, x_right)):
            stacks.append(torch.cat([x := block(x) for block in self.deep_feature], 1))
        features = [self.merge(stack) for stack in stacks]
        warped = self.pam(*features, *stacks, is_training)
        views = (self.reconstruct(torch.cat([features[i], warped[i]], 1)) for i in range(2))
        return *views, *warped[2:]


def normed(inputs, outputs, size=3, stride=1, dilation=1, dims=2):
    kinds = (nn.Conv2d, nn.BatchNorm2d) if dims == 2 else (nn.Conv3d, nn.BatchNorm3d)
    layer = kinds[0](inputs, outputs, size, stride, dilation * (size // 2), dilation, bias=False)
    return nn.Sequential(layer, kinds[1](outputs))


def rectified(*layers):
    return nn.Sequential(*(each for layer in layers for each in (layer, nn.ReLU())))


class FeatureBlock(nn.Module):
    def __init__(self, inputs, outputs, stride, dilation):
        super().__init__()
        self.conv1 = rectified(normed(inputs, outputs, 3, stride, dilation))
        self.conv2 = normed(outputs, outputs, dilation=dilation)
        self.downsample = normed(inputs, outputs, 1, stride) if inputs != outputs else None

    def forward(self, x):
        return self.conv2(self.conv1(x)) + (self.downsample(x) if self.downsample else x)


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.firstconv = rectified(normed(3, 32, stride=2), normed(32, 32), normed(32, 32))
        stages = [(32, 32, 3, 1, 1), (32, 64, 16, 2, 1), (64, 128, 3, 1, 1), (128, 128, 3, 1, 2)]
        for number, (inputs, c, count, stride, dilation) in enumerate(stages, 1):
            rest = (FeatureBlock(c, c, 1, dilation) for _ in range(count - 1))
            self.add_module(
                f"layer{number}", nn.Sequential(FeatureBlock(inputs, c, stride, dilation), *rest)
            )
        for number in range(1, 5):
            layers = nn.AvgPool2d(128 >> number), normed(128, 32, 1), nn.ReLU()
            self.add_module(f"branch{number}", nn.Sequential(*layers))
        self.lastconv = nn.Sequential(normed(320, 128), nn.ReLU(), conv(128, 32, bias=False))

    def forward(self, x):
        shallow = self.layer2(self.layer1(self.firstconv(x)))
        deep = self.layer4(self.layer3(shallow))
        branches = (self.branch4, self.branch3, self.branch2, self.branch1)
        contexts = [F.interpolate(b(deep), deep.shape[2:], mode="bilinear") for b in branches]
        return self.lastconv(torch.cat([shallow, deep, *contexts], 1))


class Hourglass(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = rectified(normed(32, 64, stride=2, dims=3)), normed(64, 64, dims=3)
        self.conv3, self.conv4 = (rectified(normed(64, 64, stride=s, dims=3)) for s in (2, 1))
        self.conv5, self.conv6 = (
            nn.Sequential(nn.ConvTranspose3d(64, c, 3, 2, 1, 1, bias=False), nn.BatchNorm3d(c))
            for c in (64, 32)
        )

    def forward(self, x, first_encoded, decoded):
        encoded = F.relu(self.conv2(self.conv1(x)) + decoded)
        skip = encoded if first_encoded is None else first_encoded
        decoded = F.relu(self.conv5(self.conv4(self.conv3(encoded))) + skip)
        return self.conv6(decoded), skip, decoded


class PSMNet(nn.Module):
    """Takes normalised views whose sides are multiples of 16, and at least 256."""

    def __init__(self, maxdisp=192):
        super().__init__()
        self.maxdisp, self.feature_extraction = maxdisp, Features()
        self.dres0 = rectified(normed(64, 32, dims=3), normed(32, 32, dims=3))
        self.dres1 = nn.Sequential(normed(32, 32, dims=3), nn.ReLU(), normed(32, 32, dims=3))
        self.dres2, self.dres3, self.dres4 = Hourglass(), Hourglass(), Hourglass()
        self.classif1, self.classif2, self.classif3 = (
            nn.Sequential(normed(32, 32, dims=3), nn.ReLU(), nn.Conv3d(32, 1, 3, 1, 1, bias=False))
            for _ in range(3)
        )

    def forward(self, left, right):
        size = (self.maxdisp, *left.shape[2:])
        left, right = self.feature_extraction(left), self.feature_extraction(right)
        volume = left.new_zeros(len(left), 64, self.maxdisp // 4, *left.shape[2:])
        for d in range(self.maxdisp // 4):
            volume[:, :, d, :, d:] = torch.cat([left[..., d:], right[..., : right.shape[3] - d]], 1)
        x = self.dres0(volume)
        x = base = x + self.dres1(x)
        encoded, decoded, costs = None, 0, [0]
        for number in (1, 2, 3):
            x, encoded, decoded = getattr(self, f"dres{number + 1}")(x, encoded, decoded)
            x = x + base
            costs.append(costs[-1] + getattr(self, f"classif{number}")(x))
        levels = torch.arange(self.maxdisp, device=left.device)[:, None, None]
        maps = tuple(
            (F.interpolate(cost, size, mode="trilinear").softmax(2) * levels).sum(2)
            for cost in (costs[1:] if self.training else costs[-1:])
        )
        return maps if self.training else maps[0]
