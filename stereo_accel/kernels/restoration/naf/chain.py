"""Launches the forward pass of a chain of NAFBlocks and SCAMs, on `[B, H, W, C]` tensors.

A block and its SCAM are four kernels. Inference holds four and a half feature maps at a time.
Training keeps five half-precision tensors of each block, and the backward pass recomputes the rest.
"""

from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stereo_accel.kernels.pointwise.kernels import Stream, project
from stereo_accel.kernels.restoration.depthwise_gate.kernels import Gate
from stereo_accel.kernels.restoration.naf import kernels
from stereo_accel.kernels.restoration.naf.folding import Folded, channel_group, fold
from stereo_accel.kernels.restoration.naf.pooling import through_image_gains, window_mean
from stereo_accel.kernels.restoration.naf.weights import (
    BLOCK,
    EPS,
    QUERY,
    SCAM,
    Parameters,
    by_kind,
)
from stereo_accel.kernels.runtime.precision import dot_precision
from stereo_accel.kernels.runtime.recording import recorded

# Inference folds about this many weights at a time, so a deep model never has a whole copy.
FOLDED_AT_ONCE = 3 << 19
FLOAT = torch.float32

Window = tuple[int, ...] | None


class Saved(NamedTuple):
    """What is kept of each block: as stacks with an entry for each, or as one block's entries."""

    query_left: Any = None
    query_right: Any = None
    outputs: Any = None  # of every block but the last
    gated: Any = None
    mixed: Any = None  # between a NAFBlock and its SCAM
    averages: Any = None
    logsumexp: Any = None
    image_means: Any = None  # with global pooling
    image_gains: Any = None

    def by_block(self, depth: int) -> list["Saved"]:
        """None stands for what a stack does not have."""
        stacks = [() if stack is None else stack.unbind() for stack in self]
        padded = ((*stack, *repeat(None, depth - len(stack))) for stack in stacks)
        return [Saved(*entries) for entries in zip(*padded, strict=True)]


class Buffers(NamedTuple):
    """Where the stages work. Several of these may be the same memory."""

    out: Tensor
    stream: Any  # between the stages
    low: Any  # its further bits
    mixed_low: Any
    expanded: Any  # two maps; once the gate has read them, the first holds the column means
    gated: Any  # `mix` then writes its result over them
    queries: Any  # if they are needed and not saved
    key_scales: Any  # in place of the queries


class Chain:
    """What both passes know about their input."""

    def __init__(self, x: Tensor, window: Window, dtype: torch.dtype) -> None:
        self.x, self.window, self.dtype, self.shape = x, window, dtype, tuple(x.shape)
        self.batch, self.height, self.width, self.channels = self.shape
        self.precision = dot_precision(dtype, convolution=True)
        self.group = channel_group(self.channels, dtype)
        self.constants = {"C": self.channels, "GROUP": self.group, "PRECISION": self.precision}
        self.gate = Gate(x, self.channels)

    def new(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.x.new_empty(shape or self.shape, dtype=dtype or self.dtype)

    def new_stream(self) -> Stream:
        return Stream.extending(self.new())


def forward(
    x: Tensor,
    out: Tensor,
    parameters: Parameters,
    window: Window,
    dtype: torch.dtype,
    gains: Tensor | None = None,
    stacks: Sequence[Tensor] = (),
    tables: Sequence[Tensor] = (),
    overwrite: bool = False,
) -> None:
    """Fill `out` and `stacks`. Training brings its `tables`. With `overwrite`, `out` may be `x`."""
    depth, training = parameters.depth, bool(tables)
    buffers = _allocate(x, out, parameters, dtype, training, bool(stacks), gains, overwrite)
    step = depth if training else max(1, FOLDED_AT_ONCE // (11 * x.shape[3] ** 2))
    for first in range(0, depth, step):
        stop = min(first + step, depth)
        some = list(tables) or parameters.tables(first, stop)
        _run_stages(x, some, list(stacks), gains, first, stop, depth, window, dtype, *buffers)


def _allocate(
    x: Tensor,
    out: Tensor,
    parameters: Parameters,
    dtype: torch.dtype,
    training: bool,
    saves_queries: bool,
    gains: Tensor | None,
    overwrite: bool,
) -> Buffers:
    """Shared memory is handed out as separate views, so that a recording can tell them apart."""
    shape, depth = x.shape, parameters.depth
    staged = parameters.blocks and parameters.fusions
    stream = low = mixed_low = expanded = gated = queries = key_scales = None
    if depth > 1 and not training:
        spare = [t for t in ((out, x) if overwrite else (out,)) if t.dtype == dtype]
        stream = spare[0].view(shape) if spare else x.new_empty(shape, dtype=dtype)
    if (depth > 1 or staged) and dtype != FLOAT:
        low = x.new_empty(shape, dtype=torch.int8)
        # They are updated in place, unless those from before the block are needed again.
        mixed_low = low.view(shape) if gains is None else torch.empty_like(low)
    if staged and not training and out is not x and out.element_size() == 2 * dtype.itemsize:
        expanded = out.view(dtype).view(2, *shape)  # autocast's result is written last of all
    elif parameters.blocks:
        expanded = x.new_empty((2, *shape), dtype=dtype)
    if parameters.blocks and not training:
        gated = x.new_empty(shape, dtype=dtype)
    # Three TF32 products need the queries in memory, as they would not fit in registers.
    if staged and not saves_queries and dot_precision(dtype, convolution=True) != "tf32x3":
        key_scales = x.new_empty(shape[:3], dtype=FLOAT)
    elif parameters.fusions and not saves_queries:
        queries = x.new_empty(shape, dtype=dtype)
    out = out.view(shape) if out is x else out
    return Buffers(out, stream, low, mixed_low, expanded, gated, queries, key_scales)


@recorded
def _run_stages(
    x: Tensor,
    tables: list[Tensor],
    stacks: list[Tensor],
    gains: Tensor | None,
    first: int,
    stop: int,
    depth: int,
    window: Window,
    dtype: torch.dtype,
    *memory: Any,
) -> None:
    """The stages from `first` to `stop`. `tables` also have the block after those, if any."""
    buffers, saved = Buffers(*memory), Saved(*stacks).by_block(depth)
    of_blocks, of_fusions = by_kind(tables)
    blocks = fold(BLOCK, of_blocks, dtype)
    fusions = fold(SCAM, of_fusions, dtype, fold_keys=buffers.key_scales is not None)
    factors = (None,) * depth if gains is None else gains.unbind()
    stages = _Stages(x, window, dtype, buffers, pools_globally=bool(blocks) and not window)
    for place, index in enumerate(range(first, stop)):
        kept, gain, last = saved[index], factors[index], index == depth - 1
        before = Stream(x) if index == 0 else stages.stream_after(saved[index - 1])
        out = Stream(buffers.out) if last else stages.stream_after(kept)
        taps = of_blocks and of_blocks.depthwise(place)
        if blocks and (index == 0 or not fusions):  # otherwise the SCAM before has done this
            stages.project(before.high, *blocks[place], buffers.expanded)
        if not fusions:
            stages.block(blocks[place], taps, None, before, out, kept, None)
        elif not blocks:
            stages.queries_from(before.high, fusions[place], kept)
            stages.scam(fusions[place], None, before, before, out, kept, None)
        else:
            mixed = Stream(_kept_or(kept.mixed, buffers.gated), buffers.mixed_low)
            stages.block(blocks[place], taps, fusions[place], before, mixed, kept, gain)
            following = None if last else blocks[place + 1]
            stages.scam(fusions[place], following, before, mixed, out, kept, gain)


class _Stages(Chain):
    def __init__(
        self, x: Tensor, window: Window, dtype: torch.dtype, buffers: Buffers, pools_globally: bool
    ) -> None:
        super().__init__(x, window, dtype)
        self.buffers, self.sums = buffers, None
        if pools_globally:
            self.sums = self.new(self.batch, self.gate.image_strips, self.channels, dtype=FLOAT)
            self.image_gains = self.new(self.batch, self.channels, dtype=FLOAT)

    def stream_after(self, kept: Saved) -> Stream:
        return Stream(_kept_or(kept.outputs, self.buffers.stream), self.buffers.low)

    def project(self, x: Tensor, matrices: Tensor, biases: Tensor, planes: Tensor) -> None:
        project(x, EPS, self.precision, (matrices, biases), planes, group=self.group)

    def queries_from(self, x: Tensor, fusion: Folded, kept: Saved) -> None:
        views = zip(x.chunk(2), self._queries(kept), strict=True)
        for layer, (pixels, query) in enumerate(views, QUERY):
            self.project(pixels, fusion.matrices[layer], fusion.biases[layer], query[None])

    def _queries(self, kept: Saved) -> Any:
        if self.buffers.queries is not None:
            return self.buffers.queries.chunk(2)
        return None if kept.query_left is None else kept[:2]

    def _pool(self, block: Folded, gated: Tensor, kept: Saved, gain: Tensor | None) -> Tensor:
        """Channel attention, from the means down each column or else from each image's mean."""
        if self.window:
            return window_mean(
                gated, 1, self.window[0], self.precision,
                layers=block, group=self.group, gain=gain, out=self.buffers.expanded,
            )  # fmt: skip
        image_gains = _kept_or(kept.image_gains, self.image_gains)
        through_image_gains(
            parts=self.sums,
            matrices=block.matrices,
            biases=block.biases,
            totals=kept.image_means,
            out=image_gains,
            gain=gain,
            images=self.batch,
            count=self.gate.image_strips,
            share=1 / (self.height * self.width),
            C=self.channels,
        )
        return image_gains

    def block(
        self,
        block: Folded,
        taps: tuple[Tensor, Tensor],
        fusion: Folded | None,
        x: Stream,
        out: Stream,
        kept: Saved,
        gain: Tensor | None,
    ) -> None:
        """A NAFBlock after its first layer, and the start of the SCAM `fusion`."""
        views, window = 1 + bool(fusion), self.window
        gated = _kept_or(kept.gated, self.buffers.gated)
        self.gate.forward(self.buffers.expanded.unbind(), taps, gated, self.sums, gain)
        pooled = self._pool(block, gated, kept, gain)
        kernels.mix(
            x=x,
            gated=gated,
            image_gains=None if window else pooled,
            column_means=pooled if window else None,
            layers=block,
            out=out,
            fusion=fusion,
            queries=self._queries(kept),
            key_scales=self.buffers.key_scales,
            gain=gain,
            lines=self.batch // views * (self.height if window else 1),
            length=self.width * (1 if window else self.height),
            height=self.height,
            tall=min(window[0], self.height) if window else 0,
            wide=min(window[1], self.width) if window else 0,
            VIEWS=views,
            **self.constants,
        )

    def scam(
        self,
        fusion: Folded,
        following: Folded | None,
        before: Stream,
        x: Stream,
        out: Stream,
        kept: Saved,
        gain: Tensor | None,
    ) -> None:
        """The rest of a SCAM, and the first layer of the `following` NAFBlock."""
        folded_keys = self.buffers.key_scales is not None  # the scores then contain convolutions
        kernels.fuse_views(
            x=x,
            queries=self._queries(kept),
            key_scales=self.buffers.key_scales,
            layers=fusion,
            gain=gain,
            before=None if gain is None else before,
            out=out,
            average_out=kept.averages,
            logsumexp=kept.logsumexp,
            following=following,
            expanded=following and self.buffers.expanded,
            lines=self.batch // 2 * self.height,
            length=self.width,
            SCORE_PRECISION=dot_precision(self.dtype, convolution=folded_keys),
            **self.constants,
        )


def _kept_or(kept: Tensor | None, otherwise: Tensor) -> Tensor:
    return otherwise if kept is None else kept
