"""The commands, with tuning on, through the compiled kernels and beside the CPU."""

import json

import pytest
import skimage.data
import torch
from PIL import Image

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
    tuning.forget()
    yield paths
    tuning.forget()


@pytest.mark.parametrize("command", ["upscale", "enhance", "disparity"])
def test_a_command_agrees_with_the_cpu(command, pair, tmp_path):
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


def test_check_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("STEREO_ACCEL_TUNE", "1")
    run("check", "--small", "-o", tmp_path / "check.json")
    assert json.loads((tmp_path / "check.json").read_text())["tuning"]
