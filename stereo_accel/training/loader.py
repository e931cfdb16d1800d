"""Loads a stage's batches in worker processes."""

import os
import shutil
from collections.abc import Generator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from stereo_accel.data import Scene
from stereo_accel.data.batches import Batches
from stereo_accel.data.crops import Sample
from stereo_accel.data.decoded import DecodedScenes
from stereo_accel.training.environment import Environment, Process
from stereo_accel.training.stopping import delay_worker_exit
from stereo_accel.training.tasks import Task

Datasets = Sequence[Sequence[Scene]]

_MAX_WORKERS = 8


def first_batch(datasets: Datasets, task: Task, size: int) -> Sample:
    decoded = [DecodedScenes(scenes, None, 0, task.needs_disparity) for scenes in datasets]
    return Batches(decoded, task.crops, size)[0]


def batches(
    datasets: Datasets,
    task: Task,
    steps: Any,
    cache: Path,
    environment: Environment,
    process: Process,
) -> Generator[Sample, None, None]:
    """This process's batch for each of `steps`. Closing the generator ends the workers."""
    workers, on_gpu, recipe = environment.workers, process.device.type == "cuda", task.recipe
    if workers is None:
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        workers = min(max(cores - 1, 1), _MAX_WORKERS) if on_gpu else 0
    # A dataset that is listed twice, to be sampled twice as often, is cached once.
    folders = {id(scenes): cache / str(index) for index, scenes in enumerate(datasets)}
    # Half of the free disk space is left for the checkpoints.
    budget = min(environment.cache_gb * 1e9, shutil.disk_usage(cache.parents[1]).free / 2)
    decoded = [
        DecodedScenes(scenes, folders[id(scenes)], budget / len(folders), task.needs_disparity)
        for scenes in datasets
    ]
    crops = Batches(decoded, task.crops, recipe.batch, recipe.seed, process.rank, process.count)
    for batch in DataLoader(
        steps,
        batch_size=None,
        collate_fn=partial(_batch_or_error, crops),
        num_workers=workers,
        pin_memory=on_gpu,
        worker_init_fn=delay_worker_exit,
    ):
        if isinstance(batch, ValueError):
            raise batch
        yield batch


def _batch_or_error(crops: Batches, step: Any) -> Sample | ValueError:
    """An error that a worker raised would arrive with its whole traceback in the message."""
    try:
        return crops[step]
    except ValueError as error:
        return error
