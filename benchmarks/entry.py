"""One contestant made ready for one setting: its weights, its inputs and the call to time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from benchmarks.case import DEVICE, DTYPES, GPU, OURS, PLAIN, Inputs, Setting
from benchmarks.cases import accelerated

FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


class Entry:
    """Every contestant gets the same weights and inputs. The plain one runs them as published.

    In half precision, a forward pass has its weights cast, and training uses autocast.
    """

    def __init__(self, setting: Setting, contestant: str = OURS) -> None:
        case, self.training = setting.case, setting.mode == "training"
        self.dtype = torch.float32 if contestant == PLAIN else DTYPES[setting.dtype]
        last = setting.channels_last and contestant != PLAIN
        torch.manual_seed(0)
        self.inputs = case.inputs(Inputs(setting.shape, self.dtype, last, self.training))
        self.subject = case.subject(setting.shape)
        self.parameters: list[Tensor] = []
        if isinstance(self.subject, nn.Module):
            self._prepare(self.subject, last)
            self.parameters = list(self.subject.parameters())
        rival = {OURS: case.ours, PLAIN: case.plain, **case.stock}[contestant]
        self.function: Callable[..., Any] = rival(self.subject)
        self.whole_step = case.group in ("model", "accelerated")
        self._accelerated = case.group == "accelerated" and contestant == OURS
        self._optimiser: torch.optim.Optimizer | None = None
        self._fused = GPU and contestant != PLAIN
        self._companions: list[Tensor] = []

    def prove(self, with_values: bool = True) -> None:
        """After this, an accelerated model makes its swaps."""
        if self._accelerated:
            accelerated.prove(self.subject, self.forward, with_values)  # type: ignore[arg-type]

    def _prepare(self, module: nn.Module, channels_last: bool) -> None:
        _enliven(module)
        module.to(DEVICE, torch.float32 if self.training else self.dtype).train(self.training)
        for parameter in module.parameters() if channels_last else ():
            if parameter.dim() > 3:
                layout = torch.channels_last if parameter.dim() == 4 else torch.channels_last_3d
                parameter.data = parameter.data.contiguous(memory_format=layout)

    def forward(self) -> list[Tensor]:
        mixed = self.training and self.dtype != torch.float32
        autocast = torch.autocast(DEVICE.type, self.dtype, cache_enabled=False) if mixed else None
        with torch.set_grad_enabled(self.training), autocast or nullcontext():
            outputs = tree_leaves(self.function(*self.inputs))
        return [output for output in outputs if isinstance(output, Tensor)]

    def gradients(self) -> list[Tensor]:
        """Of the inputs and then the weights. A model's are those of a loss on its outputs."""
        outputs = [output for output in self.forward() if output.requires_grad]
        if not self._companions:  # targets or upstream gradients, laid out as the outputs are
            torch.manual_seed(1)
            noise = [torch.rand(output.shape, device=DEVICE) - 0.5 for output in outputs]
            self._companions = [
                torch.empty_like(o).copy_(n) for o, n in zip(outputs, noise, strict=True)
            ]
        leaves = [x for x in self.inputs if x.requires_grad] + self.parameters
        if not self.whole_step:
            return list(torch.autograd.grad(outputs, leaves, self._companions))
        pairs = zip(outputs, self._companions, strict=True)
        loss = sum(F.smooth_l1_loss(output.float(), target.float()) for output, target in pairs)
        loss.backward()
        return []

    def __call__(self) -> None:
        """What is timed."""
        if not self.training:
            self.forward()
        elif not self.whole_step:
            self.gradients()
        else:
            if self._optimiser is None:
                options = {"fused": True, "capturable": True} if self._fused else {}
                self._optimiser = torch.optim.Adam(self.parameters, 1e-6, **options)
            self._optimiser.zero_grad()
            self.gradients()
            self._optimiser.step()

    def results(self) -> list[Tensor]:
        """What is checked: the outputs and, below the models, the inputs' gradients."""
        results = [output.detach() for output in self.forward()]
        if self.training and not self.whole_step:
            results += self.gradients()[: sum(x.requires_grad for x in self.inputs)]
        return results


@torch.no_grad()
def _enliven(module: nn.Module) -> None:
    """Draw weights under which every layer shows in the result, or the check is empty."""
    normalised = any(isinstance(layer, nn.BatchNorm3d) for layer in module.modules())
    for name, parameter in module.named_parameters():
        if name.endswith(("beta", "gamma")):  # they start at zero
            parameter.normal_(0, 0.1)
        # Untrained running statistics scale nothing, so the weights have to keep the signal's size.
        elif normalised and parameter.dim() > 3:
            nn.init.kaiming_normal_(parameter)
        elif normalised and name.endswith("conv2.1.weight"):
            parameter.fill_(0.2)


@contextmanager
def switches(contestant: str) -> Iterator[None]:
    """The global switches that a skilled user sets. As published, only cuDNN's tuning is on."""
    backends = torch.backends
    before = backends.cudnn.benchmark, backends.cuda.matmul.allow_tf32
    backends.cudnn.benchmark, backends.cuda.matmul.allow_tf32 = True, contestant != PLAIN
    stock = GPU and contestant not in (OURS, PLAIN)
    try:
        with sdpa_kernel(FASTEST_FIRST, set_priority=True) if stock else nullcontext():
            yield
    finally:
        backends.cudnn.benchmark, backends.cuda.matmul.allow_tf32 = before
