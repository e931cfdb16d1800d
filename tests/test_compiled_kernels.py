"""Every kernel's compiled code, forward and backward, on a card or on the soft GPU."""

import pytest
import torch

import stereo_accel as sa
from stereo_accel.cli.check import worker
from stereo_accel.cli.check.families import FAMILIES, Family
from stereo_accel.kernels.runtime import backend
from tests.offline.compile import MOST_CANDIDATES

pytestmark = pytest.mark.gpu

# Where there are several cards, one that is not the current one.
CARD = torch.device("cuda", max(torch.cuda.device_count() - 1, 0))
SETTINGS = [
    pytest.param(
        dtype,
        tile,
        id=f"{name}-{f'candidate{tile}' if tile else 'default'}",
        marks=[pytest.mark.slow] * bool(tile or name != "bf16"),
    )
    for name, dtype in {"bf16": torch.bfloat16, "fp16": torch.half, "fp32": torch.float}.items()
    for tile in range(MOST_CANDIDATES)
]


@pytest.mark.parametrize(("dtype", "tile"), SETTINGS)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_its_reference(name, dtype, tile):
    report = worker.family_accuracy(name, CARD, dtype, tile, small=True)
    assert report["status"] == "ok", report["why"]


@pytest.mark.parametrize("factor", [1.01, 1.2])
def test_a_wrong_gradient_in_a_modules_third_call_fails_the_check(factor, monkeypatch):
    class Faulty(torch.nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            if self.calls == 3 and backend.selected() == "kernel":
                x.register_hook(lambda gradient: factor * gradient)
            return sa.ops.soft_argmin(x)

    monkeypatch.setitem(FAMILIES, "faulty", Family(Faulty, (12,), has_relu=True))
    report = worker.family_accuracy("faulty", CARD, torch.float32, small=True)
    assert report["status"] == "failed"
    assert "gradient of input 0" in report["why"]
