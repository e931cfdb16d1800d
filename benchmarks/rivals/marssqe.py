"""MarsSQE, in either style."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.rivals.attention import from_patches, real_keys, to_patches


def dense_block(m: Any, x: Tensor) -> Tensor:
    stack = x
    for layer in m.layers:
        stack = torch.cat([stack, layer(stack).relu()], 1)
    return x + m.fuse(stack)


def _group(m: Any, x: Tensor) -> Tensor:
    outputs = [x]
    for block in m.blocks:
        outputs.append(dense_block(block, outputs[-1]))
    return m.fuse(torch.cat(outputs[1:], 1))


def _attention_blocks(style: ModuleType, blocks: Any, both: Tensor) -> Tensor:
    x, size = both.movedim(1, -1), both.shape[2:]
    for m in blocks:
        tokens = m.norm1(x)
        query, key, value = m.qkv(to_patches(tokens) if m.patch else tokens).chunk(3, -1)
        if m.cross:
            key, value = key.roll(len(x) // 2, 0), value.roll(len(x) // 2, 0)
        tokens = style.attend(query, key, value, real_keys(*size, x.device) if m.patch else None)
        x = x + m.out(from_patches(tokens, *size) if m.patch else tokens)
        x = x + m.narrow(F.gelu(m.widen(m.norm2(x))))
    return x.movedim(-1, 1)


def attention(style: ModuleType, m: Any, left: Tensor, right: Tensor) -> tuple[Tensor, ...]:
    return _attention_blocks(style, m.blocks, torch.cat([left, right])).chunk(2)


def model(style: ModuleType, m: Any, left: Tensor, right: Tensor) -> tuple[Tensor, ...]:
    images, match = torch.cat([left, right]), m.match
    x = _group(m.extract, m.head(images))
    x = torch.cat([x, _attention_blocks(style, match.patch, x)], 1)
    gain = match.excite(match.squeeze(x.mean((2, 3))).relu()).sigmoid()
    x = match.merge(x * gain[..., None, None])
    x = m.middle[0](_attention_blocks(style, match.pixel, x * match.gate(x).sigmoid()))
    x = _attention_blocks(style, m.refine, dense_block(m.middle[2], dense_block(m.middle[1], x)))
    return (images + m.tail(_group(m.rebuild, x))).chunk(2)
