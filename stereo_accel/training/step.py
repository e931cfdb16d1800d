"""One training step: forward, backward, update and EMA. On a GPU it is a CUDA graph."""

import copy
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from stereo_accel.data.crops import Sample
from stereo_accel.graphs import graphed, on_side_stream
from stereo_accel.kernels.runtime import private
from stereo_accel.training.optimiser import GuardedOptimiser
from stereo_accel.training.recipe import Recipe
from stereo_accel.training.tasks import Task

_DISTRIBUTED_WARMUP = 11  # DistributedDataParallel times its first ten steps, with host syncs


class TrainingStep:
    """`step(batch, index, learning_rate)` returns each loss, and `skipped`, as device tensors."""

    def __init__(self, task: Task, recipe: Recipe, *, bfloat16: bool, graph: bool) -> None:
        self.task, self.recipe, self.bfloat16 = task, recipe, bfloat16
        self.device = next(task.model.parameters()).device
        self.averaged = task.model
        if recipe.ema:
            self.averaged = copy.deepcopy(task.model).requires_grad_(False)
        self._decay = torch.zeros((), device=self.device)

        self.objectives: dict[str, nn.Module] = {"model": task}
        self.optimisers = {"model": GuardedOptimiser(task.network, recipe)}
        # "critic" is the discriminator's name in checkpoints.
        if (discriminator := task.helpers.get("adversarial")) is not None:
            self.objectives["critic"] = discriminator
            self.optimisers["critic"] = GuardedOptimiser(discriminator, recipe)

        stream = torch.cuda.Stream() if graph and self.device.type == "cuda" else None
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if distributed:
            # A user's model may have heads that the loss does not read.
            unused = not (graph or isinstance(task.model, task.builtin_model))
            with on_side_stream(stream) if stream else nullcontext():
                self.objectives = {
                    name: DistributedDataParallel(objective, find_unused_parameters=unused)
                    for name, objective in self.objectives.items()
                }
        warmup = _DISTRIBUTED_WARMUP if distributed else 3
        self._graphs = graphed(self._step, warmup=warmup, stream=stream) if graph else None

    def close(self) -> None:
        """Free the graph, which is in a reference cycle and would block NCCL's shutdown."""
        if self._graphs:
            self._graphs.release()
        self._graphs, self.objectives = None, {}
        self.task.model.zero_grad()  # the gradients are in the graph's memory

    def __call__(self, batch: Sample, index: int, learning_rate: float) -> dict[str, Tensor]:
        for optimiser in self.optimisers.values():
            optimiser.learning_rate.fill_(learning_rate)
        # The decay starts low, so that a short run's EMA forgets the random initial weights.
        self._decay.fill_(min(self.recipe.ema, (1 + index) / (10 + index)))
        batch = {name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.items()}
        return (self._graphs or self._step)(batch)

    def _step(self, batch: Sample) -> dict[str, Tensor]:
        with self._autocast():
            terms, output = self.objectives["model"](batch)
        terms["skipped"] = self.optimisers["model"].update(terms["total"])
        if "critic" in self.objectives:
            with self._autocast():
                terms["discriminator"] = self.objectives["critic"](output, batch["target"])
            self.optimisers["critic"].update(terms["discriminator"])
        if self.recipe.ema:
            self._average()
        return {name: term.detach() for name, term in terms.items()}

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    @torch.no_grad()
    def _average(self) -> None:
        model, averages = self.task.model, list(self.averaged.parameters())
        lags = private.foreach_sub(list(model.parameters()), averages)
        private.foreach_mul_(lags, 1 - self._decay)
        private.foreach_add_(averages, lags)
        if buffers := list(model.buffers()):
            private.foreach_copy_(list(self.averaged.buffers()), buffers)

    def parts(self) -> dict[str, nn.Module | GuardedOptimiser]:
        """Everything that a checkpoint holds, in the order in which it has to be restored."""
        parts: dict[str, nn.Module | GuardedOptimiser] = {"model": self.task.model}
        if self.recipe.ema:
            parts["averaged"] = self.averaged
        if "critic" in self.optimisers:
            parts["critic"] = self.task.helpers["adversarial"]
        return parts | {
            f"{name}_optimiser": optimiser for name, optimiser in self.optimisers.items()
        }
