"""Outputs that the authors' published code gave for seeded weights, and those weights."""

import json
import zlib
from pathlib import Path

import numpy as np
import torch


def load_golden(name):
    return np.load(Path(__file__).parents[1] / "golden" / f"{name}.npz")


def golden_views(golden):
    return [torch.from_numpy(golden[view])[None] / 255 for view in ("left", "right")]


def golden_state_dict(golden):
    """Batch-norm statistics are in the file; each other tensor is seeded by its published name."""
    state = {}
    for key, shape in json.loads(str(golden["shapes"])).items():
        if f"stored/{key}" in golden:
            state[key] = torch.from_numpy(golden[f"stored/{key}"])
            continue
        seed = (zlib.crc32(key.encode()) + int(golden["seed"])) % 2**32
        noise = np.random.RandomState(seed).standard_normal(shape)
        if key.endswith(("beta", "gamma")):
            noise *= 0.3
        elif len(shape) > 1:
            noise /= np.sqrt(np.prod(shape[1:]))
        else:
            noise = 0.1 * noise + key.endswith("weight")
        state[key] = torch.from_numpy(noise).float()
    return state
