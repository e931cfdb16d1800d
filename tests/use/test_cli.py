import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import stereo_accel as sa
from stereo_accel.cli.demo import _timed_run
from stereo_accel.cli.demo.measuring import measure
from stereo_accel.inference import Upscaler


@pytest.fixture(autouse=True)
def _files(here, views):
    """`l.png` and `r.png`, and the same pair twice in `data/left` and `data/right`."""
    for side, view in zip(("left", "right"), views, strict=True):
        for path in (f"{side[0]}.png", f"data/{side}/a.png", f"data/{side}/b.tif"):
            sa.io.write_image(path, view)


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def contents(folder):
    return {name: (folder / name).read_bytes() for name in listing(folder)}


@pytest.mark.parametrize("task", ["upscale", "enhance"])
def test_a_pair_gives_pngs_named_after_it(cli, here, weights, views, task):
    cli(f"{task} l.png r.png -o out --weights", weights[task])
    assert listing(here / "out") == ["l.png", "r.png"]
    expected = getattr(sa, task)(*views, weights=weights[task])
    found = sa.io.read_pair("out/l.png", "out/r.png")
    torch.testing.assert_close(found, expected, atol=0.51 / 255, rtol=0)


def test_one_folder_holds_both_eyes_or_a_pair_in_each_file(cli, here, weights, views):
    sa.io.write_image("eyes/NLB_1.png", views[0])
    sa.io.write_image("eyes/NRB_1.png", views[1])
    sa.io.write_image("halves/1.png", torch.cat(views, 2))
    for folder in ("eyes", "halves"):
        cli(f"upscale {folder} -o {folder}-out --weights", weights["upscale"])
    eyes, halves = contents(here / "eyes-out"), contents(here / "halves-out")
    assert list(eyes) == ["left/NLB_1.png", "right/NRB_1.png"]
    assert halves == {"left/1.png": eyes["left/NLB_1.png"], "right/1.png": eyes["right/NRB_1.png"]}


@pytest.mark.parametrize("task", ["enhance", "upscale", "disparity"])
def test_an_ordinary_photograph_is_not_cut_in_two(cli, scene, task):
    sa.io.write_image("photo.png", scene.left[:, :200, :300])
    assert "photo.png does not hold two views" in cli(f"{task} photo.png -o out", status=1).err


def test_a_folder_of_deep_frames_has_one_scale(cli, weights, views):
    for side, view in zip("lr", views, strict=True):
        sa.io.write_image(f"{side}/0.png", view / 5, bits=12)
        sa.io.write_image(f"{side}/1.png", view, bits=12)
    cli("upscale l r -o inferred --weights", weights["upscale"])
    cli("upscale l r -o given --bits 12 --weights", weights["upscale"])
    assert contents(Path("inferred")) == contents(Path("given"))


@pytest.mark.parametrize("command", ["disparity", "depth --focal 100 --baseline 1"])
def test_the_previews_of_a_run_share_their_colours(cli, scene, command):
    for frame in 0, 1:
        left, right = (
            scene.left[:, 300:364, 100:196].clone(),
            scene.left[:, 300:364, 106:202].clone(),
        )
        if frame:
            left[:, :24, 50:90] = right[:, :24, 30:70] = scene.left[:, 200:224, 400:440]
        sa.io.write_image(f"l/{frame}.png", left), sa.io.write_image(f"r/{frame}.png", right)
    cli(f"{command} l r -o out --max-disparity 32")
    first, second = (sa.io.read_image(f"out/previews/{n}.pfm.preview.png")[:, 44:] for n in (0, 1))
    assert (first - second).abs().mean() < 0.03 and first.mean() > 0.2


def test_enhance_says_what_it_left_alone(cli):
    assert "l.png has no JPEG damage" in cli("enhance l.png r.png -o out").err


def test_a_pair_over_a_tasks_limit_is_refused_from_its_header(cli, here):
    (here / "big.pgm").write_bytes(b"P5 5000 4000 255\n")
    assert "big.pgm is 5000x4000" in cli("upscale big.pgm r.png -o out", status=1).err


def test_views_of_one_name_are_kept_apart(cli, here, weights):
    cli("upscale data/left data/right -o all --weights", weights["upscale"])
    assert listing(here / "all") == ["left/a.png", "left/b.png", "right/a.png", "right/b.png"]
    cli("upscale data/left/a.png data/right/a.png -o one --weights", weights["upscale"])
    assert contents(here / "one").items() < contents(here / "all").items()
    assert listing(here / "one") == ["left/a.png", "right/a.png"]


def test_disparity_files_and_previews(cli, here, weights, views):
    expected = sa.disparity(*views, weights=weights["disparity"])
    for name in ("d.pfm", "d.png"):
        cli(f"disparity l.png r.png -o out/{name} --weights", weights["disparity"])
        torch.testing.assert_close(sa.io.read_disparity(f"out/{name}"), expected, atol=0.01, rtol=0)
        assert Image.open(f"out/{name}.preview.png").mode == "RGB"
    cli("disparity data/left data/right -o maps --format png --weights", weights["disparity"])
    previews = ["previews/a.png.preview.png", "previews/b.png.preview.png"]
    assert listing(here / "maps") == ["a.png", "b.png", *previews]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("upscale l.png r.png -o . --overwrite", "would overwrite the input l.png"),
        ("enhance data/left data/right -o data --overwrite", "would overwrite the input"),
        ("upscale data/left data/right -o link --overwrite", "would overwrite the input"),
        ("disparity l.png r.png -o data/../r.png --overwrite", "would overwrite the input r.png"),
        ("disparity data/left data/right -o data/right --format png --overwrite", "the input"),
        ("disparity l.png r.png -o data/left/a.png", "already exists"),
        ("disparity l.png r.png -o d.jpg", ".pfm or .png"),
        ("disparity l.png r.png -o d.png --min-disparity -16 --max-disparity 0", "use .pfm"),
        ("upscale l.png r.png -o out.png", "must be a folder"),
        ("upscale l.png r.png -o l.png/out", "not a writable folder"),
        ("upscale l.png data/right -o out", "two files or two folders"),
        ("upscale data/left data/left -o out", "a folder each"),
        ("upscale l.png r.png -o out --device mps:7", "cannot compute on"),
        ("upscale l.png r.png -o out --device meta", "cannot compute on"),
        ("upscale l.png none.png -o out", "none.png does not exist"),
        ("upscale l.png r.png -o out --weights l.png", "l.png is cut off or is not a checkpoint"),
        ("upscale l.png r.png -o out --weights sled-net", "needs NAFSSR weights"),
        ("evaluate upscale data -o l.png --overwrite", "must end in .json"),
        ("evaluate upscale kitti2015=data", "holds no kitti2015 scenes"),
        ("evaluate disparity data", "scene a: it has no true disparity"),
        ("demo -o l.png", "already exists"),
        ("export sled-net -o l.png --overwrite", "must end in .onnx"),
    ],
)
def test_a_refusal_says_why_and_changes_nothing(cli, here, line, message):
    (here / "link").symlink_to(here / "data")
    before = contents(here)
    assert message in cli(line, status=1).err
    assert contents(here) == before


def test_results_that_would_share_a_name_are_refused(cli, here):
    for side in ("left", "right"):
        shutil.copy(f"data/{side}/a.png", f"data/{side}/b.png")
    assert (
        "both be named out/left/b.png" in cli("upscale data/left data/right -o out", status=1).err
    )
    assert not (here / "out").exists()


def test_earlier_results_are_replaced_only_on_request(cli, here, weights):
    (here / "out").mkdir()
    (here / "out/r.png").write_text("mine")
    cli("upscale l.png r.png -o out --weights", weights["upscale"], status=1)
    assert contents(here / "out") == {"r.png": b"mine"}
    cli("upscale l.png r.png -o out --overwrite --weights", weights["upscale"])
    assert Image.open("out/r.png").size == (88, 72)


def test_a_bad_pair_is_named_and_the_rest_are_done(cli, here, weights):
    (here / "data/right/a.png").write_bytes((here / "r.png").read_bytes()[:200])
    printed = cli("upscale data/left data/right -o out --weights", weights["upscale"], status=1)
    assert "data/right/a.png is cut off" in printed.err and "1 of 2" in printed.out
    assert listing(here / "out") == ["left/b.png", "right/b.png"]


def test_evaluation_prints_what_it_writes(cli, here, weights):
    printed = cli("evaluate upscale data --weights", weights["upscale"]).out
    report = json.loads((here / "evaluate-upscale.json").read_text())
    assert [scene["name"] for scene in report["scenes"]] == ["a", "b"]
    assert report["protocol"] in printed
    assert all(f"{report['results'][row]['PSNR']:.2f}" in printed for row in ("bicubic", "model"))
    cli("evaluate upscale data --limit 1 --weights", weights["upscale"])
    assert len(json.loads((here / "evaluate-upscale-2.json").read_text())["scenes"]) == 1


def test_enhancement_is_plotted(cli, here, weights):
    cli("evaluate enhance data --limit 1 --quality 20 -o e.json --weights", weights["enhance"])
    assert list(json.loads((here / "e.json").read_text())["results"]) == ["JPEG q20", "model q20"]
    assert Image.open("e.rate-distortion.png").width > 500


def test_a_model_scores_perfectly_against_its_own_maps(cli, here, weights):
    line = "disparity data/left data/right --min-disparity 0 --max-disparity 16 -o data/disparity"
    cli(f"{line} --weights", weights["disparity"])
    cli("evaluate disparity data -o d.json --weights", weights["disparity"])
    results = json.loads((here / "d.json").read_text())["results"]
    assert results["model"]["EPE"] < 1e-3 < results["SGBM"]["EPE"]


def test_an_infinite_psnr_is_null_in_the_report(cli, here, weights):
    for side in ("left", "right"):
        sa.io.write_image(f"black/{side}/a.png", torch.zeros(3, 16, 16))
    cli("evaluate upscale black -o b.json --weights", weights["upscale"])
    assert json.loads((here / "b.json").read_text())["results"]["bicubic"]["PSNR"] is None


def test_analyse_needs_no_data(cli, here):
    printed = cli("analyse").out
    results = json.loads((here / "analyse.json").read_text())["results"]
    assert results["cross-view, same place"]["CC"] > results["cross-view"]["CC"]
    assert f"{results['intra-view']['MI']:.4f}" in printed


def test_info_gives_each_operator_a_backend_and_a_reason(cli):
    lines = cli("info --device cpu").out.splitlines()
    for operator in sa.ops.__all__:
        (line,) = (line for line in lines if line.startswith(f"{operator} "))
        assert "PyTorch reference" in line and "not on an NVIDIA GPU" in line


def test_info_names_the_kernels_where_nothing_is_in_their_way(cli, monkeypatch):
    for name in ("device_obstacle", "triton_obstacle"):
        monkeypatch.setattr(f"stereo_accel.cli.info.{name}", lambda *_: None)
    monkeypatch.setattr("stereo_accel.cli.info.cuda_obstacle", lambda *_: "it was not built")
    rows = {line.split("  ")[0]: line for line in cli("info").out.splitlines()}
    assert "Triton kernel" in rows["soft_argmin"] and "it was not built" in rows["cost_volume"]


def test_the_demo_runs_all_three_models_and_saves_a_sheet(cli):
    printed = cli("demo").out
    assert all(printed.count(name) == 2 for name in ("SLED-Net", "NAFSSR-T", "MarsSQE-S"))
    assert "23.82 dB for Bicubic" in printed and printed.count("MiB") >= 3
    assert sa.io.read_image("demo.png").std() > 0.1


def test_with_kernels_the_demo_compares_them_with_plain_pytorch(models, views):
    def shift_the_first_call(module, inputs, output):
        calls.append(output)
        return output if len(calls) > 1 else (output[0] + 0.5, output[1])

    table, calls, upscaler = [], [], Upscaler(models["upscale"], device="cpu")
    with upscaler.model.register_forward_hook(shift_the_first_call):
        _timed_run(table, True, "tiny", upscaler, torch.stack(views))
    assert table[0]["Input"] == "44x36 fp32"
    assert table[0]["Mean difference from it"] == "2.5e-01 of full scale"


def test_peak_memory_counts_what_is_alive_at_once():
    def allocate():
        torch.empty(2**20)
        return torch.cat([torch.empty(2**18), torch.empty(2**20)])[:1]

    assert measure(allocate, torch.device("cpu")).peak_bytes == 2 * 4 * (2**18 + 2**20)


def test_starting_a_command_imports_no_heavy_library():
    heavy = "cv2 lpips matplotlib onnx onnxruntime skimage tensorboard torchvision"
    script = f"import sys, stereo_accel.cli; print(*set({heavy.split()}) & set(sys.modules))"
    root = sa.__path__[0] + "/.."
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, check=True)
    assert done.stdout.split() == []
