"""Collects each scene's scores into a report."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean
from typing import Any, SupportsFloat

from stereo_accel.data import Scene

Report = dict[str, Any]


class ScoreTable:
    """Scores by scene, row and metric, and their means over the scenes."""

    def __init__(self) -> None:
        self._scenes: list[dict[str, Any]] = []
        self._samples: dict[str, dict[str, list[tuple[float, int]]]] = defaultdict(dict)

    @contextmanager
    def scoring(self, scene: Scene) -> Iterator[None]:
        """Scores added in the block belong to `scene`, and errors raised in it name the scene."""
        self._scenes.append({"name": scene.name, "results": {}})
        try:
            yield
        except ValueError as error:
            raise ValueError(f"scene {scene.name}: {error}") from error

    def add(self, row: str, scores: Mapping[str, SupportsFloat], weight: int = 1) -> None:
        for metric, value in scores.items():
            self._scenes[-1]["results"].setdefault(row, {})[metric] = float(value)
            self._samples[row].setdefault(metric, []).append((float(value), weight))

    def report(self, **description: Any) -> Report:
        if not self._samples:
            raise ValueError(f"there is nothing to score in the {len(self._scenes)} scenes given")
        means = {
            row: {metric: fmean(*zip(*samples, strict=True)) for metric, samples in metrics.items()}
            for row, metrics in self._samples.items()
        }
        return description | {"results": means, "scenes": self._scenes}
