"""The geometry of a rectified stereo camera, and the files that it comes in."""

import itertools
import json
import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self
from xml.etree import ElementTree

import yaml

from stereo_accel.io.files import PathLike

MAX_BYTES = 1 << 20
# The keys of the left and right cameras' projection matrices.
_KITTI_COLOUR = [("P_rect_02", "P_rect_03"), ("P2", "P3")]
_KITTI_GREY = [("P_rect_00", "P_rect_01"), ("P0", "P1")]
_NUMBERS = r"[-+.,;\deE\s\[\]]+"
# A key and the rest of its line, with any lines of numbers that follow.
_ENTRY = re.compile(rf"^[ \t]*\[?([a-zA-Z]\w*)[ \t]*[=:\]]?(.*(?:\n{_NUMBERS}$)?)", re.MULTILINE)
# Keys that show a file to describe cameras whose images are not rectified.
_UNRECTIFIED = {
    "a ZED camera's factory calibration": "leftcam",
    "a Kalibr calibration": "intrinsics",
    "a calibration of lenses and poses": r"^([mkd][12]|[rt])$|matrix|mtx|dist|rotation",
}


@dataclass(frozen=True)
class Calibration:
    """What turns a disparity `d` into the depth `focal * baseline / (d + offset)`.

    Args:
        focal: The focal length, in pixels.
        baseline: The distance between the cameras. Depths and points have its unit.
        offset: The right principal point's column minus the left one's: Middlebury's `doffs`.
        centre: The left principal point's column and row. By default, the middle of the view.
        size: The width and height of the views that these numbers are for, if that is known.
        focal_y: The focal length down the columns, if it differs.
        unit: The name of the baseline's unit, such as "m", if that is known.
    """

    focal: float
    baseline: float
    offset: float = 0.0
    centre: tuple[float, float] | None = None
    size: tuple[int, int] | None = None
    focal_y: float | None = None
    unit: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        names = "focal", "baseline", "focal_y", "width", "height"
        focal_y = self.focal if self.focal_y is None else self.focal_y
        values = self.focal, self.baseline, focal_y, *(self.size or ())
        for name, value in zip(names, values, strict=False):
            if value is None or not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number, got {value}")
        if self.centre is not None:
            x, y = self.centre  # it may be an array
            object.__setattr__(self, "centre", (float(x), float(y)))
        if not all(map(math.isfinite, (self.offset, *(self.centre or ())))):
            raise ValueError(f"offset and centre must be finite, got {self.offset}, {self.centre}")

    def resized(self, width: int, height: int) -> Self:
        """The calibration of these views once they are scaled to `width`."""
        if self.size is None:
            raise ValueError("a calibration can be resized only if it has a size")
        scale, centre = width / self.size[0], self.centre
        return replace(
            self,
            focal=self.focal * scale,
            offset=self.offset * scale,
            centre=centre and ((centre[0] + 0.5) * scale - 0.5, (centre[1] + 0.5) * scale - 0.5),
            size=(width, height),
            focal_y=self.focal_y and self.focal_y * scale,
        )


def read_calibration(path: PathLike, *, grey: bool = False) -> Calibration:
    """Read the calibration of rectified cameras from an OpenCV, ROS, KITTI or Middlebury file.

    Args:
        path: OpenCV's YAML or XML with `P1` and `P2` or with `Q`, ROS's `camera_info`, KITTI's or
            Middlebury's calibration, or a `K.txt` that holds a camera matrix and a baseline.
        grey: Whether the views are from KITTI's grey cameras, 0 and 1, rather than 2 and 3.

    Returns:
        The calibration. Its baseline is in metres, except that OpenCV's files keep the unit that
        the calibration target was measured in.

    Example:
        >>> import pathlib
        >>> _ = pathlib.Path("K.txt").write_text("700 0 320 0 700 240 0 0 1\\n0.25")
        >>> sa.io.read_calibration("K.txt").baseline
        0.25
    """
    try:
        return _interpret(_Entries(Path(path)), grey)
    except (ValueError, yaml.YAMLError, ElementTree.ParseError, RecursionError) as error:
        raise ValueError(f"{path} cannot be used: {' '.join(str(error).split())}") from None


class _Entries:
    """A file's values by key. Keys match whatever their case and punctuation."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES:,} bytes, too large for a calibration file")
        text = "\n".join(content.decode(json.detect_encoding(content), "replace").splitlines())
        if "\0" in text or not text.strip():
            problem = "not text: give focal and baseline instead" if text.strip() else "empty"
            raise ValueError(f"it is {problem}")
        self.path = path
        self.values: dict[str, list[tuple[str, str]]] = {}
        if text.lstrip().startswith("<"):
            for node in ElementTree.fromstring(text.lstrip()):
                self._add(node.tag, node.findtext("data", node.text or ""))
        elif path.suffix.lower() in (".yaml", ".yml", ".json") or re.search("%YAML|_model:", text):
            # OpenCV's "%YAML:1.0" is not valid YAML. BaseLoader ignores tags and runs no code.
            text = re.sub("%YAML.*", "", text.expandtabs())
            self._add_tree("", next(yaml.load_all(text, yaml.BaseLoader), ""), depth=2)
        else:
            text = re.sub("#.*", "", text)
            if re.fullmatch(_NUMBERS, text):
                self._add("camera matrix and baseline", text)
            for entry in itertools.islice(_ENTRY.finditer(text), 10_000):
                line = text.count("\n", 0, entry.start()) + 1
                self._add(entry[1], entry[2], f" on line {line}")

    def _add(self, key: str, text: str, place: str = "") -> None:
        self.values.setdefault(_simplified(key), []).append((place, text.strip()))

    def _add_tree(self, key: str, node: Any, depth: int) -> None:
        node = node.get("data", node) if isinstance(node, dict) else node
        if isinstance(node, dict):
            for name, child in list(node.items())[:100] if depth else ():
                self._add_tree(key + name, child, depth - 1)
        else:
            rows = node[:17] if isinstance(node, list) else [node]
            cells = (cell for row in rows for cell in (row[:5] if isinstance(row, list) else [row]))
            self._add(key, " ".join(cell[:400] if isinstance(cell, str) else "?" for cell in cells))

    def __contains__(self, key: str) -> bool:
        return _simplified(key) in self.values

    def numbers(self, key: str, count: int) -> list[float]:
        if key not in self:
            raise ValueError(f"it has no {key}")
        found: list[float] = []
        for place, text in self.values[_simplified(key)]:
            if len(values := _parse_numbers(text)) != count:
                wanted = "a number" if count == 1 else f"{count} numbers"
                raise ValueError(
                    f"{key}{place} must be {wanted}, with a point for decimals, got {text[:60]!r}"
                )
            if found and values != found:
                raise ValueError(f"{key} is given again{place}, with another value")
            found = values
        return found

    def projections(self) -> list[list[float]]:
        """The different 3x4 matrices that have a rectified camera's form, whatever their keys."""
        found = {(*_parse_numbers(text),) for each in self.values.values() for _, text in each}
        form = [0, 0, 0, 0, 1]
        return [[*p] for p in found if len(p) == 12 and p[0] > 1 and [p[1], p[4], *p[8:11]] == form]

    def size(self, key: str = "image_size") -> tuple[int, int] | None:
        """The images' width and height, if the file states them."""
        if key in self:
            width, height = self.numbers(key, 2)
            return int(width), int(height)
        for prefix in "", "image_", "left.", "left.image_":
            if f"{prefix}width" in self or f"{prefix}height" in self:
                [width], [height] = (self.numbers(prefix + side, 1) for side in ("width", "height"))
                return int(width), int(height)
        return None


def _parse_numbers(text: str) -> list[float]:
    """Empty unless `text` holds only finite numbers."""
    try:
        values = [float(word) for word in re.findall(r"[^\s,;\[\]]+", text)]
    except ValueError:
        return []
    return values if all(map(math.isfinite, values)) else []


def _simplified(key: str) -> str:
    return re.sub(r"[\W_]", "", key.lower())


def _interpret(entries: _Entries, grey: bool) -> Calibration:
    if (key := "camera matrix and baseline") in entries:
        focal, _, x, _, focal_y, y, *last_row, baseline = entries.numbers(key, 10)
        if last_row != [0, 0, 1]:
            raise ValueError("its first nine numbers must be fx 0 cx 0 fy cy 0 0 1")
        return Calibration(focal, baseline, 0.0, (x, y), None, focal_y, "m")
    if "cam0" in entries:
        return _middlebury(entries)
    if any(key in entries for key in ("P0", "P3", "P_rect_00", "P_rect_02", "P_rect_03")):
        for left, right in _KITTI_GREY + _KITTI_COLOUR if grey else _KITTI_COLOUR + _KITTI_GREY:
            if left in entries or right in entries:
                matrices = [entries.numbers(left, 12), entries.numbers(right, 12)]
                return _from_projections(matrices, entries.size("S" + left[1:]), "m")
    if len(matrices := entries.projections()) == 2:
        return _from_projections(matrices, entries.size(), "")
    if key := next((key for key in ("projection_matrix", "projection", "P") if key in entries), ""):
        return _ros(entries, key)
    if "P1" in entries and "fx" not in entries:  # a ZED's p1 is a distortion coefficient
        matrices = [entries.numbers("P1", 12), entries.numbers("P2", 12)]
        return _from_projections(matrices, entries.size(), "")
    if "Q" in entries and (q := entries.numbers("Q", 16))[14]:
        return Calibration(q[11], 1 / q[14], q[15] / q[14], (-q[3], -q[7]), entries.size(), q[11])
    for kind, pattern in _UNRECTIFIED.items():
        if any(re.search(pattern, key) for key in entries.values):
            raise ValueError(
                f"it is {kind}, for images that are not rectified. Rectify them with the camera's "
                "SDK or cv2.stereoRectify, and give the resulting P1 and P2, or focal and baseline"
            )
    raise ValueError(
        "it has neither Middlebury's cam0 nor KITTI's P2, OpenCV's P1 or Q, or ROS's "
        "projection_matrix: give focal and baseline instead"
    )


def _middlebury(entries: _Entries) -> Calibration:
    focal, _, x, _, focal_y, y, *_ = entries.numbers("cam0", 9)
    if "cam1" in entries and "doffs" not in entries:
        offset = entries.numbers("cam1", 9)[2] - x
    else:
        [offset] = entries.numbers("doffs", 1)
    metres = entries.numbers("baseline", 1)[0] / 1000
    return Calibration(focal, metres, offset, (x, y), entries.size(), focal_y, "m")


def _ros(entries: _Entries, key: str) -> Calibration:
    """ROS writes a file for each camera, and only the right one holds the baseline."""
    own, name = entries.numbers(key, 12), entries.path.name
    sides = ("right", "left") if own[3] else ("left", "right")
    partner = entries.path.with_name(name.replace(*sides))
    if partner.name != name and partner.is_file():
        other = _Entries(partner).numbers(key, 12)
    elif own[3]:
        other = [*own[:3], 0, *own[4:]]  # ROS gives both rectified cameras one principal point
    else:
        raise ValueError("it is one camera's, with no baseline: give the right camera's file")
    return _from_projections([own, other], entries.size(), "m")


def _from_projections(
    matrices: list[list[float]], size: tuple[int, int] | None, unit: str
) -> Calibration:
    """The first row of a rectified camera's projection matrix is `f, 0, cx, -f * position`."""
    right, left = sorted(matrices, key=lambda matrix: matrix[3])
    if left[0] <= 0 or left[3] - right[3] <= abs(left[7] - right[7]):
        raise ValueError("its two cameras are not side by side")
    if not math.isclose(left[0], right[0], rel_tol=1e-3):
        raise ValueError("its cameras have different focal lengths, so they are not rectified")
    baseline, offset = (left[3] - right[3]) / left[0], right[2] - left[2]
    return Calibration(left[0], baseline, offset, (left[2], left[6]), size, left[5], unit)
