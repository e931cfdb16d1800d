"""PASSRnet's and iPASSR's attention. Their masks need the scores, so SDPA cannot help."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.rivals.plain import valid_mask


def _attention(query: Tensor, key: Tensor) -> Tensor:
    return query.movedim(1, -1) @ key.movedim(1, -2)


def _warp(attention: Tensor, value: Tensor) -> Tensor:
    return (attention @ value.movedim(1, -1)).movedim(-1, 1)


def pam(m: Any, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    a, b = m.rb(left), m.rb(right)
    forth, back = (_attention(m.b1(q), m.b2(k)).softmax(-1) for q, k in ((a, b), (b, a)))
    valid = valid_mask(back.detach().sum(2)).movedim(-1, 1).to(left.dtype)
    return m.fusion(torch.cat([_warp(forth, m.b3(right)), left, valid], 1)), valid


def bipam(m: Any, left: Tensor, right: Tensor, *matching: Tensor) -> tuple[Tensor, ...]:
    queries = [layer(m.rb(m.bn(x))) for layer, x in zip((m.bq, m.bs), matching, strict=True)]
    scores = _attention(*(query - query.mean(3, keepdim=True) for query in queries))
    forth, back = scores.softmax(-1), scores.mT.softmax(-1)
    views, masks = [], []
    for there, home, own, other in (forth, back, left, right), (back, forth, right, left):
        padded = F.pad(there.detach(), (0, 0, 2, 2))
        nearby = sum(padded[:, :, shift : shift + there.shape[2]] for shift in range(5))
        valid = (5 * (nearby * home.detach().mT).sum(-1)).tanh()[:, None].to(own.dtype)
        views.append(own + valid * (_warp(there, other) - own))
        masks.append(valid)
    return *views, *masks
