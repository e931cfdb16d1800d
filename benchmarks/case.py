"""What is timed: a case, and a setting of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
OURS, PLAIN = "ours", "plain"

Mode = Literal["forward", "training"]
# Given our module or function, something that takes the same inputs and uses the same weights.
Rival = Callable[[Any], Callable[..., Any]]


class Shape(NamedTuple):
    batch: int
    height: int
    width: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


def shapes(text: str) -> tuple[Shape, ...]:
    """Such as "8x30x90 1x270x480"."""
    return tuple(Shape(*map(int, each.split("x"))) for each in text.split())


@dataclass(frozen=True)
class Inputs:
    """Draws a case's inputs. They are made in float32, so every dtype sees the same numbers."""

    shape: Shape
    dtype: torch.dtype
    channels_last: bool
    training: bool

    def tensor(self, *size: int, scale: float = 1.0) -> Tensor:
        return self._place(scale * torch.randn(size, device=DEVICE), self.dtype, self.training)

    def features(self, channels: int, count: int = 1) -> list[Tensor]:
        size = (self.shape.batch, channels, *self.shape[1:])
        noise = [self._laid_out(torch.randn(size, device=DEVICE)) for _ in range(count)]
        return [self._place(each, self.dtype, self.training) for each in noise]

    def images(self, count: int = 2) -> list[Tensor]:
        size = (self.shape.batch, 3, *self.shape[1:])
        noise = [self._laid_out(torch.rand(size, device=DEVICE)) for _ in range(count)]
        return [self._place(each, torch.float32 if self.training else self.dtype) for each in noise]

    def coordinates(self, gradient: bool) -> Tensor:
        columns = self.shape.width * torch.rand(self.shape, device=DEVICE)
        return self._place(columns, torch.float32, gradient and self.training)

    def _laid_out(self, tensor: Tensor) -> Tensor:
        return tensor.to(memory_format=torch.channels_last) if self.channels_last else tensor

    @staticmethod
    def _place(tensor: Tensor, dtype: torch.dtype, gradient: bool = False) -> Tensor:
        return tensor.to(dtype).requires_grad_(gradient)


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    group: Literal["operator", "module", "model", "accelerated"]
    subject: Callable[[Shape], Callable[..., Any]]
    """Builds our module or function."""
    inputs: Callable[[Inputs], Sequence[Tensor]]
    plain: Rival
    stock: Mapping[str, Rival]
    """Ways of writing it in stock PyTorch. The fastest is the one that counts."""
    forward: Sequence[Shape]
    training: Sequence[Shape]
    small: Sequence[Shape] = ()
    """What the CPU times. A case with none is for the GPU only."""
    ours: Rival = field(default=lambda subject: subject)
    also_planar: bool = False
    """Whether it is timed channels first as well."""
    accepts: Callable[[Shape, Mode], bool] = field(default=lambda shape, mode: True)
    """Which of the sweep's shapes the rivals can run."""
    stock_syncs: bool = False
    """Whether the stock rivals wait for the host, so that no CUDA graph can hold them."""
    ours_syncs: bool = False
    """The same for ours."""
    tiny: Shape | None = None
    """What `--small` runs, where its group's shape is too small or too slow."""


class Setting(NamedTuple):
    case: Case
    shape: Shape
    mode: Mode
    dtype: str
    channels_last: bool

    def __str__(self) -> str:
        layout = "last" if self.channels_last else "first"
        return f"{self.case.group}-{self.case.name}-{self.shape}-{self.mode}-{self.dtype}-{layout}"
