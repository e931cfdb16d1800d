"""The parameters of a one-head attention block, and their folded form that the kernels read."""

from typing import NamedTuple

import torch

from stereo_accel.ops.pointwise import Affine, after_norm, in_float32
from stereo_accel.ops.runtime.precision import without_autocast

EPS = 1e-5
EXPANSION = 4


class TransformerWeights(NamedTuple):
    norm1: Affine
    qkv: Affine
    out: Affine
    norm2: Affine
    widen: Affine
    narrow: Affine


def fold(w: TransformerWeights) -> tuple[Affine, Affine, Affine, Affine]:
    """The query, output, widening and narrowing layers of an equal block with no keys or values.

    With one head, the key projection moves onto the query (its bias shifts every score of a query
    alike), and the value projection commutes with the softmax average. Both keys and values are
    then the normalised pixels themselves.
    """
    norm1, qkv, out, norm2, widen, narrow = (in_float32(layer) for layer in w)
    qkv = after_norm(qkv, norm1)
    to_query, to_key, to_value = qkv.weight.chunk(3)
    query_bias, _, value_bias = qkv.bias.chunk(3)
    with without_autocast(to_key):
        query = Affine(to_key.T @ to_query, torch.mv(to_key.T, query_bias))
        out = Affine(out.weight @ to_value, torch.addmv(out.bias, out.weight, value_bias))
    return query, out, after_norm(widen, norm2), narrow
