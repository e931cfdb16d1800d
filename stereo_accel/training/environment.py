# ruff: noqa: RUF009 (`option` returns a `field`)
"""The settings of a run that are not hyperparameters: device, precision, loading and logging."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist

from stereo_accel.inference.precision import choose_precision, true_float32
from stereo_accel.inference.running import choose_device
from stereo_accel.training.recipe import option


@dataclass(frozen=True)
class Environment:
    """A run's device, precision, data loading and logging. These may change when it is resumed.

    The fields are the options of `stereo-accel train` that have the same names.
    """

    device: str | None = option(None, "'cpu' or 'cuda'; by default a GPU if there is one.")
    precision: Literal["bf16", "fp32"] | None = option(None, "By default bf16 if the GPU has it.")
    graph: bool | None = option(
        None, "Use a CUDA graph; by default only for our models and losses."
    )
    deterministic: bool = option(False, "Make repeated and resumed runs give identical weights.")
    workers: int | None = option(None, "Loader processes; by default up to 8 for each GPU.")
    cache_gb: float = option(16.0, "Disk space for decoded scenes, freed when the run ends.")
    vgg_weights: Path | None = option(None, "A folder with VGG-16 and VGG-19, instead of the hub.")
    save_every: int = option(1000, "Steps between checkpoints.")
    log_every: int = option(50, "Steps between points on the curves.")

    def __post_init__(self) -> None:
        least = {"workers": 0, "cache_gb": 0, "save_every": 1, "log_every": 1}
        for name, lowest in least.items():
            if (value := getattr(self, name)) is not None and not value >= lowest:
                raise ValueError(f"{name} must be at least {lowest}, got {value}")
        if self.precision not in (None, "bf16", "fp32"):
            raise ValueError(f"precision must be 'bf16' or 'fp32', got {self.precision!r}")


@dataclass(frozen=True)
class Process:
    """This process's device, and its rank among those that `torchrun` started."""

    device: torch.device
    precision: str
    rank: int = 0
    count: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def barrier(self) -> None:
        if self.count > 1:
            dist.barrier()


@contextmanager
def enter(environment: Environment) -> Iterator[Process]:
    """Choose the device, join the process group and set PyTorch's flags, and undo that on exit."""
    device = choose_device(environment.device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    precision = choose_precision(environment.precision or "auto", device)
    joins = dist.is_torchelastic_launched() and not dist.is_initialized()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if joins:
        if device.type == "cuda" and environment.graph is not False:
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # as PyTorch asks, to record NCCL
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    with ExitStack() as undo, true_float32(precision == "fp32"):
        if environment.deterministic and not torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(True)
            undo.callback(torch.use_deterministic_algorithms, False)
        if deterministic := torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = not deterministic
        if dist.is_available() and dist.is_initialized():
            yield Process(device, precision, dist.get_rank(), dist.get_world_size())
        else:
            yield Process(device, precision)
    # Skipped after an error, when it could hang on processes that torchrun is about to kill.
    if joins:
        dist.destroy_process_group()
