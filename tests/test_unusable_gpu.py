"""A GPU that PyTorch cannot use is reported, with the cure."""

import json
from unittest.mock import Mock

import pytest
import torch

from stereo_accel.cli import main
from stereo_accel.inference import gpu_problems
from stereo_accel.inference.running import choose_device
from stereo_accel.kernels.runtime.backend import FallbackWarning

CURE = "torch==2.10.*"


@pytest.fixture
def old_driver(monkeypatch, tmp_path):
    """What a PyTorch for CUDA 13 does with a driver for CUDA 12.4."""

    def start():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", start)


def status(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    return stopped.value.code


def test_info_gives_the_cure(old_driver, capsys):
    assert status("info") == 0
    assert CURE in capsys.readouterr().out


def test_check_fails_with_the_cure(old_driver, tmp_path, capsys):
    assert status("check") == 1
    assert CURE in capsys.readouterr().err
    assert CURE in json.loads((tmp_path / "check.json").read_text())["result"]


def test_the_cpu_is_never_taken_quietly(old_driver):
    with pytest.warns(FallbackWarning, match="for CUDA 13, and this one is for CUDA 12"):
        assert choose_device(None).type == "cpu"
    with pytest.raises(ValueError, match="update NVIDIA's driver"):
        choose_device("cuda")


def test_a_gpu_that_is_absent_or_hidden_is_no_problem(old_driver, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(gpu_problems, "DEVICE_FILES", tmp_path)
    assert CURE in gpu_problems.gpu_problem()  # the driver itself shows that there is one
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError("no NVIDIA driver")))
    assert gpu_problems.gpu_problem() is None
    (tmp_path / "nvidia0").touch()
    assert "nvidia-smi" in gpu_problems.gpu_problem()
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "built without CUDA" in gpu_problems.gpu_problem()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu_problems.gpu_problem() is None


@pytest.mark.parametrize(
    ("arch", "built", "cure"),
    [
        (89, ["sm_75", "sm_86", "sm_90a"], None),
        (120, ["sm_90", "compute_90"], None),
        (120, ["sm_86", "sm_90"], "--upgrade"),
        (61, ["sm_75", "compute_120"], "cu126"),
    ],
)
def test_a_gpu_that_pytorch_has_no_code_for(arch, built, cure, old_driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: divmod(arch, 10))
    assert cure in gpu_problems.gpu_problem() if cure else gpu_problems.gpu_problem() is None
