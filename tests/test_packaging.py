"""Builds and installs the package from a copy of the checkout."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = ["CMakeLists.txt", "LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"]
NO_NVCC = {"CUDACXX": "no-such-nvcc"}
EXTENSION = "stereo_accel/_C" + sysconfig.get_config_var("EXT_SUFFIX")
WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import stereo_accel as sa, torch
from stereo_accel.cli import main
from stereo_accel.kernels.disparity.cost_volume.extension import build_obstacle
print(sa.__file__, build_obstacle(), sa.disparity(*torch.rand(2, 3, 32, 64), device="cpu").shape)
main(["info"])
"""


def run(folder, *command, check=True, **variables):
    inherited = {k: v for k, v in os.environ.items() if k != "STEREO_ACCEL_REQUIRE_CUDA"}
    inherited.pop("TRITON_INTERPRET", None)
    result = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=inherited | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert not check or result.returncode == 0, result.stdout[-4000:]
    return result


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in FILES:
        shutil.copy(ROOT / name, folder)
    for name in ("csrc", "stereo_accel"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    return folder


@pytest.fixture(scope="module")
def distributions(source, tmp_path_factory):
    """The sdist, and the wheel that it gives without nvcc."""
    folder = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check"]
    run(source, *build, "--outdir", folder, **NO_NVCC)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


def files_in(source, folder):
    paths = (source / folder).rglob("*")
    return {
        path.relative_to(source).as_posix()
        for path in paths
        if path.is_file() and path.suffix != ".pyc"
    }


def test_nothing_is_left_out(source, distributions):
    with tarfile.open(distributions[0]) as sdist, zipfile.ZipFile(distributions[1]) as wheel:
        in_sdist = {name.partition("/")[2] for name in sdist.getnames()}
        assert in_sdist >= files_in(source, "csrc") | set(FILES)
        packaged = {name for name in wheel.namelist() if ".dist-info/" not in name}
        assert packaged == files_in(source, "stereo_accel")


def test_the_wheel_works_elsewhere_without_nvcc_or_triton(distributions, tmp_path):
    site = tmp_path / "site"
    with zipfile.ZipFile(distributions[1]) as wheel:
        wheel.extractall(site)
    assert (
        "stereo-accel = stereo_accel.cli:main" in next(site.rglob("entry_points.txt")).read_text()
    )
    # -S keeps an editable install's import hook from supplying the checkout's extension.
    path = os.pathsep.join([str(site), *(entry for entry in sys.path if entry != str(ROOT))])
    output = run(tmp_path, sys.executable, "-S", "-c", WITHOUT_TRITON, PYTHONPATH=path).stdout
    assert str(site) in output
    assert "the CUDA extension was not built" in output
    assert "32, 64])" in output


@pytest.mark.parametrize("required", [False, True])
def test_a_failed_rebuild_removes_the_old_extension(source, required):
    (source / EXTENSION).write_bytes(b"stale")
    build = [sys.executable, "setup.py", "build_ext", "--inplace"]
    result = run(source, *build, check=False, STEREO_ACCEL_REQUIRE_CUDA=int(required), **NO_NVCC)
    assert "nvcc was not found" in result.stdout
    assert (result.returncode != 0) == required
    assert not (source / EXTENSION).exists()


FAKE_NVCC = """#!/bin/sh
[ "$1" = --version ] && echo "Cuda compilation tools, release {version}, V{version}.0" && exit
exit {status}
"""


@pytest.mark.parametrize(
    ("installed", "driver", "chosen"),
    [
        (["11.5"], 13, None),
        (["12.2 refuses this gcc"], 13, None),
        (["11.5", "12.4"], 0, "12.4"),
        (["13.0", "12.4"], 13, "13.0"),
        (["13.0", "12.4"], 12, "12.4"),
        (["13.0"], 12, "13.0"),
    ],
)
def test_an_nvcc_that_will_not_do_gives_way(installed, driver, chosen, tmp_path, monkeypatch):
    """The first is on the path, and all are where NVIDIA installs them."""
    folders = {each: tmp_path / f"cuda-{each[:4]}" / "bin" for each in installed}
    for name, folder in folders.items():
        folder.mkdir(parents=True)
        (folder / "nvcc").write_text(FAKE_NVCC.format(version=name[:4], status=int(len(name) > 4)))
        (folder / "nvcc").chmod(0o755)
    backend = runpy.run_path(ROOT / "csrc" / "build_backend.py")["find_nvcc"].__globals__
    backend |= {"TOOLKITS": tmp_path, "_driver_version": lambda: driver}
    monkeypatch.setattr(sys, "path", [])
    variables = {"PATH": str(folders[installed[0]]), "CXX": "/bin/sh"}
    monkeypatch.setattr(os, "environ", variables)
    assert backend["find_nvcc"]() == (chosen and str(folders[chosen] / "nvcc"))
    assert backend["missing_compiler"]() == ([] if chosen else [backend["NVIDIA_COMPILER"]])


@pytest.mark.parametrize("origin", ["sdist", "wheel", "git"])
def test_pip_installs_it_and_the_demo_runs(source, distributions, tmp_path, pytestconfig, origin):
    if not pytestconfig.getoption("exhaustive"):
        pytest.skip("takes minutes and a package index: use --exhaustive")
    if origin == "git":
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        run(source, "git", "init")
        run(source, "git", "add", *FILES, "csrc", "stereo_accel")
        run(source, "git", *identity, "commit", "--message=Test")
    sdist, wheel = distributions
    package = {"sdist": sdist, "wheel": wheel, "git": f"git+{source.as_uri()}"}[origin]
    site, pip = tmp_path / "site", [sys.executable, "-m", "pip", "install"]
    run(tmp_path, *pip, "--no-deps", "--no-cache-dir", "--target", site, package)
    if shutil.which("nvcc") and origin != "wheel":
        assert (site / EXTENSION).exists()
    run(tmp_path, site / "bin" / "stereo-accel", "demo", PYTHONPATH=site)
    assert list(tmp_path.glob("*.png"))
