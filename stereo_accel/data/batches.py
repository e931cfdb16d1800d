"""Training batches that depend only on the seed and the step, so that runs resume exactly."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from torch.utils.data import default_collate

from stereo_accel.data.crops import Sample
from stereo_accel.data.decoded import Decoded, DecodedScenes


@dataclass(frozen=True)
class Batches:
    """`batches[step]` is this process's part of the step's `size` crops.

    The datasets take turns, whatever their lengths, and each is reshuffled for every epoch.
    """

    datasets: Sequence[DecodedScenes]
    crop: Callable[[Decoded, Generator], Sample]
    size: int
    seed: int = 0
    rank: int = 0
    processes: int = 1

    def __getitem__(self, step: int) -> Sample:
        numbers = range(step * self.size, (step + 1) * self.size)[self.rank :: self.processes]
        return default_collate([self._sample(number) for number in numbers])

    def _sample(self, number: int) -> Sample:
        turn, which = divmod(number, len(self.datasets))
        dataset = self.datasets[which]
        epoch, position = divmod(turn, len(dataset))
        scene = dataset[int(_order(self.seed, which, epoch, len(dataset))[position])]
        return self.crop(scene, np.random.default_rng([self.seed, 0, number]))


@functools.lru_cache(maxsize=16)
def _order(seed: int, dataset: int, epoch: int, length: int) -> np.ndarray:
    return np.random.default_rng([seed, 1 + dataset, epoch]).permutation(length)
