"""NAFSSR's body: stages of a NAFBlock and a SCAM, of which unedited neighbours run as one chain."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stereo_accel.kernels.attention.consistency import summed_consistency
from stereo_accel.kernels.restoration.naf import naf_chain
from stereo_accel.kernels.restoration.naf.reference import nothing_of
from stereo_accel.kernels.runtime.checks import check_alike, check_rank
from stereo_accel.kernels.runtime.values import readable
from stereo_accel.nn.naf import SCAM, NAFBlock, Queries, Window
from stereo_accel.nn.pairs import join_views, split_views
from stereo_accel.nn.stock import is_plain

Pair = tuple[Tensor, Tensor]


class Link(NamedTuple):
    """An unedited stage. `block` and `fusion` are its tensors, as `naf_chain` takes them."""

    block: Sequence[Tensor]
    fusion: Sequence[Tensor]
    window: Window
    drop_rate: float


class Stage(nn.Module):
    """`stage(left, right)`: a NAFBlock on each view, and then a SCAM across them."""

    def __init__(self, channels: int, pool_window: Window) -> None:
        super().__init__()
        self.blk, self.fusion = NAFBlock(channels, pool_window=pool_window), SCAM(channels)

    def forward(self, left: Tensor, right: Tensor, *, queries: list[Queries] | None = None) -> Pair:
        return call_on_views(self.fusion, self.blk(left), self.blk(right), queries)


class StochasticDepth(nn.Module):
    """In training, skips `module(left, right)` with chance `drop_rate`, and else scales its update.

    The draw stays on the device, and a skipped module's parameters get gradients of zero. So every
    step has the same launches and reaches every parameter, as CUDA graphs and DDP need.
    """

    def __init__(self, module: nn.Module, drop_rate: float) -> None:
        super().__init__()
        self.module, self.drop_rate = module, drop_rate

    def forward(self, left: Tensor, right: Tensor, *, queries: list[Queries] | None = None) -> Pair:
        if not (self.training and self.drop_rate):
            return call_on_views(self.module, left, right, queries)
        kept = _draw(1, self.drop_rate, left.device)
        if readable(kept) and not kept:
            nothing = nothing_of([left[:0], *self.module.parameters()]).to(left.dtype)
            return left + nothing, right + nothing
        own: list[Queries] = []
        new_left, new_right = call_on_views(
            self.module, left, right, None if queries is None else own
        )
        if queries is not None:
            queries += [each._replace(kept=kept) for each in own]
        gain = (kept / (1 - self.drop_rate)).to(new_left.dtype)
        return (
            torch.lerp(left.to(gain.dtype), new_left, gain),
            torch.lerp(right.to(gain.dtype), new_right, gain),
        )

    def extra_repr(self) -> str:
        return f"drop_rate={self.drop_rate}"


class Body(nn.Sequential):
    """`body(left, right)` runs its stages in turn. Their SCAMs' queries are added to `queries`."""

    def forward(  # type: ignore[override]
        self, left: Tensor, right: Tensor, *, queries: list[Queries] | None = None
    ) -> Pair:
        check_rank("BCHW", left=left, right=right)
        check_alike(left=left, right=right)
        return split_views(self.on_joined_views(join_views(left, right), queries), left)

    def on_joined_views(self, both: Tensor, queries: list[Queries] | None) -> Tensor:
        """`forward` on the result of `join_views`, which may be overwritten."""
        links: list[Link] = []  # unedited neighbours with the same settings
        for stage in self:
            link = _link(stage)
            if links and (link is None or link[2:] != links[0][2:]):
                both, links = _chain(links, both, queries), []
            if link is None:
                both = join_views(*call_on_views(stage, *split_views(both), queries))
            else:
                links.append(link)
        return _chain(links, both, queries) if links else both


def consistency_of(queries: Sequence[Queries], left: Tensor, right: Tensor) -> Tensor:
    """The stereo consistency loss on two images, summed over the SCAMs that gave `queries`."""
    losses = [summed_consistency(each[:2], left, right, each.depth, each.kept) for each in queries]
    return sum(losses[1:], losses[0]) if losses else left.new_zeros((), dtype=torch.float32)


def call_on_views(
    module: nn.Module, left: Tensor, right: Tensor, queries: list[Queries] | None
) -> Pair:
    """A layer that a user put in place of a SCAM has no queries, and is not asked for them."""
    if queries is not None and any(isinstance(layer, SCAM) for layer in module.modules()):
        return module(left, right, queries=queries)
    return module(left, right)


def _link(wrapper: Any) -> Link | None:
    if not (is_plain(wrapper, StochasticDepth) and is_plain(stage := wrapper.module, Stage)):
        return None
    block, scam = stage.blk, stage.fusion
    if not (is_plain(block, NAFBlock) and is_plain(scam, SCAM)):
        return None
    block_tensors, fusion_tensors = block.fused_tensors(), scam.fused_tensors()
    if block_tensors is None or fusion_tensors is None:
        return None
    rate = wrapper.drop_rate if wrapper.training else 0.0
    return Link(block_tensors, fusion_tensors, block.pool_window, rate)


def _chain(links: list[Link], both: Tensor, queries: list[Queries] | None) -> Tensor:
    _, _, window, drop_rate = links[0]
    kept = gains = None
    if drop_rate:
        kept = _draw(len(links), drop_rate, both.device)
        gains = kept.to(torch.promote_types(both.dtype, kept.dtype)) / (1 - drop_rate)
    both, pair = naf_chain(
        both,
        [link.block for link in links],
        [link.fusion for link in links],
        window=window,
        gains=gains,
        return_queries=queries is not None,
        overwrite=True,
    )
    if queries is not None:
        queries.append(Queries(pair[0], pair[1], len(links), kept))
    return both


def _draw(count: int, drop_rate: float, device: torch.device) -> Tensor:
    return (torch.rand(count, device=device) >= drop_rate).float()
