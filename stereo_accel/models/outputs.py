"""Finds the disparity maps or the restored views in whatever a user's model returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

# The sizes that a user's model may need its input padded to. Most networks halve their input four
# to six times, and some first divide it by three.
MULTIPLES = 1, 16, 32, 64, 48, 128, 192
_FINAL_KEYS = ("disparity", "disp_pred", "disp")
_HEADS_KEY = "disp_preds"


def disparity_maps(output: Any) -> list[Tensor]:
    """The `[B, h, w]` maps in a tensor, a sequence or a dict, with the final map last.

    A dict may also hold confidences or the right view's map, so only known keys are read.
    """
    if isinstance(output, Mapping):
        keys = [key for key in (_HEADS_KEY, *_FINAL_KEYS[::-1]) if key in output]
        if not keys and len(output) != 1:
            raise ValueError(
                f"the model returned a dict with the keys {list(output)}: put its disparity "
                f"under one of {list(_FINAL_KEYS)}"
            )
        output = [output[key] for key in keys or output]
    maps = _tensors(output)
    if not maps:
        raise ValueError(f"the model must return a disparity map, got {output!r:.100}")
    # The final map is often in the list of heads too.
    maps = [each for each in maps if each is not maps[-1]] + maps[-1:]
    return [each[:, 0] if each.dim() == 4 and each.shape[1] == 1 else each for each in maps]


def _tensors(output: Any) -> list[Tensor]:
    if isinstance(output, tuple | list):
        return [tensor for each in output for tensor in _tensors(each)]
    return [output] if isinstance(output, Tensor) else []


def restored_views(output: Any) -> list[Tensor]:
    """The two views in a sequence, or under `left` and `right` in a dict."""
    if isinstance(output, Mapping) and not {"left", "right"} <= output.keys():
        raise ValueError(
            f"the model returned a dict with the keys {list(output)}: put its views under "
            "'left' and 'right'"
        )
    if isinstance(output, Mapping):
        return [output["left"], output["right"]]
    return list(output) if isinstance(output, tuple | list | Tensor) and len(output) else [output]
