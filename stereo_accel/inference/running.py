"""What the three tasks share: choosing weights, device and precision, and checking sizes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from stereo_accel.inference.views import View, as_pair, name_of, size_of
from stereo_accel.io.files import PathLike
from stereo_accel.serialisation import load
from stereo_accel.serialisation.native import unwrap

WeightsLike = PathLike | nn.Module | None
Device = str | torch.device | None
Precision = Literal["auto", "fp32", "fp16", "bf16"]

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
MAX_SIDE = 16_384


def choose_device(device: Device) -> torch.device:
    """`device`, checked, or else the GPU if there is one."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise ValueError(f"device must be such as cpu, cuda or cuda:1, got {device!r}") from None
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {chosen}, but PyTorch sees {torch.cuda.device_count()} GPUs")
    return chosen


def choose_precision(precision: Precision, device: torch.device) -> str:
    if precision == "auto":
        has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        return "bf16" if has_bf16 else "fp32"
    if precision not in DTYPES:
        raise ValueError(f"precision must be auto, {', '.join(DTYPES)}, got {precision!r}")
    return precision


class Runner:
    """A model that is loaded once and then called on any number of pairs."""

    task: ClassVar[str]
    architectures: ClassVar[tuple[str, ...]]
    max_pixels: ClassVar[int]
    min_side: ClassVar[int] = 1

    def __init__(self, weights: PathLike | nn.Module, device: Device, precision: Precision) -> None:
        self.model: Any
        if isinstance(weights, nn.Module):
            self.model, self.source = unwrap(weights), "the given model"
            self.device = choose_device(device or next(weights.parameters()).device)
        else:
            self.device = choose_device(device)
            self.model, self.source = load(weights), str(weights)
        kinds = [kind.__name__ for kind in type(self.model).__mro__]
        if not set(kinds) & set(self.architectures):
            raise ValueError(
                f"{self.task} needs {' or '.join(self.architectures)} weights, "
                f"and {self.source} is a {kinds[0]}"
            )
        self.model.to(self.device)
        self.precision = choose_precision(precision, self.device)

    def describe(self) -> dict[str, Any]:
        """What a report has to say about the model."""
        return {
            "weights": self.source,
            "architecture": type(self.model).__name__,
            "settings": self.model.settings,
            "device": str(self.device),
            "precision": self.precision,
        }

    def prepare(self, left: View, right: View) -> tuple[Tensor, Tensor]:
        """The views as channels-last batches on the device, once their size is checked."""
        pair = as_pair(left, right)
        height, width = pair[0].shape[2:]
        found = f"{name_of(left, 'left')} is {size_of(pair[0])}, and {self.task} takes"
        if height * width > self.max_pixels or max(height, width) > MAX_SIDE:
            raise ValueError(
                f"{found} at most {self.max_pixels:,} pixels and {MAX_SIDE:,} a side: "
                "crop or shrink the pair"
            )
        if min(height, width) < self.min_side:
            raise ValueError(f"{found} at least {self.min_side}x{self.min_side}")
        first, second = (view.to(self.device, memory_format=torch.channels_last) for view in pair)
        return first, second

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, no gradients and the chosen precision. The model gets its modes back."""
        training = [module for module in self.model.modules() if module.training]
        if training:
            self.model.eval()
        reduced = self.precision != "fp32"
        dtype = DTYPES[self.precision] if reduced else None
        try:
            with torch.no_grad(), torch.autocast(self.device.type, dtype, enabled=reduced):
                yield
        finally:
            for module in training:
                module.training = True

    def checked(self, result: Tensor) -> Tensor:
        if not result.isfinite().all():
            raise ValueError(f"{self.source} gave NaN or infinite values in {self.precision}")
        return result.float()
