"""Scores disparity maps against the ground truth."""

from collections.abc import Iterable, Iterator
from itertools import product

import torch
from torch import Tensor, nn

from stereo_accel import metrics
from stereo_accel.data import Scene
from stereo_accel.data.units import check_result_scale, check_truth_scale
from stereo_accel.evaluation.saved import SavedResults
from stereo_accel.evaluation.scores import Report, ScoreTable
from stereo_accel.evaluation.sgbm import fill_holes, semi_global_matching
from stereo_accel.inference import Matcher
from stereo_accel.models.disparity.network import CostVolumeNetwork

DEFAULT_RANGE = range(192)


def evaluate_disparity(
    scenes: Iterable[Scene],
    matcher: Matcher | nn.Module | SavedResults,
    *,
    sgbm: bool = False,
    pooled: bool = False,
    within_range: bool = False,
    disparities: range | None = None,
) -> Report:
    """EPE, bad-pixel rates and D1, on all pixels with truth and on the non-occluded ones.

    Truth or results with the wrong scale or sign raise `ValueError`.

    Args:
        scenes: Pairs with their true disparity.
        matcher: A `Matcher`, any module that it accepts, or saved results. Their holes are
            filled, and their `density` is the percentage of pixels that had a value.
        sgbm: Adds OpenCV's matcher as a baseline.
        pooled: Averages over pixels, as KITTI does, instead of over scenes.
        within_range: Leaves out pixels whose truth is out of range, as papers do on Scene Flow.
        disparities: The range to search: by default the matcher's, or 0 to 192 if it has none.

    Returns:
        The protocol, the model, and each score under `["results"][row]` and by scene.

    Example:
        >>> scenes = sa.data.GeneratedScenes(1, (32, 64))
        >>> report = sa.evaluation.evaluate_disparity(scenes, sa.load("sled-net", max_disparity=32))
        >>> list(report["results"])
        ['model', 'model, non-occluded']
    """
    source = Matcher(matcher) if isinstance(matcher, nn.Module) else matcher
    table, levels = ScoreTable(), disparities or getattr(source, "range", None) or DEFAULT_RANGE
    builtin = isinstance(getattr(source, "model", None), CostVolumeNetwork)
    for scene in scenes:
        with table.scoring(scene):
            if (truth := scene.disparity) is None:
                raise ValueError("it has no true disparity to score against")
            check_truth_scale(scene)
            if within_range:
                truth = _masked(truth, (truth >= levels.start) & (truth < levels.stop))
            maps = {"SGBM": semi_global_matching(scene.left, scene.right, levels)} if sgbm else {}
            if isinstance(source, SavedResults):
                found = source.disparity(scene)
                check_result_scale(found, truth, saved=True)
                # Fill holes along rows, and then empty rows along columns.
                maps["model"] = fill_holes(fill_holes(found).T).T
            else:
                # With no range, a user's map is not clamped, so a wrong sign still shows.
                searched = levels if builtin or levels.start < 0 else None
                found = source.match(*source.prepare(scene.left, scene.right), searched)[0].cpu()
                check_result_scale(found, truth, saved=False)
                maps["model"] = found.clamp(levels.start, levels.stop - 1)
            regions = {"": truth}
            if scene.non_occluded is not None:
                regions[", non-occluded"] = _masked(truth, scene.non_occluded)
            for (region, known), (name, disparity) in product(regions.items(), maps.items()):
                for scores, part in _scores(disparity, known, scene.foreground):
                    if pixels := int(part.isfinite().sum()):
                        table.add(name + region, scores, weight=pixels if pooled else 1)
            if isinstance(source, SavedResults):
                table.add("model", {"density": 100 * found.isfinite().double().mean()})
    protocol = (
        f"left view; a range of {levels.start} to {levels.stop}; pixels with truth"
        f"{' in that range' if within_range else ''}; mean over {'pixels' if pooled else 'scenes'}"
        "; EPE in pixels, the rest in percent"
    )
    if isinstance(source, SavedResults):
        protocol += "; holes filled from the background side"
    elif builtin:
        protocol += "; costs read around their peak, with no alignment or filling"
    if sgbm:
        protocol += "; SGBM is OpenCV's, with holes filled"
    return table.report(task="disparity", protocol=protocol, model=source.describe())


def _masked(truth: Tensor, mask: Tensor) -> Tensor:
    return truth.masked_fill(~mask, torch.nan)


def _scores(
    disparity: Tensor, truth: Tensor, foreground: Tensor | None
) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
    """Groups of scores, each with the truth that it was measured against."""
    bad = {f"bad {limit}": metrics.bad_pixels(disparity, truth, limit) for limit in (1, 2, 3, 5)}
    epe, d1 = metrics.end_point_error(disparity, truth), metrics.d1(disparity, truth)
    yield {"EPE": epe, **bad, "D1": d1}, truth
    if foreground is not None:
        for name, mask in ("D1 bg", ~foreground), ("D1 fg", foreground):
            part = _masked(truth, mask)
            yield {name: metrics.d1(disparity, part)}, part
