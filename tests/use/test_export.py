import numpy as np
import pytest
import torch

import stereo_accel as sa
from tests.use.conftest import livened

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def assert_portable(path, model, shape, tolerance):
    """Standard operators only, and right at a size that the export itself did not check."""
    graph = onnx.load(path).graph
    assert {node.domain for node in graph.node} == {""}
    for view in graph.input:
        sizes = [size.dim_param or size.dim_value for size in view.type.tensor_type.shape.dim]
        assert sizes == ["batch", 3, "height", "width"]
    assert sa.__path__[0].encode() not in path.read_bytes()

    left, right = torch.rand(2, *shape)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    found = np.stack(session.run(None, {"left": left.numpy(), "right": right.numpy()}))
    with torch.no_grad():
        expected = model(left, right)
    expected = torch.stack(expected) if isinstance(expected, tuple) else expected[None]
    assert expected.std() > 10 * tolerance
    np.testing.assert_allclose(found, expected, atol=tolerance)


@pytest.mark.parametrize(
    ("task", "shape", "tolerance"),
    [
        ("upscale", (3, 3, 1, 410), 1e-4),
        ("enhance", (1, 3, 16, 5), 1e-4),
        ("disparity", (1, 3, 40, 530), 0.01),
    ],
)
def test_the_command_exports_each_architecture(cli, here, models, weights, task, shape, tolerance):
    printed = cli("export -o model.onnx", weights[task]).out
    assert printed.count("ONNX Runtime is within") == 2
    assert [path.name for path in here.iterdir()] == ["model.onnx"]
    assert_portable(here / "model.onnx", models[task], shape, tolerance)


def test_psmnet_exports_with_aligned_corners_and_a_negative_minimum(tmp_path):
    model = sa.models.PSMNet(22, -6, hourglasses=1, align_corners=True)
    model = livened(model, *torch.rand(2, 2, 3, 32, 64))
    sa.export(model, tmp_path / "model.onnx")
    assert_portable(tmp_path / "model.onnx", model, (1, 3, 270, 32), 0.01)


def test_a_file_that_disagrees_with_pytorch_is_not_kept(tmp_path):
    class Diverging(torch.nn.Module):
        def forward(self, left, right):
            return left + torch.compiler.is_exporting(), left * right

    with pytest.raises(ValueError, match="differs from PyTorch by 1"):
        sa.export(Diverging(), tmp_path / "model.onnx")
    assert not any(tmp_path.iterdir())


class Strided(torch.nn.Module):
    """A user's matcher that takes only multiples of 32, and returns a dict."""

    def __init__(self):
        super().__init__()
        self.down, self.up = torch.nn.Conv2d(3, 2, 32, 32), torch.nn.ConvTranspose2d(2, 1, 32, 32)

    def forward(self, left, right):
        return {"disp_pred": self.up(self.down(left)) + 9 * right[:, :1], "features": left}


def test_a_users_model_exports_with_the_padding_that_it_needs(tmp_path):
    model = Strided()
    sa.export(model, tmp_path / "model.onnx")

    def padded(*views):
        views = (torch.nn.functional.pad(view, (0, 6, 0, 9), "replicate") for view in views)
        return model(*views)["disp_pred"][:, 0, :-9, :-6]

    assert_portable(tmp_path / "model.onnx", padded, (3, 3, 55, 90), 1e-4)


def test_a_model_of_one_size_exports_at_that_size(tmp_path):
    class Fixed(torch.nn.Linear):
        def forward(self, left, right):
            return super().forward(left - right).sum(1)

    with pytest.raises(ValueError, match="--size"):
        sa.export(Fixed(20, 20), tmp_path / "model.onnx")
    assert list(sa.export(Fixed(20, 20), tmp_path / "model.onnx", size=(8, 20))) == [(1, 8, 20)]
