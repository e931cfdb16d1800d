"""The benchmarks' own logic. Above all, the rivals must compute what we compute."""

from contextlib import nullcontext

import pytest
import torch

import stereo_accel as sa
from benchmarks import chart, results, table
from benchmarks.case import GPU, OURS, PLAIN, Setting, Shape
from benchmarks.cases import CASES, modes, standard_settings, swept_settings
from benchmarks.count import count
from benchmarks.entry import Entry
from benchmarks.results import Measurement, Result
from benchmarks.truth import checked_error

BY_NAME = {f"{case.group}-{case.name}": case for case in CASES}


@pytest.fixture(autouse=True)
def _uncompiled():
    """On a GPU the rivals would each take minutes to compile."""
    with torch.compiler.set_stance("force_eager") if GPU else nullcontext():
        yield


def assert_rivals_agree(setting):
    for contestant in (PLAIN, *setting.case.stock):
        # FlexAttention always compiles, and has no backward pass on the CPU.
        if contestant != "FlexAttention" or (setting.mode == "forward" and not GPU):
            error = checked_error(Entry(setting, contestant), setting, contestant)
            assert error < (2e-2 if GPU else 1e-3)


@pytest.mark.parametrize("name", [name for name, case in BY_NAME.items() if case.small])
def test_rivals_compute_the_same(name):
    case = BY_NAME[name]
    shape = Shape(2, 9, 19) if case.group in ("operator", "module") else case.small[0]
    assert_rivals_agree(Setting(case, shape, modes(case)[-1], "fp32", True))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("operator-stereo_attention_band_C48", (1, 2, 21)),
        ("module-NAFBlock_C48", (1, 47, 138)),
        ("model-SLED-Net", (1, 33, 47)),
    ],
)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_rivals_mask_pool_and_pad_as_we_do(name, shape):
    assert_rivals_agree(Setting(BY_NAME[name], Shape(*shape), "forward", "fp32", True))


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_a_wrong_answer_is_not_timed(factor):
    setting = Setting(BY_NAME["operator-soft_argmin"], Shape(1, 2, 3), "forward", "fp32", False)
    entry = Entry(setting)
    entry.function = lambda cost: factor * sa.ops.soft_argmin(cost)
    with pytest.raises(AssertionError, match="ours is off by"):
        checked_error(entry, setting, OURS)


def test_settings_have_distinct_names_and_a_sweep_can_be_extended():
    names = [str(setting) for setting in standard_settings()]
    assert len(set(names)) == len(names)
    assert set(swept_settings(2)) < set(swept_settings(3))


def test_ratios_compare_like_with_like_and_survive_the_file(tmp_path):
    times = [("ours", False, 4), ("a", False, 6), ("b", False, 8), ("plain", False, 20)]
    times += [("ours", True, 1), ("a", True, 5), ("b", True, 3)]
    measured = [Measurement(*each) for each in times]
    before = {"key": Result("model", "Net", "1x2x3", "forward", measurements=measured)}
    results.save(tmp_path / "results.json", {"device": "Card", "torch": "2"}, before)
    machine, after = results.load(tmp_path / "results.json")

    assert after == before
    assert [each.over_best_rival for each in results.comparisons(after)] == [1.5, 3]
    worst = table.table(after, worst_first=True).splitlines()[2]
    assert "1.50" in worst
    assert "5.00" in worst
    bars = chart.draw(machine, after, ["model"]).axes[0].patches
    assert [bar.get_width() for bar in bars] == [3]


def test_counting_sees_the_kernels_bytes_and_memory():
    setting = Setting(
        BY_NAME["operator-soft_argmin_x4"], Shape(1, 96, 312), "training", "bf16", True
    )
    row, ledger = count(setting)
    cost, image = 2 * 48 * 96 * 312, 4 * 384 * 1248
    assert ledger.bytes == {
        "resized_soft_argmin_forward": cost + 4 * image,
        "resized_soft_argmin_backward": 2 * cost + 4 * image,
    }
    assert ledger.peak == cost + 5 * image
    assert row["Launches"] == 2
    assert count(setting, PLAIN)[1].peak > 192 * image


def test_every_public_operator_and_model_has_a_case():
    names = " ".join(BY_NAME).replace("-", "")
    for name in (*sa.models.__all__, *sa.nn.__all__, *sa.ops.__all__):
        thin = {
            "CostVolume": "cost_volume",
            "SoftArgmin": "soft_argmin",
            "dense_block": "DenseBlock",
            "PositionBias": "attention_bias",
        }
        assert thin.get(name, name) in names
