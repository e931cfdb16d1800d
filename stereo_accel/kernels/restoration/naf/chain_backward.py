"""Launches the backward pass of a chain of NAFBlocks and SCAMs, on `[B, H, W, C]` tensors.

The pass is linear, so each block runs unscaled, and stochastic depth's gain is applied to what
leaves it. Parameters' gradients are left as partial sums, to be added up for many blocks at once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stereo_accel.kernels.attention import passes as attention
from stereo_accel.kernels.pointwise.kernels import (
    SHORTEST_RUN,
    Stream,
    partial_layer_gradients,
    project_backward,
    split_pixels,
)
from stereo_accel.kernels.restoration.naf import backward_kernels as kernels
from stereo_accel.kernels.restoration.naf.chain import FLOAT, Chain, Saved, Window
from stereo_accel.kernels.restoration.naf.folding import Folded, fold, unfold
from stereo_accel.kernels.restoration.naf.pooling import through_image_gains, window_mean
from stereo_accel.kernels.restoration.naf.weights import BLOCK, CHANNEL_GAIN, EPS, SCAM, by_kind
from stereo_accel.kernels.runtime.card import card_of
from stereo_accel.kernels.runtime.launch import cdiv
from stereo_accel.kernels.runtime.recording import recorded

# Partial sums may wait in this many bytes, or in 1/32 of what the forward pass kept.
PARTIAL_BYTES = 32 << 20
# The layers whose gradients are sums over pixels. A SCAM's two are each view's own.
BLOCK_LAYERS, SCAM_LAYERS = CHANNEL_GAIN, 2


@recorded
def backward(
    grad: Tensor,
    d_queries: list[Tensor],
    x: Tensor,
    stacks: list[Tensor],
    tables: list[Tensor],
    gains: Tensor | None,
    window: Window,
    dtype: torch.dtype,
) -> list[Tensor]:
    """The gradients of `x` and of the `tables`."""
    (blocks, fusions), saved = by_kind(tables), Saved(*stacks)
    stages = _Stages(x, window, dtype, blocks, fusions, gains)
    gradients, d_layers = [stages.run(saved, grad, d_queries)], stages.d_layers.totals
    if blocks:
        d_channel_gain, d_image_gains = stages.d_channel_gain, stages.d_image_gains
        if not window:
            torch.bmm(d_image_gains.mT, saved.image_means, out=d_channel_gain[:, :-1])
            torch.sum(d_image_gains, 1, out=d_channel_gain[:, -1])
        gradients += unfold(BLOCK, blocks, gains, d_layers, (d_channel_gain, stages.d_taps.totals))
    if fusions:
        gradients += unfold(SCAM, fusions, gains, d_layers[:, :, -SCAM_LAYERS:])
    return gradients


class _Totals:
    """A total for each block, from partial sums that wait until `group` blocks have theirs."""

    def __init__(self, chain: Chain, depth: int, group: int, shape: Sequence[int]) -> None:
        self.totals = chain.new(depth, *shape[1:], dtype=FLOAT)
        self._waiting = chain.new(group, *shape, dtype=FLOAT)
        self._group, self._slots = group, self._waiting.unbind()

    def slot(self, index: int) -> Tensor:
        return self._slots[index % self._group]

    def finish(self, index: int) -> None:
        """Blocks finish from the last to the first."""
        if index % self._group == 0:
            totals = self.totals[index : index + self._group]
            torch.sum(self._waiting[: len(totals)], 1, out=totals)


class _Stages(Chain):
    def __init__(
        self,
        x: Tensor,
        window: Window,
        dtype: torch.dtype,
        blocks: Any,
        fusions: Any,
        gains: Tensor | None,
    ) -> None:
        super().__init__(x, window, dtype)
        self.blocks, self.fusions = fold(BLOCK, blocks, dtype), fold(SCAM, fusions, dtype)
        self.block_tables, self.depth = blocks, max(len(self.blocks), len(self.fusions))
        self.gains = (None,) * self.depth if gains is None else gains.unbind()
        self._allocate(self.depth, bool(blocks), bool(fusions))

    def run(self, stacks: Saved, grad: Tensor, d_queries: Sequence[Tensor]) -> Tensor:
        """The gradient of `x`. Those of the parameters are left in this object."""
        blocks, fusions, depth = self.blocks, self.fusions, self.depth
        saved, d_outside = stacks.by_block(depth), [d.unbind() for d in d_queries]
        between = [self.new_stream() for _ in range(min(depth - 1, 2))]
        stream, d_x = Stream(grad), self.new(dtype=self.x.dtype)
        self.cast_grad = grad.to(self.dtype)
        for index in reversed(range(depth)):
            kept, gain, entering = saved[index], self.gains[index], stream
            x = saved[index - 1].outputs if index else self.x
            d_input = between[(index - 1) % 2] if index else Stream(d_x)
            pairs: list[tuple[Tensor, Tensor]] = []
            if fusions:
                mixed, stream = (kept.mixed, self.d_mixed) if blocks else (x, d_input)
                outside = [d[index] for d in d_outside]
                pairs = self._fuse(fusions[index], mixed, kept, entering, outside, stream, gain)
            if blocks:
                pairs = self._mix(index, blocks[index], x, kept, stream, gain) + pairs
            grads, inputs = zip(*pairs, strict=True)
            partial_layer_gradients(grads, inputs, self.d_layers.slot(index), self.precision, gain)
            self.d_layers.finish(index)
            if blocks:
                project_backward(
                    x,
                    blocks[index].matrices,
                    self.d_expanded,
                    self.d_y,
                    d_input,
                    EPS,
                    self.precision,
                    group=self.group,
                    gain=gain,
                    d_block=None if gain is None else entering,
                )
            stream = d_input
        return d_x

    def _for_products(self, grad: Stream) -> Tensor:
        """Only the chain's own gradient can come in a wider dtype."""
        return grad.high if grad.high.dtype == self.dtype else self.cast_grad

    def _allocate(self, depth: int, blocks: bool, fusions: bool) -> None:
        """The buffers that every block uses in turn."""
        batch, height, width, channels = self.shape
        if fusions:
            self.d_average, self.d_value = self.new(), self.new()
            self.d_query, self.normal = self.new(1, *self.shape), self.new()
            self.delta = self.new(batch, height, width, dtype=FLOAT)
            fields = (self.d_average, self.delta, self.d_query[0], self.d_value)
            self.views = list(zip(*(field.chunk(2) for field in fields), strict=True))
        if blocks:
            self.mix_pixels = kernels.mix_pixels(channels, self.dtype, card_of(self.x.device).arch)
            self.d_y = self.new_stream()
            self.d_gated, self.operands = self.new(), self.new(6, *self.shape).unbind()
            self.expanded, self.d_expanded = self.new(2, *self.shape), self.new(2, *self.shape)
            self.halves, self.d_halves = self.expanded.unbind(), self.d_expanded.unbind()
            self.d_channel_gain = self.new(depth, channels + 1, channels, dtype=FLOAT)
            self.d_image_gains = self.new(depth, batch, channels, dtype=FLOAT)
            if self.window:
                self.d_attention = self.new(batch * height * width, channels)
            else:
                tiles = cdiv(height * width, self.mix_pixels)
                self.d_attention = self.new(batch, tiles, channels, dtype=FLOAT)
                self.d_shared = self.new(batch, channels, dtype=FLOAT)
        if blocks and fusions:
            self.d_mixed = self.new_stream()

        views, count = 1 + fusions, blocks * BLOCK_LAYERS + fusions * SCAM_LAYERS
        pixels = batch // views * height * width
        runs, _ = split_pixels(pixels, SHORTEST_RUN, views * count, self.x.device)
        layers = torch.Size((runs, views, count, channels + 1, channels))
        taps = torch.Size((self.gate.backward_strips * blocks, 20 * channels))
        budget = max(PARTIAL_BYTES, 5 * depth * self.x.numel() * self.dtype.itemsize // 32)
        group = min(max(1, budget // (4 * (layers.numel() + taps.numel()))), depth)
        self.d_layers, self.d_taps = (_Totals(self, depth, group, each) for each in (layers, taps))

    def _fuse(
        self,
        fusion: Folded,
        x: Tensor,
        kept: Saved,
        grad: Stream,
        d_outside: list[Tensor],
        d_x: Stream,
        gain: Tensor | None,
    ) -> list[tuple[Tensor, Tensor]]:
        """Back through a SCAM. Returns its layers' results' gradients, each with their input."""
        kernels.value_backward(
            grad=grad.high,
            layers=fusion,
            average=kept.averages,
            d_average=self.d_average,
            delta=self.delta,
            gain=gain,
            half=self.batch // 2 * self.height * self.width,
            **self.constants,
        )
        left, right = (
            attention.Side(query, value, scratch[0], logsumexp, *scratch[1:])
            for query, value, logsumexp, scratch in zip(
                kept[:2], x.chunk(2), kept.logsumexp.chunk(2), self.views, strict=True
            )
        )
        attention.backward(left, right, attention.Pattern(self.channels**-0.5), gain)
        project_backward(
            x,
            fusion.matrices,
            self.d_query,
            grad,
            d_x,
            EPS,
            self.precision,
            group=self.group,
            views=2,
            normal=self.normal,
            d_direct=self.d_value,
            d_outside=d_outside,
            gain=gain,
        )
        return [(self.d_query, self.normal), (self._for_products(grad), kept.averages)]

    def _mix(
        self,
        index: int,
        block: Folded,
        x: Tensor,
        kept: Saved,
        grad: Stream,
        gain: Tensor | None,
    ) -> list[tuple[Tensor, Tensor]]:
        """Back through a NAFBlock as far as its first layer. Returns what `_fuse` does."""
        normal1, attended, normal2, hidden, d_first, d_second = self.operands
        factor, length = kept.image_gains, self.height * self.width
        if self.window:
            matrix, bias = block.matrices[CHANNEL_GAIN], block.biases[CHANNEL_GAIN]
            pooled = self._pool_locally(kept.gated, gain).flatten(0, 2)
            factor = torch.addmm(bias.to(self.dtype), pooled, matrix.T)
        kernels.mix_backward(
            x=x,
            gated=kept.gated,
            attention=factor,
            layers=block,
            grad=grad,
            d_y=self.d_y,
            d_gated=self.d_gated,
            d_attention=self.d_attention,
            expanded=self.expanded,
            operands=self.operands,
            gain=gain,
            images=self.batch,
            length=length,
            GLOBAL=not self.window,
            BLOCK=self.mix_pixels,
            **self.constants,
        )
        if self.window:
            runs, _ = split_pixels(len(pooled), SHORTEST_RUN, 1, x.device)
            sums = self.new(runs, 1, 1, self.channels + 1, self.channels, dtype=FLOAT)
            partial_layer_gradients([self.d_attention], [pooled], sums, self.precision, gain)
            torch.sum(sums, (0, 1, 2), out=self.d_channel_gain[index])
            d_pooled = (self.d_attention @ matrix).view(self.shape)
            self.d_gated += self._pool_locally(d_pooled, gain, transposed=True)
        else:
            through_image_gains(
                parts=self.d_attention,
                matrices=block.matrices,
                biases=None,
                totals=self.d_image_gains[index],
                out=self.d_shared,
                gain=gain,
                images=self.batch,
                count=self.d_attention.shape[1],
                share=1 / length,
                C=self.channels,
            )
        self.gate.backward(
            self.halves,
            self.block_tables.depthwise(index),
            self.d_gated,
            self.d_halves,
            self.d_taps.slot(index),
            None if self.window else self.d_shared,
            gain,
        )
        self.d_taps.finish(index)
        grads = (*self.d_halves, d_first, d_second, self.d_y.high, self._for_products(grad))
        inputs = (normal1, normal1, normal2, normal2, attended, hidden)
        return list(zip(grads, inputs, strict=True))

    def _pool_locally(self, x: Tensor, gain: Tensor | None, transposed: bool = False) -> Tensor:
        for dim, size in enumerate(self.window or (), 1):
            x = window_mean(x, dim, size, self.precision, transposed=transposed, gain=gain)
        return x
