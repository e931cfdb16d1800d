"""`stereo-accel check`, and through its families every candidate of every kernel."""

import gc
import importlib
import json
import pkgutil
import sys

import pytest
import torch

import stereo_accel as sa
from stereo_accel.cli import main
from stereo_accel.cli.check import parity, supervisor, worker
from stereo_accel.cli.check.families import FAMILIES, MODELS
from stereo_accel.kernels.runtime import card, launch, tuning, tuning_cache
from stereo_accel.kernels.runtime.card import card_of
from tests.support.checked_interpreter import Checker
from tests.support.parity import DEVICE, GPU, poisoned_memory

CARD = torch.empty(0, device=DEVICE).device
HALF = torch.bfloat16 if GPU else torch.float16


def launches(name, tile, monkeypatch):
    """What a family launches with that candidate. Nothing runs."""

    def record(kernel, programs, arguments):
        found.add((kernel.full_name, str([v for v in arguments.values() if type(v) is int])))

    found = set()
    function = worker.family_function(name, CARD)
    inputs = worker.family_inputs(name, worker.INTERPRETED, CARD, HALF)
    with monkeypatch.context() as patch, sa.backend("kernel"), tuning.forced(tile):
        patch.setattr(launch, "DIRECT", False)
        patch.setattr(launch.TritonKernel, "launch", record)
        parity.outputs_and_gradients(function, inputs, HALF)
    return found


def test_the_families_launch_every_kernel(monkeypatch):
    for module in pkgutil.walk_packages(sa.kernels.__path__, "stereo_accel.kernels."):
        importlib.import_module(module.name)
    kernels = [each for each in gc.get_objects() if type(each) is launch.TritonKernel]
    defined = {kernel.full_name for kernel in kernels if not kernel.full_name.startswith("tests.")}
    launched = {kernel for name in FAMILIES for kernel, _ in launches(name, 0, monkeypatch)}
    only_on_sm_90 = {"convolution.conv.kernels.weight_gradient"}
    assert defined - launched == (set() if card_of(CARD).arch == 90 else only_on_sm_90)


@pytest.mark.unchecked  # by `--checked`, as it has a checker of its own
@pytest.mark.skipif(GPU, reason="test_compiled_kernels.py runs every candidate on a GPU")
@pytest.mark.parametrize("name", FAMILIES)
def test_every_candidate_is_right_and_touches_only_its_own_memory(name, monkeypatch):
    seen = set()
    for tile in range(4):
        if (variants := launches(name, tile, monkeypatch)) - seen or not tile:
            with Checker() as checker:
                report = worker.family_accuracy(name, CARD, HALF, tile)
            assert report["status"] == "ok", (tile, report["why"])
            assert not checker.faults(), tile
        seen |= variants


@pytest.mark.unchecked
@pytest.mark.skipif(GPU, reason="stands for another card than the interpreter's usual sm_90")
def test_the_resident_mix_of_older_cards(monkeypatch):
    monkeypatch.setattr(card, "HOST", card.HOST._replace(arch=89))
    with Checker() as checker:
        assert worker.family_accuracy("NAFBlock", CARD, HALF, tile=1)["status"] == "ok"
    assert not checker.faults()


@pytest.mark.parametrize("name", MODELS)
def test_the_models_run_on_motorcycle_through_tuning(name, tmp_path, monkeypatch):
    if not GPU:
        pytest.skip("only a GPU is tuned")
    monkeypatch.setenv("STEREO_ACCEL_TUNE", "all")
    monkeypatch.setenv("STEREO_ACCEL_CACHE", str(tmp_path))
    try:
        report = worker.model_check(name, CARD, HALF, tuned=True)
    finally:
        tuning.clear_caches()
    assert report["status"] == "ok", report["why"]
    outcomes = [
        each for record in tuning_cache.load_all(card_of(CARD)) for each in record.results.values()
    ]
    assert outcomes
    assert "disagrees" not in outcomes


def test_a_model_whose_kernels_do_nothing_fails(monkeypatch):
    monkeypatch.setattr(launch, "DIRECT", False)
    monkeypatch.setattr(launch.TritonKernel, "launch", lambda *_: None)
    with poisoned_memory():
        report = worker.model_check("NAFSSR-T", CARD, torch.float32, tuned=False)
    assert report["status"] == "failed"
    assert "naf" in report["why"]


def test_a_wrong_kernel_is_named(monkeypatch):
    def spoiled(kernel, programs, arguments, real=launch.TritonKernel.launch):
        real(kernel, programs, arguments)
        if kernel.name == "_backward":
            arguments["d_own"].mul_(1.2)

    monkeypatch.setattr(launch, "DIRECT", False)
    monkeypatch.setattr(launch.TritonKernel, "launch", spoiled)
    report = worker.family_accuracy("row attention", CARD, HALF)
    assert report["status"] == "failed"
    assert "gradient of input" in report["why"]
    assert "passes._backward" in report["why"]


def command(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["check", *arguments])
    return stopped.value.code


FAKE_WORKER = """
import json, os, sys, time
for name in sys.argv[5:]:
    print("a library's chatter", json.dumps({"kernel": "kernels." + name}), sep="\\n", flush=True)
    if name == "SCAM":
        os.abort()
    time.sleep(60 * (name == "NAFBlock"))
    print(json.dumps({"finished": {"status": "ok"}}), flush=True)
"""


def test_a_crash_or_a_hang_is_named_and_the_rest_goes_on(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(supervisor, "WORKER", [sys.executable, "-S", "-c", FAKE_WORKER])
    monkeypatch.setattr(supervisor, "SILENCE", 2)
    assert command() == 1
    checks = json.loads((tmp_path / "check.json").read_text())["checks"]
    assert checks.keys() == FAMILIES.keys() | MODELS.keys()
    assert {name for name, found in checks.items() if found["status"] != "ok"} == {
        "SCAM",
        "NAFBlock",
    }
    assert "crashed in kernels.SCAM" in capsys.readouterr().out


def test_the_command_runs_a_real_worker(tmp_path, capsys):
    assert command("--only", "soft-argmin", "-o", str(tmp_path / "report.json")) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["result"] == "passed"
    assert report["checks"]["soft-argmin"]["kernels"]
    assert ("ms" in report["checks"]["soft-argmin"]) == GPU
    assert ("not a GPU" in capsys.readouterr().out) != GPU


def test_without_a_card_it_claims_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert command("--device", "cpu") == 0
    assert "no kernel was checked" in capsys.readouterr().out
    assert json.loads((tmp_path / "check.json").read_text()).keys() == {"result", "installation"}
