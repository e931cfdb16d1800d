"""A user's own model, loss and outputs, from Python and from the command line."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional as F

import stereo_accel as sa
from stereo_accel.cli import main
from stereo_accel.models.outputs import disparity_maps
from stereo_accel.training import Environment, Recipe, train
from stereo_accel.training.tasks import TASKS
from tests.training.recipes import SCENES
from tests.training.test_tasks import Own

RECIPE = Recipe("SLEDNet", losses={"smooth_l1": 1}, steps=2, batch=1, crop=(16, 32))


def test_a_dict_gives_its_disparity_maps_with_the_final_one_last():
    final, coarse, confidence = torch.rand(3, 1, 4, 4)
    output = {"confidence": confidence, "disp_pred": final, "disp_preds": [final, coarse[:, None]]}
    torch.testing.assert_close(disparity_maps(output), [coarse, final])
    with pytest.raises(ValueError, match=r"keys \['coarse', 'fine'\].*disp_pred"):
        disparity_maps({"coarse": coarse, "fine": final})


@pytest.mark.parametrize(("scale_heads", "value"), [(True, 3.0), (False, 12.0)])
def test_a_quarter_size_head_is_compared_at_full_size(scale_heads, value):
    model = Own(lambda x: {"disparity": [0 * x[:, 0, ::4, ::4] + value, 0 * x[:, :1] + 14]})
    recipe = replace(RECIPE, scale_heads=scale_heads, head_weights=(5.0, 1.0))
    left, right = torch.rand(2, 1, 3, 16, 32)
    batch = {"left": left, "right": right, "target": torch.full((1, 16, 32), 12.0)}
    assert TASKS["SLEDNet"](model, recipe)(batch)[0]["total"].item() == pytest.approx(1.5)


def test_a_users_loss_takes_any_output_and_is_logged(tmp_path):
    def loss(output, batch):
        valid = batch["valid"]
        assert torch.equal(valid, (batch["target"] >= 0) & (batch["target"] < 192))
        fine = F.l1_loss(output["fine"][valid], batch["target"][valid])
        return {"fine": fine, "penalty": output["extra"].square().mean()}

    model = Own(lambda x: {"fine": x[:, 0], "extra": x[:, 1]})
    train(RECIPE, SCENES, tmp_path, model=model, loss=loss, environment=Environment(log_every=1))
    bias = model.layers[1].bias
    assert bias[0] > 0 and not bias[2:].any()
    events = EventAccumulator(str(tmp_path)).Reload()
    fine, penalty, total = (
        events.Scalars(f"loss/{n}")[0].value for n in ("fine", "penalty", "total")
    )
    assert total == pytest.approx(fine + penalty)
    with pytest.raises(ValueError, match="another recipe: losses was"):
        train(RECIPE, SCENES, tmp_path, model=model, resume=True)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda output, batch: output, "must return a scalar"),
        (lambda output, batch: output.sum() * torch.nan, r"not finite.*batch\['valid'\]"),
        (None, "the recipe has no losses"),
    ],
)
def test_a_loss_that_cannot_train_is_explained(loss, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(replace(RECIPE, losses={}), SCENES, tmp_path, model=Own(lambda x: x[:, 0]), loss=loss)


NET = '''
import torch
from torch.nn import functional as F


class Net(torch.nn.Module):
    """Like most published networks, it fails on sizes that its stride does not divide."""

    def __init__(self, width):
        super().__init__()
        self.down = torch.nn.Conv2d(6, width, 8, 8)
        self.last = torch.nn.Conv2d(width + 3, 1, 1)

    def forward(self, left, right):
        coarse = F.interpolate(self.down(torch.cat([left, right], 1)), scale_factor=8)
        return {"disp_pred": self.last(torch.cat([coarse, left], 1)) + 10, "features": coarse}


def l1(output, batch):
    return (output["disp_pred"][:, 0] - batch["target"])[batch["valid"]].abs().mean()
'''


def test_the_commands_train_evaluate_and_export_a_named_class(tmp_path, monkeypatch, capsys):
    def run(line, *more):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *more])
        return stop.value.code, capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", sys.path.copy())
    (tmp_path / "net.py").write_text(NET)
    scene = SCENES[0][0]
    sa.io.write_image("data/left/a.png", scene.left[:, :48, :96])
    sa.io.write_image("data/right/a.png", scene.right[:, :48, :96])
    sa.io.write_disparity("data/disparity/a.pfm", scene.disparity[:48, :96])
    named = "--class", f"{tmp_path / 'net.py'}:Net(width=4)"
    options = "--data data --steps 2 --batch 1 --crop 16 32 --schedule one-cycle"
    assert run(f"train sled-net -o run {options} --loss-function net.py:l1", *named)[0] == 0
    assert tmp_path.name not in str(sa.serialisation.read_provenance("run"))

    status, said = run("evaluate disparity data --weights run")
    assert status == 1 and "--class FILE.py:Net" in said
    assert run("evaluate disparity data --weights run -o r.json", *named)[0] == 0
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["model"]["architecture"], report["model"]["weights"]) == ("Net", "run")
    for wrong, message in {
        "net.py:Net": "missing 1 required positional argument",
        "net.py:Nett": "no class or function called Nett",
        "net.py": "expected FILE.py:NAME",
        "absent:Net": "absent cannot be imported",
        "net.py:Net(5)": "does not fit a Net",
    }.items():
        status, said = run("export run -o net.onnx --class", wrong)
        assert status == 1 and message in said
    pytest.importorskip("onnxscript")
    status, said = run("export run -o net.onnx", *named)
    assert status == 0 and (tmp_path / "net.onnx").exists(), said
