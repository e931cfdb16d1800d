"""Opens a dataset: the scenes of one split, in any of the layouts that `finders` knows."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal, get_args

from stereo_accel.data.finders import FINDERS, FileTree
from stereo_accel.data.generated import GeneratedScenes
from stereo_accel.data.scene import Scene
from stereo_accel.data.stored import StoredScenes
from stereo_accel.io import read_disparity

Split = Literal["train", "validation", "test", "all"]
LAYOUTS = tuple(sorted([*FINDERS, "generated"]))

_GENERATED = {"train": (400, 0), "validation": (4, 1), "test": (8, 2), "all": (400, 0)}


def open_dataset(
    layout: str,
    root: Path | str | None = None,
    split: Split = "train",
    *,
    truth_scale: float | None = None,
) -> Sequence[Scene]:
    """Find one split of a dataset, in the folders that its archives unpack to.

    Args:
        layout: One of `LAYOUTS`, such as `"kitti2015"`.
        root: A folder that holds the dataset, at any depth. `"generated"` needs none.
        split: `"train"`, `"validation"`, `"test"` or `"all"`.
        truth_scale: What the stored disparity is divided by to give pixels, such as 100, or -1 if
            it is negated. By default it is the layout's own.

    Returns:
        A sequence of `Scene`s, each read from disk when it is indexed. It works with `DataLoader`.

    Example:
        >>> len(sa.data.open_dataset("generated", split="test"))
        8
    """
    if split not in get_args(Split):
        raise ValueError(f"split must be one of {get_args(Split)}, got {split!r}")
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {LAYOUTS}, got {layout!r}")
    if layout == "generated":
        count, seed = _GENERATED[split]
        return GeneratedScenes(count, seed=seed)
    if root is None:
        raise ValueError(f"the {layout} dataset needs the folder that holds it")
    root = Path(root).expanduser()
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a folder")
    find, expected = FINDERS[layout]
    tree = FileTree(root)
    found = list(find(tree))
    if not found:
        fitting = [
            name for name, (other, _) in FINDERS.items() if name != "folder" and any(other(tree))
        ]
        hint = f"; it has the layout {' or '.join(fitting)}" if fitting else ""
        raise ValueError(f"{root} holds no {layout} scenes: expected {expected}{hint}")
    files = [scene for scene, splits in found if split == "all" or split in splits]
    if not files:
        counts = Counter(each for _, splits in found for each in (*splits, "all"))
        others = ", ".join(f"{each} has {counts[each]}" for each in get_args(Split) if counts[each])
        raise ValueError(
            f"none of the {len(found)} {layout} scenes in {root} is in the {split} split; "
            f"of the other splits, {others}"
        )
    for scene in files:
        if truth_scale is not None and (truth := scene.maps.get("disparity")):
            scene.maps["disparity"] = truth[0], partial(read_disparity, scale=truth_scale)
        for path in (scene.right, *(path for path, _ in scene.maps.values())):
            if not path.is_file():
                raise FileNotFoundError(
                    f"{path} is missing: restore it, or remove {scene.left} from the dataset"
                )
    return StoredScenes(files, f"{layout} {split}")
