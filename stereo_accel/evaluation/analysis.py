"""How similar a dataset's patches are, within a view and across views."""

from collections.abc import Iterable

import torch
from torch import Tensor

from stereo_accel import metrics
from stereo_accel.data import Scene
from stereo_accel.evaluation.scores import Report, ScoreTable
from stereo_accel.kernels.runtime.checks import check_positive

BINS = 32


def analyse(scenes: Iterable[Scene], *, patch: int = 64) -> Report:
    """The mean correlation coefficient (CC) and mutual information (MI) of pairs of patches.

    Each view is cut into tiles. Every tile is paired with another, drawn with a fixed seed, of its
    own view and of the other view, and with the other view's tile at the same place.

    Args:
        scenes: The pairs.
        patch: The tiles' side, in pixels.

    Example:
        >>> list(sa.evaluation.analyse(sa.data.GeneratedScenes(1, (16, 32)), patch=8)["results"])
        ['intra-view', 'cross-view', 'cross-view, same place']
    """
    check_positive(patch=patch)
    table = ScoreTable()
    for scene in scenes:
        with table.scoring(scene):
            height, width = scene.left.shape[1:]
            count = (height // patch) * (width // patch)
            if count < 2:
                raise ValueError(f"{width}x{height} holds fewer than two {patch}x{patch} patches")
            order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
            tiles = torch.stack([_tiles(view, patch)[order] for view in (scene.left, scene.right)])
            others = tiles.roll(1, 1)
            pairings = {
                "intra-view": others,
                "cross-view": others.flip(0),
                "cross-view, same place": tiles.flip(0),
            }
            for row, partners in pairings.items():
                first, second = tiles.flatten(0, 1), partners.flatten(0, 1)
                # A constant patch has no correlation, so it is left out of that mean.
                if not (correlation := metrics.correlation(first, second).nanmean()).isnan():
                    table.add(row, {"CC": correlation})
                table.add(row, {"MI": metrics.mutual_information(first, second, BINS).mean()})
    protocol = (
        f"{patch}x{patch} RGB patches, paired at random unless at the same place; CC is Pearson's; "
        f"MI is in bits, from {BINS} bins; mean over scenes"
    )
    return table.report(task="analyse", protocol=protocol)


def _tiles(view: Tensor, patch: int) -> Tensor:
    tiles = view.unfold(1, patch, patch).unfold(2, patch, patch)
    return tiles.permute(1, 2, 0, 3, 4).flatten(0, 1)
