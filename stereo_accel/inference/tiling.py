"""Splits a batch that does not fit in memory into overlapping tiles."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

GIB = 1 << 30
# A process should stay within 4 GiB. Python, PyTorch and the allocator's cache take the rest.
_HOST_BYTES, _MIN_HOST_BYTES = 11 * GIB // 4, GIB // 2
_GPU_FRACTION = 0.8
# On the CPU, and inside oneDNN, cuDNN and cuBLAS, a failed allocation is a plain `RuntimeError`.
_OUT_OF_MEMORY = (
    "allocate memory|not enough memory|out of memory|bad_alloc|ALLOC_FAILED"
    "|^could not (create|execute) a primitive$"
)

Item = TypeVar("Item")


class Footprint(NamedTuple):
    """How much memory and context a model needs.

    Attributes:
        bytes_per_pixel: Peak memory for each pixel of one view.
        overlap: The rows of context that a tile needs above and below.
        multiple: Tiles start at multiples of this, so that strided layers see the same grid.
        column_overlap: The columns of context on each side, or None to keep rows whole.
        pads_top: Whether the model pads on top, so that its grid starts from the bottom row.
    """

    bytes_per_pixel: float
    overlap: int
    multiple: int = 32
    column_overlap: int | None = None
    pads_top: bool = False


class Span(NamedTuple):
    """On one axis: `read` is cut from the input, and `keep` of its result is stored at `write`."""

    read: slice
    keep: slice
    write: slice


class Tile(NamedTuple):
    items: slice
    rows: Span
    columns: Span

    def read(self, views: Tensor) -> Tensor:
        return views[self.items, :, self.rows.read, self.columns.read]

    def keep(self, scale: float = 1) -> tuple[Any, ...]:
        return ..., _scaled(self.rows.keep, scale), _scaled(self.columns.keep, scale)

    def write(self, scale: float = 1) -> tuple[slice, slice]:
        return _scaled(self.rows.write, scale), _scaled(self.columns.write, scale)


def _scaled(span: slice, scale: float) -> slice:
    return slice(int(span.start * scale), int(span.stop * scale))


def split(length: int, limit: int, overlap: int, multiple: int, padding: int = 0) -> list[Span]:
    """Spans of about equal size, at most `limit` long, which is at least three overlaps.

    They start at a `multiple`, counted from `padding` before the first element.
    """
    if length <= limit:
        return [Span(*[slice(0, length)] * 3)]
    margin = math.ceil(overlap / multiple)
    # The first and last spans have a margin on one side only.
    inner = math.ceil(length / multiple) - 2 * margin
    count = math.ceil(inner / (limit // multiple - 2 * margin))
    cuts = [(margin + inner * index // count) * multiple - padding for index in range(1, count)]
    spans = []
    for start, stop in itertools.pairwise([0, *cuts, length]):
        first, last = max(start - margin * multiple, 0), min(stop + margin * multiple, length)
        spans.append(
            Span(slice(first, last), slice(start - first, stop - first), slice(start, stop))
        )
    return spans


def tiles(shape: Sequence[int], footprint: Footprint, budget: float) -> list[Tile]:
    """The tiles of a `[B, C, H, W]` batch that fit in `budget` bytes and repeat the least work."""
    batch, _, height, width = shape
    bytes_per_pixel, overlap, multiple, column_overlap, pads_top = footprint
    pixels, column_overlap = budget / bytes_per_pixel, column_overlap or width
    min_rows, min_columns = (
        3 * multiple * math.ceil(each / multiple) for each in (overlap, column_overlap)
    )

    def grid(rows: int) -> tuple[list[Span], list[Span]]:
        columns = max(int(pixels / min(rows, height)), min_columns)
        down = split(height, rows, overlap, multiple, -height % multiple * pads_top)
        return down, split(width, columns, column_overlap, multiple)

    def work(grid: tuple[list[Span], list[Span]]) -> int:
        return math.prod(sum(span.read.stop - span.read.start for span in axis) for axis in grid)

    tallest = max(min(int(pixels / min(width, min_columns)), height), min_rows)
    heights = [tallest] if height * width <= pixels else range(tallest, min_rows - 1, -multiple)
    together = max(int(pixels / (height * width)), 1)
    groups = [slice(first, first + together) for first in range(0, batch, together)]
    return [Tile(*each) for each in itertools.product(groups, *min(map(grid, heights), key=work))]


def memory_budget(device: torch.device, host_bytes: int = 0) -> int:
    """The bytes that a network may use now, if images already take `host_bytes` of RAM."""
    if device.type != "cuda":
        return max(_HOST_BYTES - host_bytes, _MIN_HOST_BYTES)
    free, total = torch.cuda.mem_get_info(device)
    index = torch.cuda.current_device() if device.index is None else device.index
    allowed = total * torch.cuda.get_per_process_memory_fraction(index)
    reachable = min(free + torch.cuda.memory_reserved(device), allowed)
    return int(_GPU_FRACTION * (reachable - torch.cuda.memory_allocated(device)))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(re.search(_OUT_OF_MEMORY, str(error)))
    )


def progress(items: Sequence[Item], unit: str = "tile") -> Iterable[Item]:
    """`items`, with a progress bar if there are several and this is a terminal."""
    return items if len(items) == 1 else tqdm(items, unit=unit, leave=False, disable=None)
