from types import SimpleNamespace

import pytest
import torch

import stereo_accel as sa
from stereo_accel.cli import main
from stereo_accel.evaluation import motorcycle


def livened(model, left, right):
    """An untrained model whose output depends on both views, as a trained one's does."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("beta", "gamma")):
                parameter.normal_(std=0.3)
        norms = [layer for layer in model.modules() if hasattr(layer, "running_var")]
        for norm in norms:
            norm.momentum = 1.0
        if norms:
            model.train()(left, right)
    return model.eval()


@pytest.fixture(scope="session")
def scene():
    return motorcycle()


@pytest.fixture(scope="session")
def views(scene):
    return scene.left[:, 200:236, 300:344].clone(), scene.right[:, 200:236, 252:296].clone()


@pytest.fixture(scope="session")
def models(scene):
    """A small model for each command."""
    torch.manual_seed(0)
    pair = [view[None, :, 200:264, 300:396] for view in (scene.left, scene.right)]
    return {
        "upscale": livened(sa.models.NAFSSR(scale=2, width=8, blocks=1), *pair),
        "enhance": livened(sa.models.MarsSQE("S"), *pair),
        "disparity": livened(sa.models.SLEDNet(16), *pair),
    }


@pytest.fixture(scope="session")
def weights(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    for task, model in models.items():
        sa.save(model, folder / f"{task}.safetensors")
    return {task: folder / f"{task}.safetensors" for task in models}


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def cli(capsys, here):
    """Runs a command line in a fresh folder, checks its exit status, and gives what it printed."""

    def run(line, *more, status=0):
        with pytest.raises(SystemExit) as stopped:
            main([*line.split(), *map(str, more)])
        out, err = capsys.readouterr()
        assert stopped.value.code == status, out + err
        return SimpleNamespace(out=out, err=err)

    return run
