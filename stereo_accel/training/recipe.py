# ruff: noqa: RUF009 (`option` returns a `field`)
"""A training stage's hyperparameters. The papers' values are in `papers.py`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args, get_origin, get_type_hints

from stereo_accel.serialisation.file_format import without_numpy

# Fine-tuning needs a low rate, and a lower one for the noisy gradients of a small batch. It needs a
# warm-up because Adam's first steps are as large as the rate, whatever the gradient.
_FINE_TUNING_RATE = 1e-4
_FINE_TUNING_BATCH = 8
_FINE_TUNING_WARMUP = 20


def option(default: Any, explanation: str) -> Any:
    """A field, with the text that the command line shows for it."""
    if isinstance(default, dict):
        return field(default_factory=dict, metadata={"help": explanation})
    return field(default=default, metadata={"help": explanation})


@dataclass(frozen=True)
class Recipe:
    """One stage of training. Derive others with `dataclasses.replace`.

    The fields are the options of `stereo-accel train`. Unless they are given, `learning_rate`,
    `warmup` and `freeze_norm` depend on whether the run starts from trained weights (`resolved`).
    """

    architecture: Literal["NAFSSR", "SLEDNet", "PSMNet", "MarsSQE"]
    model: dict[str, Any] = option({}, "An argument of the model, as NAME=VALUE.")
    losses: dict[str, float] = option({}, "A loss's weight, as NAME=VALUE; 0 leaves it out.")
    head_weights: tuple[float, ...] = option((), "A disparity head's loss weight; one for each.")
    steps: int | None = option(None, "Length of each stage in steps; overrides the epochs.")
    epochs: int | None = option(None, "Length of each stage in passes over the scenes.")
    batch: int = option(8, "Crops in a step, over all processes.")
    crop: tuple[int, int] = option((256, 256), "Height and width of the model's input.")
    augment: Literal["paper", "wide"] = option(
        "paper", "'wide' adds zoom and colour, and for disparity, shifts and unequal cameras."
    )
    quality: tuple[int, ...] = option((30,), "JPEG quality (100: none); repeat it for a mix.")
    parallax_model: str = option("sled-net", "Weights of the parallax loss's disparity model.")
    optimiser: Literal["adam", "muon"] = option("adam", "Muon learns more in a short run.")
    learning_rate: float | None = option(
        None, "The peak learning rate; by default the paper's, or with --init at most 1e-4."
    )
    betas: tuple[float, float] = option((0.9, 0.999), "Adam's two decay rates.")
    weight_decay: float = option(0.0, "Decoupled weight decay, on convolutions and matrices.")
    schedule: Literal["constant", "cosine", "linear", "step", "one-cycle"] = option(
        "constant", "How the learning rate changes."
    )
    final_learning_rate: float = option(1e-7, "Where the cosine and linear schedules end.")
    decay: float = option(0.1, "The step schedule's factor.")
    decay_epochs: int = option(1, "Epochs between the step schedule's decays.")
    warmup: int | None = option(
        None, "Steps over which the learning rate first rises; by default 0, or with --init 20."
    )
    clip: float = option(0.0, "The largest gradient norm; 0 for no limit.")
    ema: float = option(0.0, "Decay of the averaged weights that are saved; 0 for no average.")
    quick_start: bool = option(False, "Initialise a new model for a short run.")
    feature_blocks: tuple[int, int, int, int] | None = option(
        None, "Train only the first blocks of each disparity feature stage (of 3 16 3 3)."
    )
    freeze_norm: bool | None = option(
        None, "Keep batch norm's statistics as they are; by default only with --init."
    )
    seed: int = option(0, "Seeds the weights, the crops and stochastic depth.")
    new_model_rate: float = 1e-3
    """The default `learning_rate` for a model that starts untrained."""
    pct_start: float = option(0.01, "The fraction of a one-cycle schedule in which the rate rises.")
    scale_heads: bool = option(True, "Multiply a low-resolution head by its upsampling factor.")

    def __post_init__(self) -> None:
        for each in fields(self):
            object.__setattr__(self, each.name, without_numpy(getattr(self, each.name)))
        for name, hint in get_type_hints(Recipe).items():
            if get_origin(hint) is Literal and getattr(self, name) not in get_args(hint):
                raise ValueError(
                    f"{name} must be one of {get_args(hint)}, got {getattr(self, name)!r}"
                )
        if self.steps is None and self.epochs is None:
            raise ValueError("a recipe needs steps or epochs")
        rates = ("learning_rate", "new_model_rate", "decay", "decay_epochs")
        for name in ("steps", "epochs", "batch", "crop", *rates):
            self._require(name, "positive", lambda value: 0 < value < math.inf)
        for name in ("weight_decay", "final_learning_rate", "warmup", "clip", "seed", "losses"):
            self._require(name, "zero or more", lambda value: 0 <= value < math.inf)
        for name in ("betas", "ema", "pct_start"):
            self._require(name, "at least 0 and under 1", lambda value: 0 <= value < 1)
        self._require("head_weights", "zero or more", lambda value: 0 <= value < math.inf)
        self._require("quality", "from 1 to 100", lambda value: 1 <= value <= 100)
        if self.losses and not any(self.losses.values()):
            raise ValueError(f"losses must have a weight above zero, got {self.losses}")

    def _require(self, name: str, condition: str, holds: Callable[[float], bool]) -> None:
        value = getattr(self, name)
        values = list(value.values()) if isinstance(value, dict) else value
        values = values if isinstance(values, tuple | list) else [values]
        if value is not None and not all(isinstance(v, int | float) and holds(v) for v in values):
            raise ValueError(f"{name} must be {condition}, got {value}")

    def resolved(self, fine_tuning: bool) -> "Recipe":
        """This recipe, with defaults filled in for `learning_rate`, `warmup` and `freeze_norm`."""
        defaults: dict[str, Any] = {
            "learning_rate": self.new_model_rate,
            "warmup": _FINE_TUNING_WARMUP if fine_tuning and self.schedule != "one-cycle" else 0,
            "freeze_norm": fine_tuning,
        }
        if fine_tuning:
            factor = math.sqrt(min(self.batch / _FINE_TUNING_BATCH, 1))
            defaults["learning_rate"] = factor * min(self.new_model_rate, _FINE_TUNING_RATE)
        return replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})

    def length(self, scenes: int) -> int:
        """The number of steps, on a dataset of this many scenes."""
        return self.steps or math.ceil((self.epochs or 0) * scenes / self.batch)

    def learning_rate_at(self, step: int, scenes: int) -> float:
        """The rate at `step`, on a dataset of this many scenes."""
        peak = self.learning_rate or self.new_model_rate
        progress = step / self.length(scenes)
        if self.schedule == "step":
            epoch = step * self.batch // scenes
            rate = peak * self.decay ** (epoch // self.decay_epochs)
        elif self.schedule == "one-cycle":
            rate = peak * _one_cycle(step, self.length(scenes), self.pct_start)
        else:
            left = {
                "constant": 1.0,
                "cosine": (1 + math.cos(math.pi * progress)) / 2,
                "linear": 1 - progress,
            }[self.schedule]
            rate = left * peak + (1 - left) * self.final_learning_rate
        return rate * min((step + 1) / ((self.warmup or 0) + 1), 1)


def _one_cycle(step: int, length: int, pct_start: float) -> float:
    """The fraction of the peak rate that PyTorch's `OneCycleLR` gives with its defaults."""
    peak = pct_start * length - 1
    lowest, end = (1 / 25, 0) if step < peak else (1 / 25e4, length - 1)
    return lowest + (1 - lowest) * (1 + math.cos(math.pi * (step - peak) / (end - peak))) / 2
