"""What launches and tuning need to know about a GPU."""

import functools
from typing import NamedTuple

import torch


class Card(NamedTuple):
    name: str
    arch: int  # 90 for compute capability 9.0
    multiprocessors: int


# Stands in for the GPU under Triton's interpreter. With few multiprocessors, programs loop.
HOST = Card("host", 90, 2)


def card_of(device: torch.device) -> Card:
    return _gpu(device) if device.type == "cuda" else HOST


def multiprocessors(device: torch.device) -> int:
    return card_of(device).multiprocessors


@functools.cache
def _gpu(device: torch.device) -> Card:
    found = torch.cuda.get_device_properties(device)
    return Card(found.name, 10 * found.major + found.minor, found.multi_processor_count)
