"""The base of the three tasks: weights, device, precision, size limits and the memory budget."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from stereo_accel import models
from stereo_accel.graphs import AutomaticGraphs
from stereo_accel.inference import tiling
from stereo_accel.inference.gpu_problems import gpu_problem
from stereo_accel.inference.precision import DTYPES, Precision, choose_precision, true_float32
from stereo_accel.io.files import PathLike
from stereo_accel.io.views import Pair, View, open_pair
from stereo_accel.kernels.runtime.backend import FallbackWarning
from stereo_accel.serialisation import load
from stereo_accel.serialisation.native import unwrap

WeightsLike = PathLike | nn.Module | None
Device = str | torch.device | None
Result = TypeVar("Result")

MAX_SIDE = 16_384
_OUR_MODELS = (models.MarsSQE, models.NAFSSR, models.PSMNet, models.SLEDNet)
_MIN_BUDGET = 64 << 20


def choose_device(device: Device) -> torch.device:
    """`device`, checked, or else the GPU if there is one. One that cannot be used is reported."""
    if device is None:
        if problem := gpu_problem():
            warnings.warn(f"running on the CPU: {problem}", FallbackWarning, stacklevel=2)
            return torch.device("cpu")
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise ValueError(f"device must be such as cpu, cuda or cuda:1, got {device!r}") from None
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type == "cuda":
        index, count = chosen.index or 0, torch.cuda.device_count()
        if problem := gpu_problem(index if index < count else 0):
            raise ValueError(f"device is {chosen}: {problem}")
        if index >= count:
            raise ValueError(f"device is {chosen}, but PyTorch sees {count} GPUs")
        return chosen
    try:
        torch.zeros(1, device=chosen).item()
    except (RuntimeError, AssertionError, ImportError):  # each backend has its own
        raise ValueError(f"device is {chosen}, which this PyTorch cannot compute on") from None
    return chosen


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards each layer gets its own mode back, so frozen batch norms stay frozen."""
    if training := [module for module in model.modules() if module.training]:
        with suppress(NotImplementedError):  # an exported program has one mode
            model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


class Runner:
    """A model that is loaded once and then called on any number of pairs."""

    task: ClassVar[str]
    architectures: ClassVar[tuple[str, ...]]
    max_pixels: ClassVar[int]
    min_side: ClassVar[int] = 1

    def __init__(
        self,
        weights: PathLike | nn.Module,
        *,
        device: Device = None,
        precision: Precision = "auto",
        bits: int | None = None,
    ) -> None:
        self.model: Any
        if isinstance(weights, nn.Module):
            self.model, self.source = unwrap(weights), "the given model"
            state = itertools.chain(weights.parameters(), weights.buffers())
            self.device = choose_device(device or next((each.device for each in state), None))
        elif callable(weights):
            raise TypeError(f"weights must be a name, a path or an nn.Module, got {weights!r}")
        else:
            self.device = choose_device(device)
            self.model, self.source = load(weights), str(weights)
        ours = [kind.__name__ for kind in _OUR_MODELS if isinstance(self.model, kind)]
        if ours and ours[0] not in self.architectures:
            raise ValueError(
                f"{self.task} needs {' or '.join(self.architectures)} weights, "
                f"and {self.source} is a {ours[0]}"
            )
        self.model.to(self.device)
        self.precision, self.bits = choose_precision(precision, self.device), bits
        self._graphs: dict[nn.Module, AutomaticGraphs] = {}

    def describe(self) -> dict[str, Any]:
        """The model's entries in an evaluation report."""
        return {
            "weights": self.source,
            "architecture": type(self.model).__name__,
            "settings": self.model.settings if isinstance(self.model, _OUR_MODELS) else {},
            "device": str(self.device),
            "precision": self.precision,
        }

    def open(self, left: View | Pair, right: View | None = None, peak: int = 0) -> Pair:
        """The views as batches of floats. A file that is too large is refused from its header."""
        if isinstance(left, Pair):
            return left
        return open_pair(left, right, self.bits, self._check_size, peak)

    def _check_size(self, name: str, height: int, width: int) -> None:
        found = f"{name} is {width}x{height}, and {self.task} takes"
        if height * width > self.max_pixels or max(height, width) > MAX_SIDE:
            raise ValueError(
                f"{found} at most {self.max_pixels:,} pixels and {MAX_SIDE:,} a side: "
                "crop or shrink the pair"
            )
        if min(height, width) < self.min_side:
            raise ValueError(f"{found} at least {self.min_side}x{self.min_side}")

    def prepare(self, left: View, right: View) -> tuple[Tensor, Tensor]:
        """The views as `[B, 3, H, W]` batches on the model's device."""
        pair = self.open(left, right)
        return self.on_device(pair.left), self.on_device(pair.right)

    def on_device(self, view: Tensor) -> Tensor:
        return view.to(self.device).contiguous(memory_format=torch.channels_last)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, no gradients and the chosen precision. The modes are restored afterwards."""
        reduced = self.precision != "fp32"
        dtype = DTYPES[self.precision] if reduced else None
        with (
            eval_mode(self.model),
            torch.no_grad(),
            torch.autocast(self.device.type, dtype, enabled=reduced),
            true_float32(not reduced and self.device.type == "cuda"),
        ):
            yield

    def check_finite(self, result: Tensor) -> Tensor:
        if not torch.stack(result.aminmax()).isfinite().all():
            raise ValueError(f"{self.source} gave NaN or infinite values in {self.precision}")
        return result.float()

    def retry_on_oom(self, work: Callable[[int], Result], what: str, host_bytes: int = 0) -> Result:
        """`work(budget)`, retried with a smaller budget of bytes if it runs out of memory.

        `host_bytes` is the memory that images already take. `what` names the work in the error.
        """
        budget = tiling.memory_budget(self.device, host_bytes)
        while True:
            try:
                return work(budget)
            except (MemoryError, RuntimeError) as error:
                if not tiling.is_out_of_memory(error):
                    raise
            # Outside the except block, the traceback no longer holds the failed call's tensors.
            self.release()
            budget //= 2
            if budget < _MIN_BUDGET:
                raise MemoryError(f"not enough memory on {self.device} for {what}")

    def graphed(self, module: nn.Module) -> AutomaticGraphs:
        """`module`, whose calls become a CUDA graph once a size repeats."""
        if module not in self._graphs:
            self._graphs[module] = AutomaticGraphs(module)
        return self._graphs[module]

    def release(self) -> None:
        """Free the memory of any CUDA graphs."""
        for graphs in self._graphs.values():
            graphs.release()
