"""A coarse-to-fine disparity network built from `sa.ops` and `sa.nn`. Give a number of steps.

The first stage searches the whole range at 1/8 size. Each later one doubles the size, and tries a
few hypotheses around each pixel's estimate.
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler

import stereo_accel as sa
from stereo_accel.data import RandomCrops, open_dataset

MAX_DISPARITY, CHANNELS, GROUPS = 64, 32, 8
STRIDES = (8, 4, 2)


def enlarge(disparity: Tensor, size: torch.Size) -> Tensor:
    """Resize a `[B, H, W]` map. Its values are in pixels, so they grow with its width."""
    resized = F.interpolate(disparity[:, None], size, mode="bilinear")[:, 0]
    return resized * (size[1] / disparity.shape[2])


class Cascade(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.halvings = nn.ModuleList(
            sa.nn.ConvNorm2d(n, CHANNELS, stride=2, activation=nn.LeakyReLU(0.1))
            for n in (3, CHANNELS, CHANNELS)
        )
        self.exchange = sa.nn.SCAM(CHANNELS, heads=2, max_offset=16)
        self.scorers = nn.ModuleList(
            sa.nn.FusedSequential(
                sa.nn.ConvNorm3d(GROUPS, 16, activation=nn.ReLU()), nn.Conv3d(16, 1, 3, padding=1)
            )
            for _ in STRIDES
        )

    def forward(self, left: Tensor, right: Tensor) -> Tensor | list[Tensor]:
        """A `[B, H, W]` disparity map, or in training one from each stage."""
        features = torch.cat([left, right]).contiguous(memory_format=torch.channels_last)
        pyramid = []
        for halving in self.halvings:
            features = halving(features)
            pyramid.insert(0, features.chunk(2))

        views = self.exchange(*pyramid[0])
        levels = MAX_DISPARITY // STRIDES[0]
        volume = sa.ops.cost_volume(*views, levels, kind="cosine", groups=GROUPS)
        maps = [sa.ops.soft_argmin(self.scorers[0](volume)[:, 0])]

        steps = torch.linspace(-2, 2, 5, device=left.device)[:, None, None]
        for views, scorer in zip(pyramid[1:], self.scorers[1:], strict=True):
            hypotheses = enlarge(maps[-1], views[0].shape[2:])[:, None] + steps  # [B, 5, H, W]
            volume = sa.ops.cost_volume(*views, hypotheses, kind="cosine", groups=GROUPS)
            maps.append(sa.ops.soft_argmin(scorer(volume)[:, 0], values=hypotheses, top_k=3))
        maps = [enlarge(each, left.shape[2:]) for each in maps]
        return maps if self.training else maps[-1]


def train(steps: int, crop: tuple[int, int] = (128, 256)) -> Cascade:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Cascade().to(device)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    crops = RandomCrops(open_dataset("generated"), crop)  # or ("kitti2015", FOLDER)
    for batch in DataLoader(crops, 2, sampler=RandomSampler(crops, num_samples=2 * steps)):
        batch = batch.to(device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            maps = model(batch.left, batch.right)
        losses = torch.stack([sa.losses.smooth_l1(m, batch.disparity, MAX_DISPARITY) for m in maps])
        optimiser.zero_grad()
        losses.sum().backward()
        optimiser.step()
        print("loss of each stage:", *(f"{loss:.2f}" for loss in losses.tolist()))
    return model


if __name__ == "__main__":
    train(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
