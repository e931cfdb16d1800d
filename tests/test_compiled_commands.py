"""The commands, with tuning on, through the compiled kernels and beside the CPU."""

import json

import pytest
import skimage.data
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stereo_accel as sa
from stereo_accel.cli import main
from stereo_accel.cli.check.worker import naming_kernels
from stereo_accel.kernels.runtime import tuning

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def run(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main(list(map(str, arguments)))
    assert stopped.value.code == 0


@pytest.fixture
def pair(tmp_path, monkeypatch):
    """A crop of Motorcycle. Tuning is made to treat it as large."""
    monkeypatch.setenv("STEREO_ACCEL_TUNE", "1")
    monkeypatch.setenv("STEREO_ACCEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "SMALL_INPUT", 0)
    paths = tmp_path / "left.png", tmp_path / "right.png"
    for path, view in zip(paths, skimage.data.stereo_motorcycle(), strict=False):
        Image.fromarray(view[100:132, 500:596]).save(path)
    tuning.clear_caches()
    yield paths
    tuning.clear_caches()


@pytest.mark.parametrize("command", ["upscale", "enhance", "disparity"])
def test_a_command_agrees_with_the_cpu(command, pair, tmp_path):
    if command == "enhance":  # it would leave a lossless picture as it is
        for path in pair:
            Image.open(path).save(path.with_suffix(".jpg"), quality=30)
        pair = [path.with_suffix(".jpg") for path in pair]

    def result(device):
        output = tmp_path / (f"{device}.pfm" if command == "disparity" else device)
        run(command, *pair, "-o", output, "--device", device)
        if command == "disparity":
            return sa.io.read_disparity(output).nan_to_num(0, 0, 0)
        return 255 * torch.stack([sa.io.read_image(path) for path in sorted(output.iterdir())])

    with naming_kernels(torch.device("cuda"), wait=False) as kernels:
        ours = result("cuda")
    assert kernels
    assert list((tmp_path / "cache").rglob("*.json"))
    assert (ours - result("cpu")).abs().median() <= (0.1 if command == "disparity" else 1)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("recipe", "weights", "options"),
    [
        ("nafssr", "nafssr-t-x2", "--crop 8 24 --batch 1 --ema 0"),
        ("marssqe", "marssqe-s", "--crop 16 32 --batch 1"),
        ("sled-net", "sled-net", "--crop 32 96 --batch 1 --model max_disparity=64"),
    ],
    ids=["upscale", "enhance", "disparity"],
)
def test_training_agrees_with_the_cpu(recipe, weights, options, precision, pair, tmp_path):
    """Of five steps, the fourth is recorded as a CUDA graph and the fifth replays it."""
    for side, path in zip(("left", "right"), pair, strict=True):
        sa.io.write_image(tmp_path / "data" / side / "a.png", sa.io.read_image(path))
    truth = skimage.data.stereo_motorcycle()[2][100:132, 500:596]
    sa.io.write_disparity(tmp_path / "data/disparity/a.pfm", truth)

    def flattened(source):
        return torch.cat([weight.detach().flatten() for weight in sa.load(source).parameters()])

    def train(device, precision):
        folder = tmp_path / device
        line = f"{options} --steps 5 --log-every 1 --workers 0 --warmup 0 --learning-rate 1e-5"
        line += f" --init {weights} --device {device} --precision {precision}"
        run("train", recipe, "-o", folder, "--data", tmp_path / "data", *line.split())
        losses = EventAccumulator(str(folder)).Reload().Scalars("loss/total")
        return [loss.value for loss in losses], flattened(folder) - flattened(weights)

    with naming_kernels(torch.device("cuda"), wait=False) as kernels:
        losses, update = train("cuda", precision)
    assert kernels
    assert list((tmp_path / "cache").rglob("*.json"))
    expected_losses, expected_update = train("cpu", "fp32")
    error = (update - expected_update).norm() / expected_update.norm()
    exact = precision == "fp32"
    assert len(losses) == 5
    assert losses == pytest.approx(expected_losses, rel=1e-3 if exact else 0.05)
    assert error < (0.02 if exact else 0.4)


def test_check_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("STEREO_ACCEL_TUNE", "1")
    run("check", "--small", "-o", tmp_path / "check.json")
    assert json.loads((tmp_path / "check.json").read_text())["tuning"]
