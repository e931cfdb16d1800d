"""Shows a run as it goes: a progress bar, and TensorBoard curves and pictures."""

from pathlib import Path

import torch
from torch import Tensor

from stereo_accel.data.crops import Sample
from stereo_accel.training.step import TrainingStep
from stereo_accel.training.tasks.base import views


class Monitor:
    """Losses stay on the device until `flush`, so that the steps in between need no host sync."""

    def __init__(self, folder: Path, start: int, length: int, *, leader: bool) -> None:
        from torch.utils.tensorboard import SummaryWriter
        from tqdm import tqdm

        # Purging hides what a killed run logged after its last checkpoint.
        self.writer = SummaryWriter(str(folder), purge_step=start + 1) if leader else None
        self.bar = tqdm(
            desc=folder.name, total=length, initial=start, unit="step", disable=not leader
        )
        self.pending: list[dict[str, Tensor]] = []
        self.skipped_in_a_row = 0

    def add(self, losses: dict[str, Tensor]) -> None:
        self.pending.append(losses)
        self.bar.update()

    def flush(self, done: int, learning_rate: float) -> None:
        columns = {
            name: torch.stack([losses[name] for losses in self.pending]).float().cpu()
            for name in self.pending[0]
        }
        self.pending = []
        skipped = columns.pop("skipped").bool()
        for was_skipped in skipped.tolist():
            self.skipped_in_a_row = self.skipped_in_a_row + 1 if was_skipped else 0
        means = {name: column[~skipped].mean().item() for name, column in columns.items()}
        self.bar.set_postfix(loss=means["total"], refresh=False)
        if self.writer:
            if skipped.any():
                self.bar.write(f"skipped {skipped.sum()} non-finite steps before step {done}")
            for name, mean in means.items():
                self.writer.add_scalar(f"loss/{name}", mean, done)
            self.writer.add_scalar("run/learning_rate", learning_rate, done)
            self.writer.add_scalar("run/skipped_steps", skipped.sum().item(), done)

    @torch.no_grad()
    def sample(self, step: TrainingStep, batch: Sample, done: int) -> None:
        """Score and draw what the weights being saved make of `batch`."""
        if not self.writer:
            return
        batch = {name: tensor.to(step.device) for name, tensor in batch.items()}
        modes = {module: module.training for module in step.averaged.modules()}
        output = step.averaged.eval()(*views(batch))
        for module, training in modes.items():
            module.training = training
        scores, picture = step.task.assess(output, batch)
        for name, score in scores.items():
            self.writer.add_scalar(f"sample/{name}", score, done)
        self.writer.add_image("sample/input, output, truth", picture, done)
        self.writer.flush()

    def close(self) -> None:
        self.bar.close()
        if self.writer:
            self.writer.close()
