"""Scores disparity maps against the ground truth."""

from collections.abc import Iterable

import torch
from torch import Tensor

from stereo_accel import metrics
from stereo_accel.data import Scene
from stereo_accel.evaluation.sgbm import semi_global_matching
from stereo_accel.evaluation.tally import Report, Tally
from stereo_accel.inference import Matcher


def evaluate_disparity(
    scenes: Iterable[Scene],
    matcher: Matcher,
    *,
    sgbm: bool = False,
    pooled: bool = False,
    within_range: bool = False,
) -> Report:
    """EPE, bad-pixel rates and D1, on all pixels with truth and on the non-occluded ones.

    `sgbm` adds OpenCV's matcher as a baseline. `pooled` weighs each pixel alike, as KITTI does,
    instead of each scene. `within_range` leaves out pixels whose truth is outside the range that
    is searched, as papers do on Scene Flow.
    """
    tally, levels = Tally(), matcher.range
    for scene in scenes:
        with tally.scoring(scene):
            if (truth := scene.disparity) is None:
                raise ValueError("it has no true disparity to score against")
            if within_range:
                truth = _only(truth, (truth >= levels.start) & (truth < levels.stop))
            maps = {"SGBM": semi_global_matching(scene.left, scene.right, levels)} if sgbm else {}
            maps["model"] = matcher.match(*matcher.prepare(scene.left, scene.right), levels)[
                0
            ].cpu()
            regions = {"": truth}
            if scene.non_occluded is not None:
                regions[", non-occluded"] = _only(truth, scene.non_occluded)
            for region, known in regions.items():
                for name, disparity in maps.items():
                    _score(tally, name + region, disparity, known, scene.foreground, pooled)
    protocol = (
        f"left view; disparities {levels.start} to {levels.stop} searched; pixels with truth"
        f"{' in that range' if within_range else ''}; mean over {'pixels' if pooled else 'scenes'}"
        "; EPE in pixels, the rest in percent"
    )
    if sgbm:
        protocol += "; SGBM is OpenCV's, with holes filled"
    return tally.report(task=matcher.task, protocol=protocol, model=matcher.describe())


def _only(truth: Tensor, mask: Tensor) -> Tensor:
    return truth.masked_fill(~mask, torch.nan)


def _score(
    tally: Tally,
    row: str,
    disparity: Tensor,
    truth: Tensor,
    foreground: Tensor | None,
    pooled: bool,
) -> None:
    def add(scores: dict[str, Tensor], known: Tensor) -> None:
        if pixels := int(known.isfinite().sum()):
            tally.add(row, scores, weight=pixels if pooled else 1)

    scores = {"EPE": metrics.end_point_error(disparity, truth)}
    scores |= {
        f"bad {limit}": metrics.bad_pixels(disparity, truth, limit) for limit in (1, 2, 3, 5)
    }
    add(scores | {"D1": metrics.d1(disparity, truth)}, truth)
    if foreground is not None:
        for name, mask in ("D1 bg", ~foreground), ("D1 fg", foreground):
            part = _only(truth, mask)
            add({name: metrics.d1(disparity, part)}, part)
