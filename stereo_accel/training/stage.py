"""The training loop: one stage's steps, with logging and saving."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stereo_accel.data import Scene, with_truth
from stereo_accel.data.decoded import UnreadableSceneError
from stereo_accel.graphs import is_safe_to_capture
from stereo_accel.serialisation.native import checked_settings, write_weights
from stereo_accel.training import folder as files
from stereo_accel.training import loader
from stereo_accel.training.checkpoint import Checkpoint, write_checkpoint
from stereo_accel.training.environment import Environment, Process
from stereo_accel.training.monitor import Monitor
from stereo_accel.training.recipe import Recipe
from stereo_accel.training.step import TrainingStep
from stereo_accel.training.stopping import StopRequest
from stereo_accel.training.tasks import TASKS, DisparityTask, Loss, Task

_MAX_SKIPPED_STEPS = 100


@dataclass
class Run:
    """What the stages share."""

    folder: Path
    datasets: loader.Datasets
    fingerprints: list[Tensor]
    validation: Sequence[Scene] | None
    environment: Environment
    process: Process
    stop: StopRequest
    loss: Loss | None
    replacing: bool = False
    """Whether the folder still holds the run that this one overwrites."""

    @property
    def home(self) -> Path:
        return self.folder / files.REPLACEMENT if self.replacing else self.folder


class Stage:
    """The constructor checks the recipe and the data, so that errors come before any training."""

    def __init__(self, run: Run, recipe: Recipe, folder: Path, model: nn.Module) -> None:
        if recipe.batch % run.process.count:
            raise ValueError(
                f"batch must be a multiple of the {run.process.count} processes, got {recipe.batch}"
            )
        self.run, self.recipe, self.folder = run, recipe, folder
        trainable = {weight: weight.requires_grad for weight in model.parameters()}
        if not any(trainable.values()):
            raise ValueError(f"the model, a {type(model).__name__}, has no weights to train")
        task = self._task(model)
        for weight, learns in trainable.items():
            weight.requires_grad_(learns)
        given = {id(each): each for each in (*run.datasets, run.validation) if each}
        usable = {k: with_truth(v) if task.needs_disparity else v for k, v in given.items()}
        self.datasets = [usable[id(scenes)] for scenes in run.datasets]
        for scenes in usable.values():
            if task.needs_disparity:
                task.check_truth(scenes)
            loader.first_batch([scenes], task, 1)
        shown = [usable[id(run.validation)]] if run.validation else self.datasets
        self.sample = loader.first_batch(shown, task, 4)
        self.scenes = sum(map(len, self.datasets))
        self.length = recipe.length(self.scenes)

    @property
    def home(self) -> Path:
        return self.run.home if self.run.replacing else self.folder

    def _task(self, model: nn.Module) -> Task:
        task = TASKS[self.recipe.architecture]
        return task(model, self.recipe, self.run.environment.vgg_weights, self.run.loss)

    def train(self, model: Any, checkpoint: Checkpoint | None, record: dict[str, Any]) -> None:
        """Train from `checkpoint` to the end, or until asked to stop. `record` is provenance."""
        run, start = self.run, checkpoint.step if checkpoint else 0
        if start >= self.length and not run.replacing and (self.folder / files.WEIGHTS).exists():
            return
        self._record, self._settings = record, None
        with suppress(TypeError, ValueError):  # a user's model cannot be rebuilt from settings
            self._settings = checked_settings(model)
        if (graph := run.environment.graph) is None:
            graph = run.loss is None and is_safe_to_capture(model)
        torch.manual_seed(self.recipe.seed)
        task = self._task(model.to(run.process.device))
        # On a CPU, oneDNN's bfloat16 weight gradient of a 3D convolution holds uninitialised memory
        # if the volume is only two levels deep (seen in PyTorch 2.14).
        unsafe = run.process.device.type == "cpu" and isinstance(task, DisparityTask)
        bfloat16 = run.process.precision == "bf16" and not unsafe
        with closing(TrainingStep(task, self.recipe, bfloat16=bfloat16, graph=graph)) as step:
            if checkpoint:
                _restore(step, checkpoint)
            progress = self.folder.name, start, self.length
            with closing(Monitor(self.home, *progress, is_main=run.process.is_main)) as monitor:
                self._save(step, monitor, start, replace=start >= self.length)
                self._take_steps(step, monitor, start)

    def _take_steps(self, step: TrainingStep, monitor: Monitor, start: int) -> None:
        run, recipe, environment = self.run, self.recipe, self.run.environment
        cache = run.folder / files.CACHE / ("truth" if step.task.needs_disparity else "views")
        steps = range(start, self.length)
        batches = loader.batches(self.datasets, step.task, steps, cache, environment, run.process)
        done, had_truth = start, start > 0
        try:
            for index, batch in enumerate(batches, start):
                _seed(recipe.seed, index, run.process)
                had_truth = had_truth or bool(step.task.valid(batch["target"]).any())
                rate, done = recipe.learning_rate_at(index, self.scenes), index + 1
                monitor.add(step(batch, index, rate), rate)
                saving = done % environment.save_every == 0 or done == self.length
                stopping = run.stop.requested(run.process, done)
                if saving or stopping or done % environment.log_every == 0:
                    monitor.flush(done)
                    self._check_progress(done, monitor.skipped_in_a_row, had_truth)
                if saving or stopping:
                    # If the user interrupts an overwrite, keep the old run.
                    self._save(step, monitor, done, replace=saving and had_truth)
                if stopping and done < self.length:
                    monitor.print(f"stopped and saved at step {done}: resume the run to continue")
                    return
                if saving:
                    monitor.sample(step, self.sample, done)
        except UnreadableSceneError:
            monitor.flush(done)
            self._save(step, monitor, done, replace=False)
            raise
        finally:
            batches.close()

    def _check_progress(self, done: int, skipped_in_a_row: int, had_truth: bool) -> None:
        patience = min(_MAX_SKIPPED_STEPS, self.length)
        if skipped_in_a_row >= patience:
            advice = ", or mask the target's NaNs with batch['valid']" if self.run.loss else ""
            raise ValueError(
                f"the loss or its gradient was not finite in the last {skipped_in_a_row} steps: "
                f"lower the learning rate{advice}"
            )
        if not had_truth and done >= patience:
            raise ValueError(
                f"no crop in {done} steps had a valid pixel: the true disparity is nearly all "
                "unknown, or outside the model's min_disparity and max_disparity"
            )

    def _save(self, step: TrainingStep, monitor: Monitor, done: int, *, replace: bool) -> None:
        """With `replace`, also delete the run that this one overwrites."""
        run, model = self.run, step.averaged
        if not run.process.is_main:
            run.replacing &= not replace
            return
        # The weights come first, so that a finished checkpoint implies finished weights.
        if done and (replace or not run.replacing):
            path = self.home / files.WEIGHTS
            if not all(weight.isfinite().all() for weight in model.parameters()):
                raise ValueError(f"{path} was not written: the weights are no longer finite")
            write_weights(path, model, self._settings, self._record | {"steps": done})
        description = {
            "recipe": asdict(self.recipe),
            "architecture": type(model).__name__,
            "settings": self._settings,
            "scenes": [len(scenes) for scenes in run.datasets],
            "provenance": self._record,
        }
        path = self.home / files.CHECKPOINT
        write_checkpoint(path, done, description, step.parts(), run.fingerprints)
        (run.home / files.UNREADABLE).unlink(missing_ok=True)  # the fingerprints are now current
        if run.replacing and replace:
            with monitor.moving_to(self.folder, done):
                files.finish_replacing(run.folder, self.folder)
            run.replacing = False


def _restore(step: TrainingStep, checkpoint: Checkpoint) -> None:
    try:
        for name, part in step.parts().items():
            part.load_state_dict(checkpoint.states.get(name, {}))
    except (KeyError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{checkpoint.path} does not fit the model: {cause:.300}") from error


def _seed(seed: int, step: int, process: Process) -> None:
    """Seed every step, so that a checkpoint need not store any generator's state."""
    value = int(np.random.SeedSequence([seed, step, process.rank]).generate_state(1)[0])
    torch.default_generator.manual_seed(value)
    if process.device.type == "cuda":
        torch.cuda.manual_seed(value)
