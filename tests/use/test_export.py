import numpy as np
import pytest
import torch

import stereo_accel as sa
from stereo_accel.serialisation import onnx_export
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
    onnx_export.export_onnx(model, tmp_path / "model.onnx")
    assert_portable(tmp_path / "model.onnx", model, (1, 3, 270, 32), 0.01)


def test_a_file_that_disagrees_with_pytorch_is_not_kept(tmp_path):
    class Diverging(torch.nn.Module):
        def forward(self, left, right):
            return left + torch.compiler.is_exporting(), left * right

    with pytest.raises(ValueError, match="differs from PyTorch by 1"):
        onnx_export.export_onnx(Diverging(), tmp_path / "model.onnx")
    assert not any(tmp_path.iterdir())
