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
    layer_gradients,
    partial_layer_gradients,
    project_backward,
    split_pixels,
)
from stereo_accel.kernels.restoration.naf import backward_kernels as kernels
from stereo_accel.kernels.restoration.naf.chain import FLOAT, Chain, Saved, Window
from stereo_accel.kernels.restoration.naf.folding import Folded, fold_tables, unfold
from stereo_accel.kernels.restoration.naf.pooling import through_image_gains, window_mean
from stereo_accel.kernels.restoration.naf.weights import BLOCK, CHANNEL_GAIN, EPS, SCAM, by_kind
from stereo_accel.kernels.runtime.card import card_of
from stereo_accel.kernels.runtime.launch import cdiv
from stereo_accel.kernels.runtime.recording import recorded

# Partial sums may wait in this many bytes, or in 1/32 of what the forward pass kept.
PARTIAL_BYTES = 32 << 20
# The layers whose gradients are sums over pixels. A SCAM's two are each view's own.
BLOCK_LAYERS, SCAM_LAYERS = CHANNEL_GAIN, 2


def backward(
    grad: Tensor,
    d_queries: list[Tensor],
    x: Tensor,
    stacks: list[Tensor],
    tables: list[Tensor],
    gains: Tensor | None,
    window: Window,
    dtype: torch.dtype,
    d_x: Tensor,
    d_tables: list[Tensor],
) -> None:
    """Fill `d_x` and `d_tables`."""
    narrowed = None if grad.dtype == dtype else grad.to(dtype)
    # Local pooling calls on PyTorch, so it cannot be replayed.
    run = _run_stages if window else _replay_stages
    d_layers, *of_blocks = run(
        grad, narrowed, d_queries, x, stacks, tables, gains, window, dtype, d_x
    )
    (blocks, fusions), (d_blocks, d_fusions) = by_kind(tables), by_kind(d_tables)
    if blocks and d_blocks:
        d_taps, d_channel_gain, d_image_gains = of_blocks
        if not window:
            torch.bmm(d_image_gains.mT, Saved(*stacks).image_means, out=d_channel_gain[:, :-1])
            torch.sum(d_image_gains, 1, out=d_channel_gain[:, -1])
        unfold(BLOCK, blocks, d_layers, gains, d_blocks, d_channel_gain, d_taps)
    if fusions and d_fusions:
        unfold(SCAM, fusions, d_layers[:, :, -SCAM_LAYERS:], gains, d_fusions)


def _run_stages(
    grad: Tensor,
    narrowed: Tensor | None,
    d_queries: list[Tensor],
    x: Tensor,
    stacks: list[Tensor],
    tables: list[Tensor],
    gains: Tensor | None,
    window: Window,
    dtype: torch.dtype,
    d_x: Tensor,
) -> list[Tensor]:
    """Returns the folded layers' gradients and, if there are NAFBlocks, their three others."""
    stages = _Stages(x, window, dtype, narrowed)
    return stages.run(*fold_tables(tables, dtype), Saved(*stacks), gains, grad, d_queries, d_x)


_replay_stages = recorded(_run_stages)


class _Totals:
    """A total for each block, from partial sums that wait until `group` blocks have theirs."""

    def __init__(
        self, chain: Chain, depth: int, group: int, shape: Sequence[int], gains: Tensor | None
    ) -> None:
        self.totals = chain.new(depth, *shape[1:], dtype=FLOAT)
        self._waiting = chain.new(group, *shape, dtype=FLOAT)
        self._group, self._gains, self._slots = group, gains, self._waiting.unbind()

    def slot(self, index: int) -> Tensor:
        return self._slots[index % self._group]

    def finish(self, index: int) -> None:
        """Blocks finish from the last to the first."""
        if index % self._group == 0:
            some = slice(index, index + self._group)
            totals, gains = self.totals[some], None if self._gains is None else self._gains[some]
            kernels.add_runs(self._waiting[: totals.shape[0]], totals, gains)


class _Stages(Chain):
    def __init__(
        self, x: Tensor, window: Window, dtype: torch.dtype, narrowed: Tensor | None
    ) -> None:
        """`narrowed` is the chain's gradient in `dtype`, if it came in another."""
        super().__init__(x, window, dtype)
        self.narrowed = narrowed

    def run(
        self,
        blocks: list[Folded],
        fusions: list[Folded],
        stacks: Saved,
        gains: Tensor | None,
        grad: Tensor,
        d_queries: Sequence[Tensor],
        d_x: Tensor,
    ) -> list[Tensor]:
        depth = max(len(blocks), len(fusions))
        saved, d_outside = stacks.by_block(depth), [d.unbind() for d in d_queries]
        factors = (None,) * depth if gains is None else gains.unbind()
        layers, taps = self._prepare(depth, bool(blocks), bool(fusions), gains)
        between = [self.new_stream() for _ in range(min(depth - 1, 2))]

        stream = Stream(grad)
        for index in reversed(range(depth)):
            kept, gain, entering = saved[index], factors[index], stream
            x = saved[index - 1].outputs if index else self.x
            d_input = between[(index - 1) % 2] if index else Stream(d_x)
            pairs: list[tuple[Tensor, Tensor]] = []
            if fusions:
                mixed, stream = (kept.mixed, self.d_mixed) if blocks else (x, d_input)
                outside = [d[index] for d in d_outside]
                pairs = self._fuse(fusions[index], mixed, kept, entering, outside, stream, gain)
            if blocks:
                pairs = self._mix(index, blocks[index], x, kept, stream, taps, gain) + pairs
            grads, inputs = zip(*pairs, strict=True)
            partial_layer_gradients(grads, inputs, layers.slot(index), self.precision, gain)
            layers.finish(index)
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
        of_blocks = [taps.totals, self.d_channel_gain, self.d_image_gains] if blocks else []
        return [layers.totals, *of_blocks]

    def _for_products(self, grad: Stream) -> Any:
        return grad.high if grad.high.dtype == self.dtype else self.narrowed

    def _prepare(
        self, depth: int, blocks: bool, fusions: bool, gains: Tensor | None
    ) -> tuple[_Totals, Any]:
        """Make the room that every block uses in turn; returns that of the layers and the taps."""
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
            self.d_gated, *self.factors = self.new(7, *self.shape).unbind()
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
        taps = torch.Size((self.gate.backward_strips * blocks, 10, 2 * channels))
        budget = max(PARTIAL_BYTES, 5 * depth * self.x.numel() * self.dtype.itemsize // 32)
        group = min(max(1, budget // (4 * (layers.numel() + taps.numel()))), depth)
        return _Totals(self, depth, group, layers, gains), blocks and _Totals(
            self, depth, group, taps, gains
        )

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
            matrices=fusion.matrices,
            average=kept.averages,
            d_average=self.d_average,
            delta=self.delta,
            gain=gain,
            half=self.batch // 2 * self.height * self.width,
            C=self.channels,
            GROUP=self.group,
            PRECISION=self.precision,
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
        taps: _Totals,
        gain: Tensor | None,
    ) -> list[tuple[Tensor, Tensor]]:
        """Back through a NAFBlock as far as its first layer. Returns what `_fuse` does."""
        normal1, attended, normal2, hidden, d_first, d_second = self.factors
        factor, length = kept.image_gains, self.height * self.width
        if self.window:
            matrix, bias = block.matrices[CHANNEL_GAIN], block.biases[CHANNEL_GAIN]
            pooled = self._pool_locally(kept.gated, gain).flatten(0, 2)
            factor = torch.addmm(bias.to(self.dtype), pooled, matrix.T)
        kernels.mix_backward(
            x=x,
            gated=kept.gated,
            attention=factor,
            matrices=block.matrices,
            biases=block.biases,
            grad=grad.high,
            grad_low=grad.low,
            d_y=self.d_y.high,
            d_y_low=self.d_y.low,
            d_gated=self.d_gated,
            d_attention=self.d_attention,
            expanded=self.expanded,
            normal1_out=normal1,
            attended_out=attended,
            normal2_out=normal2,
            hidden_out=hidden,
            d_first_out=d_first,
            d_second_out=d_second,
            gain=gain,
            images=self.batch,
            length=length,
            C=self.channels,
            GROUP=self.group,
            GLOBAL=not self.window,
            BLOCK=self.mix_pixels,
            PRECISION=self.precision,
        )
        if self.window:
            d_layer = self.d_channel_gain[index : index + 1]
            layer_gradients([self.d_attention], [pooled], d_layer, self.precision, gain)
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
            block.taps,
            self.d_gated,
            self.d_halves,
            taps.slot(index),
            None if self.window else self.d_shared,
            gain,
        )
        taps.finish(index)
        grads = (*self.d_halves, d_first, d_second, self.d_y.high, self._for_products(grad))
        inputs = (normal1, normal1, normal2, normal2, attended, hidden)
        return list(zip(grads, inputs, strict=True))

    def _pool_locally(self, x: Tensor, gain: Tensor | None, transposed: bool = False) -> Tensor:
        for dim, size in enumerate(self.window or (), 1):
            x = window_mean(x, dim, size, self.precision, transposed=transposed, gain=gain)
        return x
