"""Decides whether a run starts from scratch, overwrites another, or resumes."""

import json
import warnings
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from stereo_accel.data.decoded import UnreadableSceneError, read_scene
from stereo_accel.training import folder as files
from stereo_accel.training.checkpoint import Checkpoint, read_checkpoint
from stereo_accel.training.recipe import Recipe
from stereo_accel.training.stage import Run

_LENGTH = ("steps", "epochs")
_CHANGED_SCENES_READ = 32


@dataclass(frozen=True)
class Start:
    stages: list[Recipe]
    """A resumed stage keeps the default values from its checkpoint."""
    stage: int = 0
    checkpoint: Checkpoint | None = None
    replacing: bool = False
    """Whether the folder holds another run, which is kept until this one saves weights."""
    extended: bool = False
    data_repaired: bool = False
    """Whether the data has changed since an unreadable file stopped the run."""


def find_start(run: Run, stages: list[Recipe], *, overwrite: bool) -> Start:
    """A run in the folder is resumed, unless it is to be overwritten."""
    folder, replacement = run.folder, run.folder / files.REPLACEMENT
    places = [place for place in (replacement, folder) if files.has_run(place)]
    if overwrite or not places:
        return Start(stages, replacing=folder in places)
    starts, errors = [], []
    for place in places:
        try:
            paths = files.checkpoints(place, len(stages) if place == folder else 1)
            start = _resume(run, place, paths, stages)
            starts.append(replace(start, replacing=place == replacement))
        except (ValueError, FileExistsError) as error:
            errors.append(error)
    starts = [start for start in starts if not start.extended] or starts
    if not starts:
        raise errors[0]
    if len(starts) > 1:
        raise FileExistsError(
            f"{folder} holds a run, and the beginning of one that was to overwrite it, and either "
            f"could be resumed: delete {replacement} to keep the first, or overwrite it again"
        )
    if starts[0].data_repaired:
        warnings.warn("resuming after scenes were repaired or removed", stacklevel=3)
    return starts[0]


def _resume(run: Run, place: Path, paths: list[Path], stages: list[Recipe]) -> Start:
    stages = list(stages)
    for index, path in enumerate(paths):
        checkpoint = read_checkpoint(path)
        stages[index] = _same_recipe(checkpoint, stages[index])
        lengths = {name: checkpoint.run["recipe"].get(name) for name in _LENGTH}
        planned = replace(stages[index], **lengths)
        if index < len(paths) - 1:  # a later stage has started from it, so its length is fixed
            stages[index] = planned
    scenes = sum(checkpoint.run["scenes"])
    before, now = planned.length(scenes), stages[index].length(scenes)
    if now < before:
        raise ValueError(
            f"{path} is from a run of {before} steps, which can be made longer but not {now}"
        )
    try:
        data_repaired = _data_changed(run, checkpoint, (place / files.UNREADABLE).exists())
    except UnreadableSceneError:
        (place / files.UNREADABLE).touch()
        raise
    return Start(stages, index, checkpoint, extended=now > before, data_repaired=data_repaired)


def _same_recipe(checkpoint: Checkpoint, recipe: Recipe) -> Recipe:
    """Only the options in the checkpoint are compared, so later releases may add options."""
    stored = checkpoint.run["recipe"]
    defaults = asdict(recipe.resolved(fine_tuning=False))
    unset = [k for k in stored if defaults.get(k) is not None and getattr(recipe, k) is None]
    recipe = replace(recipe, **{name: stored[name] for name in unset})
    now = json.loads(json.dumps(asdict(recipe)))
    changes = [
        f"{name} was {value} and is {now.get(name)}"
        for name, value in stored.items()
        if name not in _LENGTH and now.get(name) != value
    ]
    if changes:
        raise ValueError(f"{checkpoint.path} is from another recipe: {'; '.join(changes)}")
    return recipe


def _data_changed(run: Run, checkpoint: Checkpoint, may_be_repaired: bool) -> bool:
    """Raises unless the data is the same, or could be a repair of it."""
    problem = f"{checkpoint.path} is from a run on other data"
    advice = "to train on this data, start a new run with its weights as init"
    then, now = checkpoint.run["scenes"], [len(scenes) for scenes in run.datasets]
    counts = ValueError(
        f"{problem}: its datasets had {then} scenes, and these have {now}; {advice}"
    )
    if len(then) != len(now):
        raise counts
    changed = False
    for number, scenes in enumerate(run.datasets):
        new = run.fingerprints[number].tolist()
        # A checkpoint without fingerprints records only the number of scenes.
        unknown = (new + [0] * then[number])[: then[number]]
        old = checkpoint.fingerprints[number].tolist() if checkpoint.fingerprints else unknown
        if old == new:
            continue
        changed, added, gone = True, Counter(new) - Counter(old), Counter(old) - Counter(new)
        if may_be_repaired and added.total() <= gone.total() <= (len(old) + 1) // 2:
            continue
        # Reading the changed scenes reports any that has been damaged.
        suspects = [index for index, each in enumerate(new) if each in added]
        names = [read_scene(scenes, index).name for index in suspects[:_CHANGED_SCENES_READ]]
        if len(old) != len(new):
            raise counts
        how = f"scenes differ, such as {names[0]}" if names else "the scenes' order differs"
        raise ValueError(f"{problem}: {how}; {advice}")
    return changed
