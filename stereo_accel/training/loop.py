"""`train`: locks the run's folder, finds where to start, and runs the stages in turn."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stereo_accel import models
from stereo_accel.data import Scene
from stereo_accel.data.decoded import UnreadableSceneError
from stereo_accel.data.fingerprints import fingerprints
from stereo_accel.serialisation import load
from stereo_accel.serialisation.file_format import to_json
from stereo_accel.serialisation.native import unwrap
from stereo_accel.training import folder as files
from stereo_accel.training.environment import Environment, enter
from stereo_accel.training.provenance import describe_run, describe_stages
from stereo_accel.training.recipe import Recipe
from stereo_accel.training.resuming import Start, find_start
from stereo_accel.training.stage import Run, Stage
from stereo_accel.training.stopping import StopRequest
from stereo_accel.training.tasks import TASKS, Loss


def train(
    recipe: Recipe | Sequence[Recipe],
    datasets: Sequence[Sequence[Scene]],
    folder: Path | str,
    *,
    model: nn.Module | None = None,
    loss: Loss | None = None,
    validation: Sequence[Scene] | None = None,
    init: Path | str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    environment: Environment | None = None,
    provenance: Mapping[str, Any] | None = None,
) -> Path:
    """Run a recipe, or its stages in turn.

    Ctrl-C and SIGTERM save a checkpoint, and then raise `KeyboardInterrupt` or `SystemExit`.

    Args:
        recipe: One stage, or several, such as a value of `RECIPES`.
        datasets: Sequences of `Scene`s, which are sampled in turn.
        folder: Where the run is saved. If it already holds a run, pass `resume` or `overwrite`.
        model: Any module to train in place. The recipe's architecture then only names the task.
            It maps `left, right`, `[B, 3, H, W]` in [0, 1], to two restored views, or to a
            disparity map, a list of maps that ends with the best, or a dict of them.
        loss: `loss(output, batch)`, in place of the recipe's losses. `batch` is a dict of `left`,
            `right`, `target` (NaN where unknown) and the mask `valid`. It returns a scalar, or a
            dict of scalars that are logged and summed, unless one is named `loss` or `total`.
        validation: The scenes from which sample pictures and their scores are logged.
        init: Weights to fine-tune: anything that `sa.load` opens.
        resume: Continue from the folder's last checkpoint, if it has one. The recipe and the data
            must be the same, but the run may be made longer.
        overwrite: Replace the folder's run, once this one has trained weights to save.
        environment: The device, precision, data loading and logging.
        provenance: Extra notes to store with the weights, such as `{"command": "python mine.py"}`.

    Returns:
        The file of the final weights.

    Example:
        >>> from stereo_accel.data import Scene
        >>> from stereo_accel.training import Recipe, train
        >>> tiny = {"width": 8, "blocks": 1, "scale": 2}
        >>> recipe = Recipe("NAFSSR", tiny, {"mse": 1}, steps=2, batch=1, crop=(8, 8))
        >>> train(recipe, [[Scene("a", *torch.rand(2, 3, 32, 32))]], "tiny-run").name
        'weights.safetensors'
    """
    stages = [recipe] if isinstance(recipe, Recipe) else list(recipe)
    if not stages or not datasets or isinstance(datasets[0], Scene) or not all(map(len, datasets)):
        raise ValueError("train needs a recipe and a list of datasets, none of them empty")
    if resume and overwrite:
        raise ValueError("resume and overwrite exclude each other")
    if isinstance(init, nn.Module):
        raise TypeError("init names a file of weights: pass a module to train as model")
    notes = dict(provenance or {})
    if loss is not None:
        stages = [replace(stage, losses={}) for stage in stages]
        notes["loss"] = getattr(loss, "__name__", type(loss).__name__)
    to_json(notes)  # fail now, and not at the first save
    folder, environment, stop = Path(folder), environment or Environment(), StopRequest()

    with enter(environment) as process, files.locked(folder) if process.is_main else nullcontext():
        process.barrier()
        if not (resume or overwrite):
            files.check_free(folder)
        hashes = [fingerprints(scenes) for scenes in datasets]
        run = Run(folder, datasets, hashes, validation, environment, process, stop, loss)
        start = find_start(run, stages, overwrite=overwrite)
        run.replacing = start.replacing
        try:
            _train_stages(run, start, None if model is None else unwrap(model), init, notes)
        except UnreadableSceneError as error:
            if not files.has_run(run.home):
                raise
            (run.home / files.UNREADABLE).touch()
            advice = "repair it or remove that scene's files, and resume the run"
            raise UnreadableSceneError(f"{error}; {advice}") from error
        except OSError as error:
            if error.errno and not error.filename:  # as from TensorBoard, on a full disk
                error.filename = str(folder)
            raise
    stop.reraise()
    return files.stage_folders(folder, len(stages))[-1] / files.WEIGHTS


def _train_stages(
    run: Run, start: Start, own: nn.Module | None, init: Path | str | None, notes: dict[str, Any]
) -> None:
    checkpoint, process = start.checkpoint, run.process
    recipes = [
        recipe.resolved(fine_tuning=init is not None and index == 0)
        for index, recipe in enumerate(start.stages)
    ]
    folders = files.stage_folders(run.folder, len(recipes))
    model = load(checkpoint.path, into=own) if checkpoint else _first_model(recipes[0], init, own)
    earlier = checkpoint.run.get("provenance", {}) if checkpoint else None
    record = describe_run(run, init, earlier) | notes
    stages = {
        i: Stage(run, recipes[i], folders[i], model) for i in range(start.stage, len(recipes))
    }
    process.barrier()  # every process must read the folder before the main one changes it
    if process.is_main and not checkpoint:
        files.discard_replacement(run.folder)
    with run.stop.listening():
        for index, stage in stages.items():
            if index > start.stage:
                checkpoint = None
                model = _first_model(recipes[index], folders[index - 1] / files.WEIGHTS, own)
            stage.train(model, checkpoint, describe_stages(recipes[: index + 1]) | record)
            process.barrier()
            if run.stop.requested(process):
                return
    if own is not None:
        load(folders[-1] / files.WEIGHTS, into=own)  # the averaged weights, if there are any


def _first_model(recipe: Recipe, init: Path | str | None, own: nn.Module | None) -> nn.Module:
    if init is not None and own is not None:
        return load(init, into=own)
    if init is not None:
        model = load(init, **recipe.model)
        if type(model).__name__ != recipe.architecture:
            raise ValueError(
                f"{init} holds a {type(model).__name__}, "
                f"and the recipe trains a {recipe.architecture}"
            )
        return model
    torch.manual_seed(recipe.seed)
    try:
        model = getattr(models, recipe.architecture)(**recipe.model) if own is None else own
    except TypeError as error:
        raise ValueError(f"{recipe.architecture} cannot take {recipe.model}: {error}") from error
    task = TASKS[recipe.architecture]
    if recipe.quick_start and isinstance(model, task.builtin_model):  # else the task raises
        task.quick_start(model)
    return model
