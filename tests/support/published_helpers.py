"""Stand-ins for the helper functions and small classes that users' disparity models call."""

import torch
import torch.nn.functional as F


def group_means(a, b, groups):
    return (a * b).unflatten(1, (groups, -1)).mean(2)


def group_cosines(a, b, groups):
    a, b = (F.normalize(x.unflatten(1, (groups, -1)).float(), dim=2) for x in (a, b))
    return (a * b).sum(2)


def grouped_volume(left, right, depth, groups, compare=group_means):
    batch, _, height, width = left.shape
    volume = left.new_zeros(batch, groups, depth, height, width)
    for d in range(min(depth, width)):
        volume[:, :, d, :, d:] = compare(left[..., d:], right[..., : width - d], groups)
    return volume


def flat_volume(left, right, depth):
    """LightStereo's, with the disparities as channels."""
    planes = []
    for d in range(depth):
        planes.append((left * F.pad(right, (d, 0))[..., : left.shape[3]]).mean(1))
    return torch.stack(planes, 1)


def paired_volume(left, right, depth, masked=True):
    """GwcNet masks the left view where the right has no match. ACVNet does not."""
    batch, channels, height, width = left.shape
    volume = left.new_zeros(batch, 2 * channels, depth, height, width)
    for d in range(depth):
        start = d if masked else 0
        volume[:, :channels, d, :, start:] = left[..., start:]
        volume[:, channels:, d, :, d:] = right[..., : max(width - d, 0)]
    return volume


def expectation(probability, depth):
    assert probability.dim() == 4
    values = torch.arange(depth, dtype=probability.dtype, device=probability.device)
    return torch.sum(probability * values.view(1, depth, 1, 1), 1, keepdim=True)


def neighbours(coarse):
    return F.unfold(coarse, 3, padding=1).view(len(coarse), -1, 9, *coarse.shape[2:])


def mix_at_full_size(coarse, shares):
    """IGEV's and LightStereo's context upsampling."""
    return (F.interpolate(neighbours(coarse)[:, 0], shares.shape[2:]) * shares).sum(1)


def sample(level, x, taps):
    """`level` is `[pixels, C, 1, W']`, and the result `[pixels, C * taps]`."""
    columns = x.reshape(-1, 1, 1) + taps.to(x.device).flatten()
    grid = torch.stack([2 * columns / (level.shape[3] - 1) - 1, torch.zeros_like(columns)], -1)
    return F.grid_sample(level, grid.to(level.dtype), align_corners=True).flatten(1)


def halved(level, count):
    levels = [level]
    for _ in range(count - 1):
        levels.append(F.avg_pool2d(levels[-1], (1, 2)))
    return levels


def all_pairs(left, right):
    scores = torch.einsum("bchi,bchj->bhij", left, right) / left.shape[1] ** 0.5
    return scores.reshape(-1, 1, 1, right.shape[3])


class RowPyramid:
    """RAFT-Stereo's. It is called with `[B, 2, H, W]` coordinates."""

    def __init__(self, left, right, count=4, radius=4):
        self.levels, self.radius = halved(all_pairs(left, right), count), radius

    def __call__(self, coordinates):
        batch, _, height, width = coordinates.shape
        taps = torch.arange(-self.radius, self.radius + 1, device=coordinates.device)
        parts = [sample(p, coordinates[:, 0] / 2**i, taps) for i, p in enumerate(self.levels)]
        return torch.cat(parts, 1).view(batch, height, width, -1).permute(0, 3, 1, 2).contiguous()


class GeometryPyramid:
    """IGEV's."""

    def __init__(self, left, right, geometry, taps, count=2):
        rows = geometry.permute(0, 3, 4, 1, 2).flatten(0, 2)[:, :, None]
        self.geometry, self.scores = halved(rows, count), halved(all_pairs(left, right), count)
        self.taps = taps

    def __call__(self, disparity, columns):
        batch, _, height, width = disparity.shape
        match, parts = columns.flatten() - disparity.flatten(), []
        for i, (geometry, scores) in enumerate(zip(self.geometry, self.scores, strict=True)):
            parts.append(sample(geometry, disparity / 2**i, self.taps))
            parts.append(sample(scores, match / 2**i, self.taps))
        return torch.cat(parts, 1).view(batch, height, width, -1).permute(0, 3, 1, 2).contiguous()
