"""The constants of an attention block, and the layout of its folded layers.

Folded layers are two tensors. `matrices` is `[MATRICES, C, C]` in the dtype to compute in, and
`biases` is `[BIASES, C]` in float32. Each layer starts at its own index of both.
"""

EPS = 1e-5
EXPANSION = 4

QUERY, OUT, WIDEN, NARROW = 0, 1, 2, 2 + EXPANSION
MATRICES, BIASES = NARROW + EXPANSION, NARROW + 1
