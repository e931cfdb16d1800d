"""What else a user waits for: importing, the first call's compilation, files and commands."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image

import stereo_accel as sa
from benchmarks.case import GPU, OURS, PLAIN
from benchmarks.results import Measurement, Result

FIRST_CALL = """
import torch, stereo_accel as sa
model, views = sa.models.{}().cuda().bfloat16().eval(), torch.rand(2, 1, 3, 256, 256).cuda()
with torch.no_grad():
    model(*views)
torch.cuda.synchronize()
"""


@pytest.fixture
def timed(benchmark, record, pytestconfig):
    def run(name, call, contestant=OURS, shape="", rounds=1):
        key = f"waiting-{name}"
        if pytestconfig.getoption("compile_only"):
            pytest.skip("has no rival to compile")
        if pytestconfig.getoption("headline") or pytestconfig.getoption("small"):
            pytest.skip("is not one of the chosen settings")
        if pytestconfig.getoption("resume") and key in record.finished:
            pytest.skip("already in the results file")
        benchmark.group = key
        benchmark.pedantic(call, rounds=rounds)
        if not benchmark.disabled:
            measurement = Measurement(contestant, False, 1e3 * benchmark.stats["median"])
            record.add(key, Result("waiting", name, shape, complete=True), measurement)

    return run


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.DEVNULL)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The Motorcycle pair as files: whole on a GPU, and a crop on the CPU."""
    folder, crop = tmp_path_factory.mktemp("pair"), np.s_[:] if GPU else np.s_[200:264, 300:396]
    for name, view in zip(("left", "right"), skimage.data.stereo_motorcycle(), strict=False):
        Image.fromarray(view[crop]).save(folder / f"{name}.png")
    return folder / "left.png", folder / "right.png"


@pytest.mark.parametrize(("contestant", "package"), [(OURS, "stereo_accel"), (PLAIN, "torch")])
def test_import(timed, contestant, package):
    timed("import", partial(python, "-c", f"import {package}"), contestant, rounds=3 if GPU else 1)


@pytest.mark.skipif(not GPU, reason="the CPU path compiles nothing")
@pytest.mark.parametrize("cache", ["cold", "warm"])
@pytest.mark.parametrize("model", ["NAFSSR", "SLEDNet", "PSMNet", "MarsSQE"])
def test_first_call(timed, tmp_path_factory, model, cache):
    folder = tmp_path_factory.getbasetemp() / f"triton-{model}"
    if cache == "warm" and not folder.exists():
        pytest.skip("follows the cold call")
    caches = {"TRITON_CACHE_DIR": str(folder), "STEREO_ACCEL_CACHE": str(folder)}
    caches["STEREO_ACCEL_TUNE"] = "1"
    call = partial(python, "-c", FIRST_CALL.format(model), **caches)
    timed(f"first call of {model}, {cache} cache", call, shape="1x256x256")


@pytest.mark.parametrize("contestant", [OURS, PLAIN])
@pytest.mark.parametrize("direction", ["read", "write"])
def test_png(timed, tmp_path, direction, contestant):
    path, pixels = tmp_path / "view.png", skimage.data.stereo_motorcycle()[0]
    Image.fromarray(pixels).save(path)
    image = sa.io.read_image(path)

    def read():
        return torch.from_numpy(np.array(Image.open(path).convert("RGB"))).movedim(2, 0) / 255

    def write():
        Image.fromarray((255 * image.clamp(0, 1)).round().byte().movedim(0, 2).numpy()).save(path)

    calls = {
        "read": {OURS: partial(sa.io.read_image, path), PLAIN: read},
        "write": {OURS: partial(sa.io.write_image, path, image), PLAIN: write},
    }
    shape = "1x{}x{}".format(*image.shape[1:])
    timed(f"{direction} a PNG", calls[direction][contestant], contestant, shape, rounds=5)


@pytest.mark.parametrize("command", ["upscale", "disparity", "enhance"])
def test_command_on_a_pair(timed, tmp_path, pair, command):
    output = tmp_path / ("disparity.pfm" if command == "disparity" else "views")
    call = partial(python, "-m", "stereo_accel", command, *pair, "-o", output)
    with Image.open(pair[0]) as view:
        timed(f"stereo-accel {command}", call, shape=f"1x{view.height}x{view.width}")


@pytest.mark.parametrize("command", ["info", "demo"])
def test_command_without_arguments(timed, tmp_path, monkeypatch, pytestconfig, command):
    if command == "demo" and not GPU and not pytestconfig.getoption("sweep"):
        pytest.skip("on the CPU the demo is timed with --sweep")
    monkeypatch.chdir(tmp_path)
    timed(f"stereo-accel {command}", partial(python, "-m", "stereo_accel", command))
