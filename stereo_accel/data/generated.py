"""Generated stereo scenes with exact disparity: textured cut-outs in a room or under a sky.

Every surface is a plane, so its disparity is linear in the left view's coordinates and the point
that a right pixel sees has a closed form. Both views sample the same continuous surface.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch.nn import functional as F

from stereo_accel.data.degrade import to_bytes
from stereo_accel.data.scene import Scene
from stereo_accel.data.textures import textures

Array = NDArray[np.floating[Any]]
Outline = Callable[[Array, Array], Array]
"""Maps offsets from a surface's centre to the distance in pixels inside its edge."""

Paint = Callable[[Array, Array], Array]
"""Maps the same offsets to RGB."""

_OUTDOOR_PROBABILITY = 0.4


class GeneratedScenes(Sequence[Scene]):
    """`count` scenes, each a function of `seed` and its index, with disparities under 64.

    Args:
        count: How many.
        size: Height and width.
        seed: Each seed gives different scenes.
    """

    def __init__(self, count: int = 400, size: tuple[int, int] = (288, 544), seed: int = 0) -> None:
        self.length, self.size, self.seed = count, size, seed
        self.name = f"generated, seed {seed}, {size[0]}x{size[1]}"

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[i] for i in chosen]
        rng = np.random.default_rng([self.seed, chosen])
        surfaces = (_outdoors if rng.random() < _OUTDOOR_PROBABILITY else _room)(rng, *self.size)
        left, disparity, owner = _render(surfaces, *self.size, view=0)
        right, _, right_owner = _render(surfaces, *self.size, view=1)
        match = np.rint(np.arange(self.size[1]) - disparity).astype(np.int64)
        seen = np.take_along_axis(right_owner, match.clip(0, self.size[1] - 1), axis=1) == owner
        return Scene(
            f"generated-{self.seed}-{chosen:04d}",
            to_bytes(torch.from_numpy(left)) / 255,
            to_bytes(torch.from_numpy(right)) / 255,
            torch.from_numpy(disparity),
            torch.from_numpy(seen & (match >= 0)),
        )


@dataclass(frozen=True)
class _Surface:
    centre: tuple[float, float]
    extent: tuple[float, float]
    """Half the width and height of a box around it."""
    disparity: float
    slope: tuple[float, float]
    outline: Outline | None
    paint: Paint


def _room(rng: Generator, height: int, width: int) -> list[_Surface]:
    """Slanted cut-outs in front of a wall and floor, from far to near."""
    far = rng.uniform(4, 16)
    near = rng.uniform(far + 12, 52)
    middle, everywhere = (width / 2, height / 2), (2.0 * width, 2.0 * height)
    tilt = (rng.uniform(-4, 4) / width, rng.uniform(-3, 3) / height)
    surfaces = [_Surface(middle, everywhere, far, tilt, None, _paint(rng))]
    if rng.random() < 0.7:
        horizon = rng.uniform(0.2, 0.7) * height
        slope = (rng.uniform(-8, 8) / width, (near - far) / (height - horizon))
        surfaces.append(_Surface((width / 2, horizon), everywhere, far, slope, None, _paint(rng)))
    count = 2 + int(rng.uniform(1.5, 6) * height * width / 1e4)
    for disparity in np.sort(rng.uniform(far, near, count)).tolist():
        radius = 12 * 9 ** rng.random()
        outline, extent = _outline(rng, radius)
        steepest = min(0.25, 7 / radius) * rng.random()
        slope = (rng.uniform(-1, 1) * steepest / 2, rng.uniform(-1, 1) * steepest / 2)
        centre = (rng.uniform(0, width), rng.uniform(0, height))
        surfaces.append(_Surface(centre, extent, disparity, slope, outline, _paint(rng)))
    return surfaces


def _outdoors(rng: Generator, height: int, width: int) -> list[_Surface]:
    """A blank sky at infinity, ground that runs to the horizon, and things that stand on it."""
    horizon = rng.uniform(0.25, 0.55) * height
    middle, everywhere = (width / 2, horizon), (2.0 * width, 2.0 * height)
    rise = min(rng.uniform(0.15, 0.4), 58 / (height - horizon))
    camber = (rng.uniform(-4, 4) / width, rise)
    surfaces = [
        _Surface(middle, everywhere, 0.0, (0.0, 0.0), None, _sky(rng)),
        _Surface(middle, everywhere, 0.0, camber, None, _ground(rng, height)),
    ]
    for side in (-1, 1):
        if rng.random() < 0.4:
            surfaces.append(_house_fronts(rng, middle, side, rise))
    count = 2 + int(rng.uniform(1, 3) * height * width / 1e4)
    for drop in np.sort(rng.random(count) ** 2.5 * (height - horizon)).tolist():
        outline, extent = _outline(rng, (12 + 0.2 * drop) * 3.5 ** rng.random())
        centre = (rng.uniform(0, width), horizon + drop - rng.uniform(0.5, 1) * extent[1])
        slope = (rng.uniform(-1, 1) * min(0.1, min(rise * drop, 4) / extent[0]), 0.0)
        surfaces.append(_Surface(centre, extent, rise * drop, slope, outline, _paint(rng)))
    return surfaces


def _house_fronts(
    rng: Generator, vanishing: tuple[float, float], side: int, rise: float
) -> _Surface:
    """A wall along one `side` of the road, which runs to the `vanishing` point."""
    slope = min(rise * rng.uniform(0.15, 0.6), 50 / vanishing[0])
    roof = rng.uniform(0.1, 1)
    extent = (2 * vanishing[0], 4 * vanishing[1])

    def outline(x: Array, y: Array) -> Array:
        return y + roof * side * x

    return _Surface(vanishing, extent, 0.0, (side * slope, 0.0), outline, _paint(rng))


def _sky(rng: Generator) -> Paint:
    """A sky, from overexposed white to a blue gradient."""
    colour = rng.uniform(0.6, 1.15) + rng.uniform(-0.05, 0.2) * np.array([-1, 0, 1])
    base, haze = colour.astype(np.float32)[:, None, None], rng.uniform(0, 0.001)
    return lambda x, y: base + haze * y


def _ground(rng: Generator, height: int) -> Paint:
    """A texture in perspective. Half are roads, with little contrast and painted lines."""
    texture, is_road = _paint(rng), rng.random() < 0.5
    fading, tarmac = rng.uniform(0.1, 0.6), rng.uniform(0.2, 0.6)
    lane, first = rng.uniform(1.5, 3), rng.random()

    def paint(x: Array, y: Array) -> Array:
        # Milder than true perspective, which would alias towards the horizon.
        distance = height / (np.abs(y) + 0.6 * height)
        colours = texture(x * distance, 1.5 * height * (distance - 1.1))
        if not is_road:
            return colours
        below = np.abs(y) + 1
        off_line = np.abs((x / below / lane + first) % 1 - 0.5) * lane * below
        line = (0.04 * below - off_line).clip(0, 1)
        return tarmac + fading * (colours - colours.mean()) + 0.35 * line

    return paint


def _outline(rng: Generator, radius: float) -> tuple[Outline, tuple[float, float]]:
    """A box, bar, ellipse, ring, star or lattice, and the half sides of a box that holds it."""
    kind = rng.choice(["box", "box", "bar", "bar", "ellipse", "ring", "star", "star", "lattice"])
    upright = kind in ("box", "bar", "lattice") and rng.random() < 0.5
    angle = rng.integers(2) * np.pi / 2 + rng.normal(0, 0.06) if upright else rng.uniform(0, np.pi)
    cos, sin = float(np.cos(angle)), float(np.sin(angle))
    stroke = 1.2 * 6 ** rng.random()
    long, short = (
        (1.5 * radius, stroke) if kind == "bar" else (radius, radius * rng.uniform(0.3, 1))
    )
    lobes, depth, pitch = int(rng.integers(2, 8)), rng.uniform(0.05, 0.3), rng.uniform(20, 60)

    def outline(x: Array, y: Array) -> Array:
        u, v = cos * x + sin * y, cos * y - sin * x
        if kind in ("box", "bar", "lattice"):
            inside = np.minimum(long - np.abs(u), short - np.abs(v))
            if kind == "lattice":
                to_strut = np.minimum(np.abs(u % pitch - pitch / 2), np.abs(v % pitch - pitch / 2))
                inside = np.minimum(inside, stroke - to_strut)
            return inside
        inside = short - np.sqrt((u * (short / long)) ** 2 + v * v)
        if kind == "ring":
            return np.minimum(inside, 2 * stroke - inside)
        if kind == "star":
            return inside - depth * short * (1 + np.sin(lobes * np.arctan2(v, u)))
        return inside

    extent = (abs(cos) * long + abs(sin) * short + 2, abs(sin) * long + abs(cos) * short + 2)
    return outline, extent


def _paint(rng: Generator) -> Paint:
    """A texture, turned, zoomed, recoloured and shaded. Some are almost plain, as walls are."""
    texture = textures()[rng.integers(len(textures()))]
    angle = rng.uniform(0, 2 * np.pi)
    step = 2 * rng.uniform(0.6, 1.3)
    cos, sin = float(step * np.cos(angle)), float(step * np.sin(angle))
    start_u, start_v = rng.uniform(-1, 1, 2).tolist()
    contrast = rng.uniform(0.03, 0.3) if rng.random() < 0.35 else rng.uniform(0.5, 1.3)
    mixing = contrast * (np.eye(3)[rng.permutation(3)] * rng.uniform(0.7, 1.2, (3, 1)))
    colour = rng.uniform(0.05, 0.85) + rng.uniform(-0.5, 0.5, 3) * rng.random() ** 1.5
    light_x, light_y = rng.normal(0, 0.0015, 2).tolist()
    recolour, base = mixing.astype(np.float32), colour.clip(0.03, 0.95).astype(np.float32)

    def paint(x: Array, y: Array) -> Array:
        u = (cos * x + sin * y) / texture.shape[-1] + start_u
        v = (cos * y - sin * x) / texture.shape[-2] + start_v
        grid = torch.from_numpy(np.stack([u, v], axis=-1))[None]
        sampled = F.grid_sample(texture, grid, padding_mode="reflection", align_corners=False)
        colours = np.tensordot(recolour, sampled[0].numpy(), 1) + base[:, None, None]
        return colours * (1 + light_x * x + light_y * y)

    return paint


def _render(
    surfaces: list[_Surface], height: int, width: int, view: int
) -> tuple[Array, Array, NDArray[np.int32]]:
    """The left (0) or right (1) view, its disparity and each pixel's surface."""
    image = np.zeros((3, height, width), np.float32)
    nearest = np.full((height, width), -np.inf, np.float32)
    owner = np.zeros((height, width), np.int32)
    for index, surface in enumerate(surfaces):
        (slope_x, slope_y), (extent_x, extent_y) = surface.slope, surface.extent
        centre_x, centre_y = surface.centre[0] - view * surface.disparity, surface.centre[1]
        extent_x += abs(slope_x) * extent_x + abs(slope_y) * extent_y
        rows, columns = _span(centre_y, extent_y, height), _span(centre_x, extent_x, width)
        x, y = np.meshgrid(
            np.arange(columns.start, columns.stop, dtype=np.float32) - centre_x,
            np.arange(rows.start, rows.stop, dtype=np.float32) - centre_y,
        )
        if x.size == 0:
            continue
        x = (x + view * slope_y * y) / (1 - view * slope_x)
        disparity = surface.disparity + slope_x * x + slope_y * y
        cover = (disparity > nearest[rows, columns]).astype(np.float32)
        if surface.outline:
            cover *= (surface.outline(x, y) / 1.3 + 0.5).clip(0, 1)
        image[:, rows, columns] += cover * (surface.paint(x, y) - image[:, rows, columns])
        np.copyto(nearest[rows, columns], disparity, where=cover > 0.5)
        np.copyto(owner[rows, columns], index, where=cover > 0.5)
    return image, nearest, owner


def _span(centre: float, extent: float, length: int) -> slice:
    start = min(max(int(centre - extent), 0), length)
    return slice(start, min(max(int(centre + extent) + 1, start), length))
