"""Writes a model as an ONNX file, which is kept only if ONNX Runtime agrees with PyTorch."""

import copy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stereo_accel.io.files import PathLike, atomic_write
from stereo_accel.models.outputs import MULTIPLES, disparity_maps, restored_views
from stereo_accel.serialisation import load
from stereo_accel.serialisation.native import unwrap

Shape = tuple[int, int, int]
"""Batch, height and width."""

_OPSET = 18
# Tracing specialises on a size that is 1, or that happens to fit a window or need no padding.
_TRACED_SHAPE = (2, 300, 340)
# One is smaller than NAFSSR's pooling window and one is larger, and both need padding.
_CHECKED_SHAPES = ((2, 33, 47), (1, 70, 150))
_VIEW_NAMES = ["left_out", "right_out"]


def export(
    model: nn.Module | PathLike, path: PathLike, *, size: tuple[int, int] | None = None
) -> dict[Shape, float]:
    """Write a model as ONNX, in fp32 with standard operators, and check it in ONNX Runtime.

    The file's inputs are `left` and `right`, `[B, 3, H, W]` in [0, 1]. Its outputs are
    `disparity`, or `left_out` and `right_out`.

    Args:
        model: One of `sa.models`, your own stereo model, or anything that `sa.load` opens.
        path: The file to create or replace.
        size: A fixed height and width, at batch 1. By default the file takes any size and batch.

    Returns:
        The largest difference from PyTorch, for each batch, height and width that was checked.

    Example:
        >>> sa.export("nafssr-t-x2", "x2.onnx")  # doctest: +SKIP
    """
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise ValueError(f"export needs more packages: pip install {' '.join(missing)}")
    import onnxruntime

    model = copy.deepcopy(unwrap(model)) if isinstance(model, nn.Module) else load(model)
    exported = _Exported(model).to("cpu", torch.float32).eval().requires_grad_(False)
    shapes = [(1, *size)] if size else _CHECKED_SHAPES
    # A user's model does not state which sizes it takes, so try the usual multiples in turn.
    for exported.multiple in MULTIPLES:
        try:
            expected = {shape: torch.stack(exported(*_views(*shape))) for shape in shapes}
            break
        except (AssertionError, RuntimeError, ValueError) as error:
            if exported.multiple == MULTIPLES[-1]:
                raise _cannot_export(error, size) from error
    names = _VIEW_NAMES if len(expected[shapes[0]]) == 2 else ["disparity"]
    with atomic_write(path) as temporary:
        _write(exported, temporary, names, size)
        session = onnxruntime.InferenceSession(temporary, providers=["CPUExecutionProvider"])
        differences = {}
        for shape, wanted in expected.items():
            left, right = _views(*shape)
            found = session.run(None, {"left": left.numpy(), "right": right.numpy()})
            differences[shape] = float(np.abs(np.stack(found) - wanted.numpy()).max())
            if not differences[shape] <= (1e-3 if names == _VIEW_NAMES else 0.05):
                raise ValueError(
                    f"{path} was not written: ONNX Runtime differs from PyTorch by "
                    f"{differences[shape]:.3g} at a batch, height and width of {shape}"
                )
    return differences


class _Exported(nn.Module):
    """Pads the views to a `multiple`, and returns two views or the final disparity map."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.multiple = model, 1

    def forward(self, left: Tensor, right: Tensor) -> list[Tensor]:
        (height, width), step = left.shape[2:], self.multiple
        if step > 1:
            rows, columns = ((side + step - 1) // step * step - side for side in (height, width))
            left, right = (F.pad(v, (0, columns, 0, rows), "replicate") for v in (left, right))
        output = self.model(left, right)
        is_pair = isinstance(output, dict) and "left" in output
        results = restored_views(output) if is_pair else disparity_maps(output)
        if results[-1].dim() == 3:  # maps, and not images
            results = results[-1:]
        scale = results[0].shape[-1] // left.shape[-1]
        if not scale or results[0].shape[-2] != scale * left.shape[-2]:
            raise ValueError(f"its output is {list(results[0].shape)}, for {list(left.shape)}")
        return [r[..., : scale * height, : scale * width] for r in results] if step > 1 else results


def _views(batch: int, height: int, width: int) -> tuple[Tensor, Tensor]:
    scene = torch.rand(batch, 3, height, width + 4, generator=torch.Generator().manual_seed(0))
    return scene[..., :-4].contiguous(), scene[..., 4:].contiguous()


def _write(model: nn.Module, path: Path, names: list[str], size: tuple[int, int] | None) -> None:
    axes = {0: "batch", 2: "height", 3: "width"}
    try:
        program: Any = torch.onnx.export(
            model,
            _views(1, *size) if size else _views(*_TRACED_SHAPE),
            input_names=["left", "right"],
            output_names=names,
            dynamic_shapes=None if size else (axes, dict.fromkeys(axes, torch.export.Dim.DYNAMIC)),
            opset_version=_OPSET,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise _cannot_export(error.__cause__ or error, size) from error
    left, right = program.model.graph.inputs
    right.shape = left.shape  # so that both have the axes' names
    if not size and any(left.shape.is_static(axis) for axis in axes):
        raise _cannot_export("tracing fixed its size", size)
    # Each node records its Python stack, which would publish the paths on the user's machine.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.save(path, external_data=False)


def _cannot_export(cause: object, size: tuple[int, int] | None) -> ValueError:
    advice = "" if size else ". If it takes only one size, give --size HEIGHT WIDTH (or size=)"
    return ValueError(f"the model cannot be exported: {str(cause).strip():.300}{advice}")
