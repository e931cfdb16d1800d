import json
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stereo_accel as sa
from stereo_accel.data import Scene
from stereo_accel.training import RECIPES, Environment, train
from stereo_accel.training.checkpoint import read_checkpoint, write_checkpoint
from stereo_accel.training.step import TrainingStep
from tests.training.distributed_worker import ON_CPU, SHARED
from tests.training.recipes import ADVERSARIAL, MARSSQE, NAFSSR, SCENES, SLED_NET

EXACT = Environment(deterministic=True, save_every=2, log_every=1, workers=0)
ROOT = Path(__file__).parents[2]


def assert_same_weights(first, second, tolerance=0):
    torch.testing.assert_close(load_file(first), load_file(second), rtol=0, atol=tolerance)


def interrupt(monkeypatch, after):
    calls, original = iter(range(after, -1, -1)), TrainingStep.__call__

    def call(*args):
        if next(calls, None) == 0:
            raise KeyboardInterrupt
        return original(*args)

    monkeypatch.setattr(TrainingStep, "__call__", call)


@pytest.mark.parametrize(
    ("stages", "after"),
    [([NAFSSR], 1), ([SLED_NET], 3), ([NAFSSR, replace(ADVERSARIAL, steps=4)], 9)],
    ids=["before-any-progress-is-saved", "batch-norm-and-muon", "in-a-later-stage"],
)
def test_a_resumed_run_ends_with_the_same_weights(stages, after, tmp_path, monkeypatch):
    expected = train(stages, SCENES, tmp_path / "whole", environment=EXACT)
    interrupt(monkeypatch, after)
    with pytest.raises(KeyboardInterrupt):
        train(stages, SCENES, tmp_path / "cut", environment=EXACT)
    resumed = train(stages, SCENES, tmp_path / "cut", resume=True, environment=EXACT)
    assert_same_weights(resumed, expected)
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_killed_process_resumes_to_the_same_weights(tmp_path):
    script = (
        "import sys; from tests.training.test_loop import *\n"
        "environment = replace(EXACT, workers=1)  # whose orphan must not keep the folder\n"
        "train(replace(NAFSSR, steps=40), SCENES, sys.argv[1], environment=environment)"
    )
    process = subprocess.Popen([sys.executable, "-c", script, tmp_path / "cut"], cwd=ROOT)
    while process.poll() is None and not (tmp_path / "cut/weights.safetensors").exists():
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    recipe = replace(NAFSSR, steps=40)
    assert_same_weights(
        train(recipe, SCENES, tmp_path / "cut", resume=True, environment=EXACT),
        train(recipe, SCENES, tmp_path / "whole", environment=replace(EXACT, save_every=99)),
    )
    assert not list((tmp_path / "cut").glob(".*"))


def test_two_processes_learn_what_one_does(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    worker = ["-m", "tests.training.distributed_worker", tmp_path]
    subprocess.run([*torchrun, *local, *worker], cwd=ROOT, check=True, timeout=600)
    alone = train(SHARED, SCENES, tmp_path / "alone", environment=ON_CPU)
    assert_same_weights(tmp_path / "shared/weights.safetensors", alone, tolerance=2e-4)
    assert_same_weights(tmp_path / "rank-0.safetensors", tmp_path / "rank-1.safetensors")
    assert read_checkpoint(tmp_path / "disparity/checkpoint.safetensors").step == 2
    assert read_checkpoint(tmp_path / "preempted/checkpoint.safetensors").step == 3


def test_loader_processes_change_nothing(tmp_path):
    runs = [
        train(NAFSSR, SCENES, tmp_path / str(count), environment=replace(EXACT, workers=count))
        for count in (0, 1)
    ]
    assert_same_weights(*runs)


def test_a_run_leaves_weights_curves_and_pictures(tmp_path):
    weights = train(MARSSQE, SCENES, tmp_path, validation=SCENES[0][:1], environment=EXACT)
    assert sa.load(weights).settings["size"] == "S"
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in events.Scalars("loss/mae")] == [1, 2]
    assert events.Scalars("sample/psnr") and events.Tags()["images"]


def test_a_run_is_replaced_only_when_asked_and_only_by_a_sound_one(tmp_path):
    weights = train(NAFSSR, SCENES, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before = weights.read_bytes()
    other = replace(NAFSSR, seed=1)
    with pytest.raises(FileExistsError, match="already holds a run"):
        train(other, SCENES, tmp_path)
    with pytest.raises(ValueError, match="seed was 0 and is 1"):
        train(other, SCENES, tmp_path, resume=True)
    with pytest.raises(ValueError, match="another number of stages"):
        train([NAFSSR, NAFSSR], SCENES, tmp_path, resume=True)
    with pytest.raises(FileNotFoundError, match="holds no vgg19"):
        stages = [other, replace(other, losses={"vgg": 1})]
        train(
            stages, SCENES, tmp_path, overwrite=True, environment=Environment(vgg_weights=tmp_path)
        )
    with pytest.raises(ValueError, match="no ground-truth disparity"):
        train(SLED_NET, [[Scene("a", *torch.rand(2, 3, 40, 40))]], tmp_path, overwrite=True)
    assert train(NAFSSR, SCENES, tmp_path, resume=True).read_bytes() == before

    assert train(other, SCENES, tmp_path, init=weights, overwrite=True).read_bytes() != before
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_run_that_only_skips_stops_and_keeps_finite_weights(tmp_path):
    with pytest.raises(ValueError, match="not finite in the last 6 steps"):
        train(replace(NAFSSR, losses={"mse": 1e300}), SCENES, tmp_path)
    state = read_checkpoint(tmp_path / "checkpoint.safetensors").states["model"]
    assert all(tensor.isfinite().all() for tensor in state.values())


def test_requests_that_cannot_work_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"NAFSSR has the losses .* not \['smooth_l1'\]"):
        train(replace(NAFSSR, losses={"smooth_l1": 1}), SCENES, tmp_path)
    with pytest.raises(ValueError, match="NAFSSR cannot take"):
        train(replace(NAFSSR, model={"depth": 3}), SCENES, tmp_path)
    with pytest.raises(ValueError, match="a list of datasets"):
        train(NAFSSR, SCENES[0], tmp_path)
    sa.save(sa.models.NAFSSR(width=4, blocks=1), tmp_path / "other.safetensors")
    with pytest.raises(ValueError, match="holds a NAFSSR, and the recipe trains a MarsSQE"):
        train(replace(MARSSQE, model={}), SCENES, tmp_path, init=tmp_path / "other.safetensors")


def test_a_version_1_checkpoint_resumes(tmp_path):
    """The stored file is frozen: every release has to be able to continue it."""
    stored = Path(__file__).with_name("checkpoint-v1.safetensors")
    (tmp_path / "checkpoint.safetensors").write_bytes(stored.read_bytes())
    checkpoint = read_checkpoint(stored)
    assert (checkpoint.step, checkpoint.run["settings"]["width"]) == (2, 4)
    recipe = replace(NAFSSR, model={"width": 4, "blocks": 1, "scale": 2})
    train(recipe, SCENES, tmp_path, resume=True)
    states = read_checkpoint(tmp_path / "checkpoint.safetensors").states
    assert states["model_optimiser"]["intro.weight:step"] == 6
    torch.testing.assert_close(states["model"], checkpoint.states["model"], rtol=0, atol=0.02)


def test_a_checkpoint_from_release_0_2_0_resumes_to_that_releases_weights(tmp_path):
    """The file is frozen. It has fingerprints of its scenes, and no checksum."""
    stored = Path(__file__).with_name("checkpoint-0.2.0.safetensors")
    (tmp_path / "checkpoint.safetensors").write_bytes(stored.read_bytes())
    ramp = torch.arange(2 * 3 * 40 * 48).mul(37).remainder(256).view(2, 3, 40, 48) / 255
    scenes = [[Scene("ramp", *ramp, torch.full((40, 48), 3.0))]]
    model = {"width": 4, "blocks": 1, "scale": 2}
    recipe = replace(RECIPES["nafssr"][0], model=model, steps=3, batch=1, crop=(8, 8))
    weights = train(recipe, scenes, tmp_path, resume=True, environment=Environment(device="cpu"))
    assert_same_weights(weights, stored.with_name("weights-0.2.0.safetensors"), tolerance=1e-5)
    assert sa.load(stored.with_name("weights-0.2.0.safetensors")).scale == 2


def test_a_version_1_fine_tuning_run_keeps_the_settings_that_it_began_with(tmp_path):
    """Version 0.1.0 stored no fingerprints, and had no defaults of its own for `init`."""
    recipe = replace(RECIPES["sled-net-kitti"][0], steps=2, batch=1, crop=(32, 32))
    settings = {"max_disparity": 16, "min_disparity": 0, "align_corners": False}
    stored = {name: getattr(recipe, name) for name in ("architecture", "steps", "epochs", "crop")}
    stored |= {"learning_rate": 1e-3, "warmup": 0, "freeze_norm": False}
    run = {"recipe": stored, "settings": settings | {"regulariser": "sled"}, "scenes": [3]}
    model = sa.models.SLEDNet(**settings)
    write_checkpoint(tmp_path / "checkpoint.safetensors", 1, run, {"model": model})
    weights = train(recipe, SCENES, tmp_path, init="sled-net", resume=True)
    assert sa.serialisation.read_provenance(weights)["recipe"][0]["learning_rate"] == 1e-3
    assert sa.load(weights).state_dict()["dres0.0.1.running_mean"].any()


def test_a_damaged_or_newer_checkpoint_is_refused(tmp_path):
    path = tmp_path / "checkpoint.safetensors"
    metadata = {"format": "stereo_accel.checkpoint", "format_version": "2", "run": json.dumps({})}
    save_file({"model/x": torch.zeros(9)}, path, metadata)
    with pytest.raises(ValueError, match=r"format version 2.*upgrade"):
        train(NAFSSR, SCENES, tmp_path, resume=True)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ValueError, match=r"checkpoint\.safetensors is cut off"):
        train(NAFSSR, SCENES, tmp_path, resume=True)
