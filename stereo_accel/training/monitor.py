"""Shows a run as it goes: a progress bar, and TensorBoard curves and pictures."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from stereo_accel.data.crops import Sample
from stereo_accel.inference.running import eval_mode
from stereo_accel.training.step import TrainingStep
from stereo_accel.training.tasks.base import views


class Monitor:
    """Losses stay on the device until `flush`, so that the steps in between need no host sync."""

    def __init__(self, folder: Path, name: str, start: int, length: int, *, is_main: bool) -> None:
        self.writer = _open_writer(folder, start) if is_main else None
        self.bar = tqdm(desc=name, total=length, initial=start, unit="step", disable=not is_main)
        self.pending: list[dict[str, Tensor]] = []
        self.learning_rate = 0.0
        self.skipped_in_a_row = 0

    @contextmanager
    def moving_to(self, folder: Path, done: int) -> Iterator[None]:
        """Close the event files so that the block can move them, and then log to `folder`."""
        assert self.writer
        self.writer.close()
        yield
        self.writer = _open_writer(folder, done)

    def print(self, text: str) -> None:
        if self.writer:
            self.bar.write(text, sys.stderr)

    def add(self, losses: dict[str, Tensor], learning_rate: float) -> None:
        self.pending.append(losses)
        self.learning_rate = learning_rate
        self.bar.update()

    def flush(self, done: int) -> None:
        if not self.pending:
            return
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
                self.print(f"skipped {skipped.sum()} non-finite steps before step {done}")
            for name, mean in means.items():
                self.writer.add_scalar(f"loss/{name}", mean, done)
            self.writer.add_scalar("run/learning_rate", self.learning_rate, done)
            self.writer.add_scalar("run/skipped_steps", skipped.sum().item(), done)

    @torch.no_grad()
    def sample(self, step: TrainingStep, batch: Sample, done: int) -> None:
        """Log a score and a picture of the saved model's output for `batch`."""
        if not self.writer:
            return
        batch = {name: tensor.to(step.device) for name, tensor in batch.items()}
        with eval_mode(step.averaged):
            output = step.averaged(*views(batch))
        try:
            scores, picture = step.task.score_sample(output, batch)
        except (ValueError, RuntimeError, IndexError, TypeError) as error:
            if step.task.helpers["loss"] is None:  # with a user's loss, any output is allowed
                raise
            return self.print(f"no sample was scored at step {done}: {error}")
        for name, score in scores.items():
            self.writer.add_scalar(f"sample/{name}", score, done)
        self.writer.add_image("sample/input, output, truth", picture, done)
        self.writer.flush()

    def close(self) -> None:
        self.bar.close()
        if self.writer:
            self.writer.close()


def _open_writer(folder: Path, done: int) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    # Purging hides what a killed run logged after its last checkpoint.
    return SummaryWriter(str(folder), purge_step=done + 1)
