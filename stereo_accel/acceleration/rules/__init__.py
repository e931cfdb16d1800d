"""One file for each thing that can be swapped.

A rule looks through a graph and proposes swaps, given the nodes that earlier swaps have taken. It
may guess, as `proof.py` has the last word. A join merges proven swaps that are faster together.
"""

from stereo_accel.acceleration.rules import (
    attention,
    blocks,
    layers,
    lookups,
    regression,
    upsampling,
    volumes,
)

RULES = (
    blocks.propose,
    volumes.propose,
    lookups.propose,
    upsampling.propose,
    regression.propose,
    attention.propose,
    layers.propose,
)
JOINS = (blocks.chained, layers.without_volumes)
