"""How a layer's computation is replaced while the layer itself stays."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn


class Replacement(nn.Module):
    """Our `forward` for one kind of published layer, mixed in ahead of that layer's class.

    The object, with its parameters, submodules and hooks, stays the user's own. So do its
    state-dict keys, and optimisers that hold its parameters.
    """

    name: ClassVar[str]
    # Submodules and parameters that every layer of this kind has, edited or not.
    parts: ClassVar[tuple[str, ...]]
    probe_dtype: ClassVar[torch.dtype] = torch.float64
    # Relative errors that rounding alone explains, in outputs and in gradients.
    tolerances: ClassVar[tuple[float, float]] = (1e-7, 1e-6)

    @classmethod
    def resembles(cls, layer: Any) -> bool:
        return all(isinstance(getattr(layer, part, None), nn.Module | Tensor) for part in cls.parts)

    @staticmethod
    def has_published_shapes(layer: Any) -> bool:
        raise NotImplementedError

    @staticmethod
    def probe_arguments(layer: Any, training: bool) -> tuple:
        """Small arguments that exercise `layer`, a copy that may be adjusted to suit them."""
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Some published layers put their computation here instead of in forward.
        return nn.Module.__call__(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return _new, type(self).__bases__, self.__getstate__()


_MIXED: dict[tuple[type, type], type] = {}


def mixed_class(replacement: type, original: type) -> type:
    bases = replacement, original
    if bases not in _MIXED:
        _MIXED[bases] = type(original.__name__, bases, {"__module__": original.__module__})
    return _MIXED[bases]


def _new(replacement: type, original: type) -> nn.Module:
    return object.__new__(mixed_class(replacement, original))


def same_shapes(layer: nn.Module, build_ours: Callable[[], nn.Module]) -> bool:
    with torch.device("meta"):
        ours = build_ours()
    theirs, expected = ({n: p.shape for n, p in m.named_parameters()} for m in (layer, ours))
    return theirs == expected
