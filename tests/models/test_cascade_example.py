import runpy
from pathlib import Path

import torch

from tests.support.parity import DEVICE


def test_every_stage_learns_and_any_size_runs(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/cascade.py"))
    model = example["train"](2, (32, 64))
    assert capsys.readouterr().out.count("loss") == 2
    # The attention's gains start at 0, so its bias gets a gradient from the second step on.
    layers = [model.exchange.position_bias, *(scorer[-1] for scorer in model.scorers)]
    assert all(layer.weight.grad.any() for layer in layers)
    disparity = model.eval()(*torch.rand(2, 1, 3, 21, 45, device=DEVICE))
    assert disparity.shape == (1, 21, 45)
    assert disparity.isfinite().all()
