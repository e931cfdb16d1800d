"""Calls a user's own model, which may need padded views and may return a list or a dict."""

import traceback
from collections.abc import Callable
from numbers import Integral
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stereo_accel.inference.tiling import is_out_of_memory
from stereo_accel.models.outputs import MULTIPLES, disparity_maps, restored_views

# For each model and size of view, the padding that worked.
_PADDINGS: WeakKeyDictionary[nn.Module, dict[tuple[int, int], tuple[int, int]]]
_PADDINGS = WeakKeyDictionary()


def disparity_of(model: nn.Module, left: Tensor, right: Tensor) -> Tensor:
    """The model's final `[B, H, W]` map, in float32."""

    def final_map(output: Any, view: Tensor) -> Tensor:
        maps, wanted = disparity_maps(output), [len(view), *view.shape[2:]]
        if full_size := [each for each in maps if list(each.shape) == wanted]:
            return full_size[-1]
        raise ValueError(
            f"disparity needs a model whose call on two views of {list(view.shape)} gives a map of "
            f"{wanted}, and the given model gave {list(maps[-1].shape)}"
        )

    return _call_padded(model, left, right, final_map)


def scale_of(model: nn.Module, view: Tensor) -> int:
    """The model's `scale` attribute, or else the factor by which it enlarges `view`."""
    if isinstance(stated := getattr(model, "scale", None), Integral):
        return int(stated)

    def first_view(output: Any, _: Tensor) -> Tensor:
        if not isinstance(first := restored_views(output)[0], Tensor):
            raise ValueError(f"the model must return two views, got {output!r:.100}")
        return first

    return max(_call_padded(model, view, view, first_view).shape[-1] // view.shape[-1], 1)


def views_of(model: nn.Module, left: Tensor, right: Tensor, scale: int) -> Tensor:
    """The model's two views, `[2, B, 3, scale * H, scale * W]`."""

    def both_views(output: Any, view: Tensor) -> Tensor:
        views = restored_views(output)
        found = [list(v.shape) if isinstance(v, Tensor) else type(v).__name__ for v in views]
        wanted = [len(view), 3, *(scale * side for side in view.shape[2:])]
        if found != [wanted, wanted]:
            raise ValueError(
                f"this needs a model whose call on two views of {list(view.shape)} gives two of "
                f"{wanted}, as a sequence or under the keys left and right; it gave {found}"
            )
        return torch.stack(views)

    return _call_padded(model, left, right, both_views)


def _call_padded(
    model: nn.Module, left: Tensor, right: Tensor, read: Callable[[Any, Tensor], Tensor]
) -> Tensor:
    """`read(output, view)`, with the least padding that the model accepts, cropped off again.

    A model does not state which sizes it takes, so the usual multiples are tried in turn.
    """
    dtypes = {each.dtype for each in model.parameters() if each.is_floating_point()}
    dtype = dtypes.pop() if len(dtypes) == 1 else left.dtype
    size = height, width = left.shape[2], left.shape[3]
    known, errors = _PADDINGS.setdefault(model, {}), []
    paddings = dict.fromkeys((-height % multiple, -width % multiple) for multiple in MULTIPLES)
    for rows, columns in [known[size]] if size in known else paddings:
        # Padding always copies, so the model may change its inputs in place.
        padded = (F.pad(view, (0, columns, 0, rows), "replicate") for view in (left, right))
        views = [view.to(dtype).contiguous() for view in padded]
        try:
            result = read(model(*views), views[0])
        except (RuntimeError, ValueError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # frees the failed call's activations
            errors.append(error)
            continue
        known[size], scale = (rows, columns), result.shape[-1] // (width + columns)
        return result[..., : scale * height, : scale * width].float()
    errors[0].add_note(f"Padding the views to multiples of {MULTIPLES[1:]} did not help.")
    raise errors[0]
