import json
import sys

import pytest

from benchmarks import qualify, results
from benchmarks.results import Measurement, Result
from stereo_accel.kernels.runtime import tuning_cache
from stereo_accel.kernels.runtime.card import Card

CARD = Card("Some Card", 89, 128)


@pytest.mark.parametrize("run", [1, 2, 3])
def test_a_runs_steps_fit_in_ten_minutes(run, tmp_path):
    assert (
        sum(step.share for step in qualify.steps(run, tmp_path, tmp_path)) <= qualify.SECONDS < 600
    )


def test_it_goes_on_past_failures_and_saves_what_it_has(tmp_path, monkeypatch):
    root, output = tmp_path / "checkout", tmp_path / "output"
    root.mkdir(), output.mkdir()
    monkeypatch.setenv("STEREO_ACCEL_CACHE", str(tmp_path))
    for name, value in {
        "ROOT": root,
        "CHART": root / "speed.png",
        "SECONDS": 41,
        "GRACE": 0,
    }.items():
        monkeypatch.setattr(qualify, name, value)
    tuning_cache.save(CARD, tuning_cache.Record("key", "b", {"b": 1.0}))

    def steps(run, output, data):
        times = [Measurement("ours", True, 1), Measurement("compiled", True, 3)]
        measured = {"key": Result("model", "Net", "1x2x3", "forward", measurements=times)}
        results.save(data, {"device": CARD.name, "torch": "2"}, measured)
        python = [sys.executable, "-S", "-c"]
        return [
            qualify.Step("fails", [*python, "raise SystemExit(1)"], 0),
            qualify.Step("hangs", [*python, "import time; time.sleep(60)"], 0),
            qualify.Step("absent", [str(tmp_path / "no-such-program")], 0),
            qualify.Step("works", [*python, "pass"], 40),
        ]

    monkeypatch.setattr(qualify, "steps", steps)
    assert not qualify.qualify(2, CARD, output)
    outcomes = json.loads((output / "2-summary.json").read_text())
    assert [text.partition(":")[0] for text in outcomes.values()] == [
        "failed", "ran out of time", "could not start", "passed",
    ]  # fmt: skip
    assert [each["winner"] for each in json.loads((output / "tuning.json").read_text())] == ["b"]
    assert (output / "speed.png").exists()
    assert len(list((output / "benchmarks" / "data").glob("some-card-*.json"))) == 1
