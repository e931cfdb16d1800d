"""Measurements as JSON, and the ratios that follow from them."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks.case import Setting
from stereo_accel.io import atomic_write

FORMAT_VERSION = 1


@dataclass
class Measurement:
    contestant: str
    graph: bool
    ms: float
    peak_mib: float | None = None
    error: float | None = None
    host_ms: float | None = None
    """Until an eager call returns, which is a floor under its time on any card."""


@dataclass
class Result:
    """All contestants at one setting, from one run."""

    group: str
    case: str
    shape: str = ""
    mode: str = ""
    dtype: str = ""
    layout: str = ""
    floor_ms: float | None = None
    """The time that the machine's measured arithmetic or bandwidth alone would need."""
    complete: bool = False
    measurements: list[Measurement] = field(default_factory=list)

    @classmethod
    def of(cls, setting: Setting, floor_ms: float) -> "Result":
        case, layout = setting.case, "NHWC" if setting.channels_last else "NCHW"
        fields = str(setting.shape), setting.mode, setting.dtype, layout
        return cls(case.group, case.name, *fields, floor_ms=floor_ms)


class Comparison(NamedTuple):
    result: Result
    ours: Measurement
    stock: Measurement | None
    plain: Measurement | None

    def speedup(self, rival: Measurement | None) -> float | None:
        return rival and rival.ms / self.ours.ms

    @property
    def over_best_rival(self) -> float | None:
        return min(filter(None, map(self.speedup, (self.stock, self.plain))), default=None)


def comparisons(results: dict[str, Result]) -> Iterator[Comparison]:
    """Ours against the fastest stock rival, with a CUDA graph if ours has one and it can."""
    for result in results.values():
        plain = next((m for m in result.measurements if m.contestant == "plain"), None)
        stock = [m for m in result.measurements if m.contestant not in ("ours", "plain")]
        for ours in (m for m in result.measurements if m.contestant == "ours"):
            alike = [m for m in stock if m.graph == ours.graph] or [m for m in stock if not m.graph]
            yield Comparison(result, ours, min(alike, key=lambda m: m.ms, default=None), plain)


def save(path: Path, machine: dict[str, str], results: dict[str, Result]) -> None:
    data = {key: asdict(result) for key, result in results.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temporary:
        content = {"format": FORMAT_VERSION, "machine": machine, "results": data}
        temporary.write_text(json.dumps(content, indent=1) + "\n")


def load(path: Path) -> tuple[dict[str, str], dict[str, Result]]:
    content = json.loads(path.read_text())
    if not isinstance(content, dict) or content.get("format") != FORMAT_VERSION:
        raise ValueError(f"{path} does not hold benchmark results of format {FORMAT_VERSION}")
    results = {key: Result(**fields) for key, fields in content["results"].items()}
    for result in results.values():
        result.measurements = [Measurement(**fields) for fields in result.measurements]
    return content["machine"], results
