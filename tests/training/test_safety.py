"""A run loses nothing, and never goes on silently with the wrong thing."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stereo_accel as sa
from stereo_accel.data import RandomCrops, Scene, open_dataset
from stereo_accel.data.batches import _order
from stereo_accel.serialisation import read_provenance
from stereo_accel.training import Environment, Recipe, train
from stereo_accel.training.checkpoint import read_checkpoint
from stereo_accel.training.step import TrainingStep
from tests.training.recipes import SCENES, SLED_NET
from tests.training.test_loop import EXACT, ROOT, assert_same_weights

TINY = Recipe(
    "NAFSSR", {"width": 4, "blocks": 1, "scale": 2}, {"mse": 1}, steps=4, batch=2, crop=(4, 8)
)
LONGER = replace(TINY, steps=8)


def pairs(folder, count=8, seed=0):
    views = torch.rand(count, 2, 3, 16, 24, generator=torch.Generator().manual_seed(seed))
    for index, pair in enumerate(views):
        for side, view in zip(("left", "right"), pair, strict=True):
            sa.io.write_image(folder / side / f"{index}.png", view)
    return opened(folder)


def opened(folder):
    return [open_dataset("folder", folder)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}


def steps_done(folder):
    return read_checkpoint(folder / "checkpoint.safetensors").step


def before_step(monkeypatch, index, action):
    original = TrainingStep.__call__

    def call(step, batch, number, rate):
        if number == index:
            monkeypatch.setattr(TrainingStep, "__call__", original)
            action()
        return original(step, batch, number, rate)

    monkeypatch.setattr(TrainingStep, "__call__", call)


def damage_the_last_to_be_read(folder):
    """Seed 0 reads this one of eight in the fourth step, after the checks at the start."""
    name = f"{_order(0, 0, 0, 8)[-1]}.png"
    os.truncate(folder / "left" / name, 200)
    return name


@pytest.mark.parametrize(("workers", "remove"), [(0, False), (1, True)])
def test_an_unreadable_file_is_named_and_the_run_goes_on_without_it(tmp_path, workers, remove):
    data, run = tmp_path / "data", tmp_path / "run"
    pairs(data)
    name = damage_the_last_to_be_read(data)
    with pytest.raises(ValueError, match=rf"\A[^\n]*left/{name} is cut off[^\n]*resume the run\Z"):
        train(TINY, opened(data), run, environment=Environment(workers=workers))
    assert steps_done(run) == 3
    with pytest.raises(ValueError, match="other data"):
        train(TINY, pairs(tmp_path / "other", seed=1), run, resume=True)
    pairs(data)
    for side in ("left", "right") if remove else ():
        (data / side / name).unlink()
    with pytest.warns(UserWarning, match="repaired or removed"):
        train(TINY, opened(data), run, resume=True)
    assert steps_done(run) == 4 and not list(run.glob(".*"))


def test_a_file_that_is_damaged_between_sittings_is_named_as_that(tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    train(TINY, pairs(data), run)
    os.truncate(data / "right/2.png", 200)
    with pytest.raises(ValueError, match=r"right/2\.png is cut off"):
        train(LONGER, opened(data), run, resume=True)
    (data / "left/2.png").unlink(), (data / "right/2.png").unlink()
    with pytest.warns(UserWarning, match="repaired or removed"):
        train(LONGER, opened(data), run, resume=True)
    assert steps_done(run) == 8


def test_the_old_run_stays_until_the_new_one_saves_trained_weights(tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    train([TINY, TINY], SCENES, run)
    (run / "notes.txt").write_text("mine")
    before = [contents(folder) for folder in (run, run / "stage-1", run / "stage-2")]
    pairs(data)
    damage_the_last_to_be_read(data)
    with pytest.raises(ValueError, match="cut off"):
        train(TINY, opened(data), run, overwrite=True, environment=replace(EXACT, save_every=9))
    train([TINY, TINY], SCENES, run, resume=True)
    assert [contents(folder) for folder in (run, run / "stage-1", run / "stage-2")] == before

    with pytest.warns(UserWarning, match="repaired"):
        weights = train(TINY, pairs(data), run, resume=True, environment=EXACT)
    assert_same_weights(weights, train(TINY, opened(data), tmp_path / "whole", environment=EXACT))
    assert (run / "notes.txt").exists() and not [*run.glob(".*"), *run.glob("stage-*/*")]
    curve = EventAccumulator(str(run)).Reload().Scalars("loss/mse")
    assert [event.step for event in curve] == [1, 2, 3, 4]


def test_stopping_an_overwrite_keeps_both_runs(tmp_path, monkeypatch):
    train(TINY, SCENES, tmp_path)
    before = contents(tmp_path)
    before_step(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(TINY, SCENES, tmp_path, overwrite=True)
    assert contents(tmp_path) == before and steps_done(tmp_path / ".replacement") == 2
    with pytest.raises(FileExistsError, match="either could be resumed"):
        train(LONGER, SCENES, tmp_path, resume=True)


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_the_step_that_it_came_in(number, ending, tmp_path, monkeypatch):
    environment, handler = replace(EXACT, save_every=99), signal.getsignal(number)
    before_step(monkeypatch, 2, lambda: signal.raise_signal(number))
    with pytest.raises(ending):
        train([TINY, TINY], SCENES, tmp_path / "cut", environment=environment)
    assert steps_done(tmp_path / "cut/stage-1") == 3 and not (tmp_path / "cut/stage-2").exists()
    assert signal.getsignal(number) == handler
    assert_same_weights(
        train([TINY, TINY], SCENES, tmp_path / "cut", resume=True, environment=environment),
        train([TINY, TINY], SCENES, tmp_path / "whole", environment=environment),
    )


def test_a_live_run_holds_its_folder(tmp_path, monkeypatch):
    def intrude():
        for option in ("resume", "overwrite"):
            with pytest.raises(FileExistsError, match="in use by a run that is still going"):
                train(TINY, SCENES, tmp_path, **{option: True})
        intruded.append(list((tmp_path / ".decoded-scenes").rglob("*.npy")))

    intruded = []
    before_step(monkeypatch, 2, intrude)
    train(TINY, SCENES, tmp_path)
    assert intruded[0] and steps_done(tmp_path) == 4


def test_sigterm_to_every_process_of_a_job_saves_it(tmp_path):
    script = (
        "import sys, time; from tests.training.test_safety import *\n"
        "environment = Environment(workers=1, save_every=10**6)\n"
        "preempt = lambda: (os.killpg(os.getpid(), signal.SIGTERM), time.sleep(0.5))\n"
        "before_step(pytest.MonkeyPatch(), 3, preempt)\n"
        "train(replace(TINY, steps=10**6), SCENES, sys.argv[1], environment=environment)"
    )
    command = [sys.executable, "-c", script, tmp_path]
    ended = subprocess.run(command, cwd=ROOT, start_new_session=True, timeout=300)
    assert ended.returncode == 128 + signal.SIGTERM and steps_done(tmp_path) == 4


def test_resuming_needs_the_same_scenes_wherever_they_are(tmp_path):
    run = tmp_path / "run"
    train(TINY, pairs(tmp_path / "data"), run)
    shutil.move(tmp_path / "data", moved := tmp_path / "moved")
    train(TINY, opened(moved), run, resume=True)
    sa.io.write_image(moved / "right/5.png", torch.rand(3, 16, 24))
    with pytest.raises(ValueError, match="other data: scenes differ, such as 5;"):
        train(TINY, opened(moved), run, resume=True)
    with pytest.raises(ValueError, match=r"had \[8\] scenes, and these have \[7\]"):
        train(TINY, pairs(tmp_path / "fewer", 7), run, resume=True)


def test_scenes_in_memory_are_compared_too(tmp_path):
    train(TINY, SCENES, tmp_path / "list")
    with pytest.raises(ValueError, match="order differs"):
        train(TINY, [SCENES[0][::-1]], tmp_path / "list", resume=True)
    subsets = [[torch.utils.data.Subset(SCENES[0], [0, last])] for last in (1, 2)]
    train(TINY, subsets[0], tmp_path / "subset")
    with pytest.raises(ValueError, match="scenes differ"):
        train(TINY, subsets[1], tmp_path / "subset", resume=True)
    for recipe in (TINY, LONGER):
        train(recipe, [RandomCrops(SCENES[0], (16, 24))], tmp_path / "random", resume=True)


def test_a_run_can_be_made_longer(tmp_path):
    train(TINY, SCENES, tmp_path / "cut", environment=EXACT)
    assert_same_weights(
        train(LONGER, SCENES, tmp_path / "cut", resume=True, environment=EXACT),
        train(LONGER, SCENES, tmp_path / "whole", environment=EXACT),
    )
    with pytest.raises(ValueError, match="8 steps, which can be made longer but not 4"):
        train(TINY, SCENES, tmp_path / "cut", resume=True)
    train([TINY, TINY], SCENES, tmp_path / "two")
    weights = train([LONGER, LONGER], SCENES, tmp_path / "two", resume=True)
    assert [stage["steps"] for stage in read_provenance(weights)["recipe"]] == [4, 8]
    assert [steps_done(tmp_path / f"two/stage-{n}") for n in (1, 2)] == [4, 8]


@pytest.mark.parametrize("augment", ["paper", "wide"])
@pytest.mark.parametrize(
    ("values", "cause"), [([torch.nan, torch.inf], "all NaN"), ([-30.0, 0.0], "all negative")]
)
def test_truth_with_no_valid_pixel_is_refused_with_the_cause(values, cause, augment, tmp_path):
    recipe = replace(SLED_NET, model={"max_disparity": 16}, augment=augment)
    bad = [Scene("odd", *torch.rand(2, 3, 32, 32), torch.tensor(values).repeat(32, 16))]
    with pytest.raises(ValueError, match=f"no valid pixel.*such as odd: it is {cause}"):
        train(recipe, [*SCENES, bad], tmp_path / "run")
    assert not (tmp_path / "run").exists()


class Matcher(torch.nn.Module):
    """A user's own model, with a frozen layer."""

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Conv2d(6, 4, 1).requires_grad_(False)
        self.last = torch.nn.Conv2d(4, 1, 3, padding=1)

    def forward(self, left, right):
        assert left.max().item() <= 1  # a CUDA graph could not hold this
        return self.last(self.first(torch.cat([left, right], 1)))[:, 0]


OWN = Recipe("SLEDNet", losses={"smooth_l1": 1}, steps=6, batch=1, crop=(8, 8), ema=0.5)


def test_crops_that_never_meet_a_valid_pixel_stop_the_run(tmp_path):
    truth = torch.full((64, 64), 500.0)
    with pytest.raises(ValueError, match=r"runs from 500.0 to 500.0.* are 0 and 192"):
        train(OWN, [[Scene("far", *torch.rand(2, 3, 64, 64), truth)]], tmp_path, model=Matcher())
    truth[0, 0] = 1
    with pytest.raises(ValueError, match="no crop in 6 steps had a valid pixel"):
        train(OWN, [[Scene("far", *torch.rand(2, 3, 64, 64), truth)]], tmp_path, model=Matcher())
    assert not (tmp_path / "weights.safetensors").exists()


def test_a_users_own_model_trains_resumes_and_loads(tmp_path):
    def new():
        torch.manual_seed(1)
        return Matcher()

    model = new()
    weights = train([OWN, OWN], SCENES, tmp_path / "whole", model=model)
    model.cpu()
    assert torch.equal(model.first.weight, new().first.weight)
    assert not torch.equal(model.last.weight, new().last.weight)
    torch.testing.assert_close(sa.load(weights, into=Matcher()).state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="into="):
        sa.load(weights)

    train(replace(OWN, steps=2), SCENES, tmp_path / "cut", model=new())
    with pytest.raises(ValueError, match=r"a Matcher, .* to train as model="):
        train(OWN, SCENES, tmp_path / "cut", resume=True)
    resumed = train(OWN, SCENES, tmp_path / "cut", model=Matcher(), resume=True)
    assert_same_weights(resumed, tmp_path / "whole/stage-1/weights.safetensors")


def test_fp32_is_not_tf32(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    seen = []
    before_step(monkeypatch, 0, lambda: seen.append(torch.backends.cudnn.allow_tf32))
    train(TINY, SCENES, tmp_path, environment=Environment(precision="fp32"))
    assert seen == [False] and torch.backends.cudnn.allow_tf32


def test_fine_tuning_keeps_its_defaults_and_its_origin_when_resumed(tmp_path):
    first = train(TINY, SCENES, tmp_path / "first")
    train(TINY, SCENES, tmp_path / "tuned", init=first)
    record = read_provenance(train(LONGER, SCENES, tmp_path / "tuned", resume=True))
    assert record["recipe"][0]["learning_rate"] == TINY.resolved(fine_tuning=True).learning_rate
    assert (record["steps"], record["init"]["steps"]) == (8, 4)
