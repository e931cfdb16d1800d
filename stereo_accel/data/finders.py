"""Finds the public stereo datasets' files, in the folders that their archives unpack to."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from stereo_accel import io
from stereo_accel.data.stored import Maps, SceneFiles

# Prefixes, so that the same scene under other lighting ("MotorcycleE") is held out with it.
MIDDLEBURY_HELD_OUT = {
    "validation": ("pipes", "teddy"),
    "test": ("motorcycle", "cones", "reindeer"),
}
# These test sets have no public ground truth, so part of the training set is held out.
KITTI_TRAINING_FRAMES = 160
ETH3D_HELD_OUT = "playground"

_MIDDLEBURY_2005 = r"art|books|computer|dolls|drumsticks|dwarves|laundry|moebius|reindeer"
_HELD_OUT = ("validation", "test")

Found = Iterator[tuple[SceneFiles, tuple[str, ...]]]
"""Scenes, each with the splits that it is in."""


class FileTree:
    """The visible files under a folder. Their names match in upper or lower case."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[Path, dict[str, str]] = {}

    @cached_property
    def _paths(self) -> list[str]:
        paths = []
        # Links are not resolved, because layouts depend on names such as frames_cleanpass.
        top = os.path.normpath(self.root.absolute())
        for folder, folders, names in os.walk(top, followlinks=True):
            folders[:] = [name for name in folders if _should_search(Path(folder, name))]
            prefix = Path(folder).as_posix()
            paths += [f"{prefix}/{name}" for name in names if not name.startswith(".")]
        return paths

    def search(self, pattern: str) -> list[Path]:
        """The files whose path ends in a match of `pattern`, sorted."""
        matches = re.compile(rf"/{pattern}$", re.IGNORECASE).search
        return sorted(Path(path) for path in self._paths if matches(path))

    def find(self, folder: Path, *names: str) -> Path | None:
        """The first of `names` that is in `folder`."""
        if (exact := folder / names[0]).exists():
            return exact
        if folder not in self._listings:
            present = sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
            self._listings[folder] = {name.lower(): name for name in present}
        listing = self._listings[folder]
        return next((folder / listing[n.lower()] for n in names if n.lower() in listing), None)

    def expect(self, folder: Path, *names: str) -> Path:
        """Like `find`, but if nothing is found, the path that an error should name."""
        return self.find(folder, *names) or folder / names[0]


def _should_search(folder: Path) -> bool:
    """Skip hidden folders, and links to a parent folder, which would repeat its scenes."""
    if folder.name.startswith((".", "__MACOSX")):
        return False
    return not (folder.is_symlink() and any(map(folder.samefile, folder.parents)))


def _best_of_each(
    lefts: Iterable[Path], scene: Callable[[Path], object], rank: Callable[[Path], tuple]
) -> list[Path]:
    """Where a scene is stored in several forms, the one of lowest `rank`."""
    best: dict[object, Path] = {}
    for left in sorted(lefts, key=rank):
        best.setdefault(scene(left), left)
    return sorted(best.values())


def _is_white(path: Path) -> Tensor:
    return io.read_image(path)[0] == 1


def _is_not_black(path: Path) -> Tensor:
    return io.read_image(path).amax(0) > 0


def _has_disparity(path: Path) -> Tensor:
    return ~torch.isnan(io.read_disparity(path))


def _middlebury(tree: FileTree) -> Found:
    for files in (*_two_views(tree), *_middlebury_2005(tree), *_middlebury_2003(tree)):
        name = files.name.lower()
        splits = tuple(s for s, names in MIDDLEBURY_HELD_OUT.items() if name.startswith(names))
        benchmark = re.fullmatch(r"test[QHF]|two_view_test\w*", files.left.parents[1].name)
        yield files, () if benchmark and not files.maps else splits or ("train",)


def _eth3d(tree: FileTree) -> Found:
    for files in _two_views(tree):
        splits = _HELD_OUT if files.name.lower().startswith(ETH3D_HELD_OUT) else ("train",)
        yield files, splits if files.maps else ()


def _two_views(tree: FileTree) -> Iterator[SceneFiles]:
    """Middlebury's layout since 2014. ETH3D shares it, but has its truth in a separate archive."""
    for left in tree.search(r"im0\.png"):
        folder = left.parent
        if tree.find(folder, "im6.png"):
            continue  # one of the nine views of a 2003 scene
        maps: Maps = {}
        for place in (Path(f"{folder.parent}_gt", folder.name), folder):
            if truth := tree.find(place, "disp0GT.pfm", "disp0.pfm"):
                maps["disparity"] = truth, io.read_disparity
            if mask := tree.find(place, "mask0nocc.png"):
                maps["non_occluded"] = mask, _is_white
        yield SceneFiles(folder.name, left, tree.expect(folder, "im1.png"), maps)


def _middlebury_2005(tree: FileTree) -> Iterator[SceneFiles]:
    """The 2005 and 2006 sets. Of the nine lightings, use the one in the two-view archive."""

    def scene(left: Path) -> Path:
        lit = re.search(r"/Illum\d/Exp\d$", left.parent.as_posix(), re.IGNORECASE)
        return left.parents[2] if lit else left.parent

    def rank(left: Path) -> tuple[bool, bool, str]:
        usual = "exp1" if re.match(_MIDDLEBURY_2005, scene(left).name.lower()) else "exp2"
        return left.parent != scene(left), left.parent.name.lower() != usual, left.as_posix()

    for left in _best_of_each(tree.search(r"view1\.png"), scene, rank):
        truth = tree.find(scene(left), "disp1.png")
        maps: Maps = {"disparity": (truth, _disparity_of_2005)} if truth else {}
        yield SceneFiles(scene(left).name, left, tree.expect(left.parent, "view5.png"), maps)


def _middlebury_2003(tree: FileTree) -> Iterator[SceneFiles]:
    """The 2001 and 2003 sets, as PNG or as PPM and PGM."""
    lefts = tree.search(r"im2\.(png|ppm)")
    for left in _best_of_each(lefts, lambda p: p.parent, lambda p: (p.suffix.lower(),)):
        folder = left.parent
        maps: Maps = {}
        if truth := tree.find(folder, "disp2.png", "disp2.pgm"):
            maps["disparity"] = truth, _disparity_of_2003
        if mask := tree.find(folder, "occl.png", "occl.pgm"):
            maps["non_occluded"] = mask, _is_white
        yield SceneFiles(folder.name, left, tree.expect(folder, f"im6{left.suffix}"), maps)


def _disparity_of_2005(path: Path) -> Tensor:
    """Reduced copies store the disparity of the full size, which is about 1330 pixels wide."""
    stored = io.read_disparity(path, scale=1)
    return stored / max(round(1330 / stored.shape[1]), 1)


def _disparity_of_2003(path: Path) -> Tensor:
    """The full width here is 1800. The 2001 scenes, 430 to 435 wide, store eighths of a pixel."""
    stored = io.read_disparity(path, scale=1)
    width = stored.shape[1]
    return stored / (8 if 430 <= width <= 435 else max(round(1800 / width), 1))


def _flickr1024(tree: FileTree) -> Found:
    for left in tree.search(r"(train|validation|test)/[^/]+_L\.png"):
        split, number = left.parent.name.lower(), left.stem[:-2]
        right = tree.expect(left.parent, f"{number}_R.png")
        yield SceneFiles(f"{split}-{number}", left, right), (split,)


def _ipassr(tree: FileTree) -> Found:
    """The test sets, and the training patches, which NAFSSR shares with iPASSR."""
    for left in tree.search(r"hr/[^/]+/hr0\.png"):
        name = f"{left.parents[2].name}-{left.parent.name}"
        yield SceneFiles(name, left, tree.expect(left.parent, "hr1.png")), _HELD_OUT
    patches = tree.search(r"patches_x\d/[^/]+/hr0\.png")
    sets = sorted({left.parents[1].name for left in patches})
    if len(sets) > 1:  # both are cut from the same images, and x2 patches are too small for x4
        warnings.warn(f"{tree.root} holds {' and '.join(sets)}: taking the last", stacklevel=3)
    for left in patches:
        if left.parents[1].name == sets[-1]:
            name = f"{sets[-1]}-{left.parent.name}"
            yield SceneFiles(name, left, tree.expect(left.parent, "hr1.png")), ("train",)


def _kitti(tree: FileTree, views: dict[str, str], suffix: str) -> Found:
    """`views` maps each folder of left views to that of the right views, the preferred first."""
    lefts = tree.search(rf"training/({'|'.join(views)})/\d+_10\.png")
    for left in _best_of_each(
        lefts,
        lambda path: (path.parents[1], path.stem),
        lambda path: (list(views).index(path.parent.name.lower()),),
    ):
        base = left.parents[1]
        maps: Maps = {}
        for kind, name, reader in [
            ("disparity", f"disp_noc{suffix}", io.read_disparity),
            ("disparity", f"disp_occ{suffix}", io.read_disparity),  # preferred, so it comes later
            ("non_occluded", f"disp_noc{suffix}", _has_disparity),
            *([("foreground", "obj_map", _is_not_black)] if suffix else []),
        ]:
            if folder := tree.find(base, name):
                maps[kind] = tree.expect(folder, left.name), reader
        right = tree.expect(tree.expect(base, views[left.parent.name.lower()]), left.name)
        trains = int(left.stem.removesuffix("_10")) < KITTI_TRAINING_FRAMES
        yield SceneFiles(left.stem, left, right, maps), ("train",) if trains else _HELD_OUT


def _scene_flow(tree: FileTree) -> Found:
    """Take each frame once, preferring the clean pass to the final one, and PNG to WebP."""
    lefts = tree.search(r"[^/]*frames_(clean|final)pass[^/]*/(.*/)?left/\d+\.(png|webp)")
    if not lefts:
        yield from _flying_things_subset(tree)
    clips = {folder: _scene_flow_clip(folder) for folder in {left.parent for left in lefts}}
    for left in _best_of_each(
        lefts,
        lambda path: (clips[path.parent][2], path.stem),
        lambda path: ("final" in clips[path.parent][0].lower(), path.suffix.lower()),
    ):
        _, clip, truths = clips[left.parent]
        right = tree.expect(left.parents[1] / "right", left.name)
        maps: Maps = {"disparity": (tree.expect(truths, f"{left.stem}.pfm"), io.read_disparity)}
        files = SceneFiles("-".join((*clip, left.stem)), left, right, maps)
        yield files, _HELD_OUT if "TEST" in map(str.upper, clip) else ("train",)


def _scene_flow_clip(lefts: Path) -> tuple[str, tuple[str, ...], Path]:
    """For a folder of left views: its render pass, its path in that, and its truth's folder."""
    frames = re.compile(r"frames_(clean|final)pass.*", re.IGNORECASE)
    top = next(folder for folder in lefts.parents if frames.search(folder.name))
    places = [
        top.with_name(frames.sub("disparity", top.name)),
        top.with_name("frames_disparity"),  # as PSMNet's users arrange it
        top.parents[1] / frames.sub("disparity", top.parent.name) / "disparity"
        if frames.search(top.parent.name)  # each archive in a folder of its own name
        else top.with_name("disparity"),
    ]
    inner = lefts.relative_to(top)
    truths = next((place for place in places if (place / inner).is_dir()), places[0])
    return top.name, inner.parts[:-1], truths / inner


def _flying_things_subset(tree: FileTree) -> Found:
    """The DispNet and FlowNet 2.0 subset, which stores the left view's disparity negated."""
    for left in tree.search(r"(train|val)/image_clean/left/\d+\.png"):
        part, right = left.parents[2], tree.expect(left.parents[1] / "right", left.name)
        truth = tree.expect(part / "disparity/left", f"{left.stem}.pfm")
        maps: Maps = {"disparity": (truth, partial(io.read_disparity, scale=-1))}
        files = SceneFiles(f"{part.name}-{left.stem}", left, right, maps)
        yield files, ("train",) if part.name.lower() == "train" else _HELD_OUT


def _folder(tree: FileTree) -> Found:
    """If the folder has no subfolders for splits, every split gets all of its scenes."""
    splits = ("train", *_HELD_OUT)
    suffixes = (".png", *io.disparity.SUFFIXES)
    bases = [(tree.expect(tree.root, split), (split,)) for split in splits]
    for base, within in [(tree.root, splits), *bases]:
        lefts, rights, truths = (tree.find(base, name) for name in ("left", "right", "disparity"))
        for left, right in io.pair_folders(lefts, rights) if lefts and rights else ():
            files = SceneFiles(left.stem, left, right)
            if truths:
                truth = tree.find(truths, *(left.stem + suffix for suffix in suffixes))
                files.maps["disparity"] = truth or truths / f"{left.stem}.pfm", io.read_disparity
            yield files, within


FINDERS: dict[str, tuple[Callable[[FileTree], Found], str]] = {
    "eth3d": (_eth3d, "SCENE/im0.png and im1.png"),
    "flickr1024": (_flickr1024, "Train/001_L.png and Train/001_R.png"),
    "folder": (_folder, "the folders left/ and right/"),
    "ipassr": (_ipassr, "hr/SCENE/hr0.png or patches_x4/000001/hr0.png"),
    "kitti2012": (
        partial(_kitti, views={"colored_0": "colored_1", "image_0": "image_1"}, suffix=""),
        "training/colored_0/000000_10.png, or the same in training/image_0",
    ),
    "kitti2015": (
        partial(_kitti, views={"image_2": "image_3"}, suffix="_0"),
        "training/image_2/000000_10.png",
    ),
    "middlebury": (_middlebury, "SCENE/im0.png, SCENE/view1.png, SCENE/im2.png or SCENE/im2.ppm"),
    "sceneflow": (_scene_flow, "frames_cleanpass/.../left/0000.png beside disparity/"),
}
