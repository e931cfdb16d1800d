from functools import partial

import torch

import stereo_accel as sa
from stereo_accel.kernels.restoration.naf import naf_chain
from stereo_accel.models.nafssr import SIZES
from tests.offline.cases import backpropagate, features

BF16 = torch.bfloat16


def chain(channels, dtype, *, depth=3, window=None, gains=None, inference=False, autocast=False):
    """Three blocks have every variant of a kernel: the first, a middle one and the last."""
    layers = sa.nn.NAFBlock(channels), sa.nn.SCAM(channels)
    block, scam = (layer.to(torch.float32 if autocast else dtype) for layer in layers)
    weights = [block.fused_tensors()] * depth, [scam.fused_tensors()] * depth
    x = features(2, channels, 4, 8, dtype=dtype)
    with torch.set_grad_enabled(not inference), torch.autocast("cpu", BF16, enabled=autocast):
        options = {"window": window, "gains": gains, "return_queries": gains is not None}
        backpropagate(naf_chain(x, *weights, **options))


def lone_modules(channels):
    views = [features(1, channels, 4, 8, dtype=torch.float32) for _ in range(2)]
    with torch.autocast("cpu", BF16):
        backpropagate(sa.nn.SCAM(channels)(*views))
        backpropagate(sa.nn.NAFBlock(channels, pool_window=(2, 2))(views[0]))


CASES = {"local 64 bfloat16": partial(chain, 64, BF16, depth=1, window=(2, 2))}
MORE_CASES = {"wide 256 bfloat16": partial(chain, 256, BF16, depth=1)}
for width, _ in SIZES.values():
    for dtype in (BF16, torch.float16, torch.float32):
        name, of_width = f"{width} {str(dtype)[6:]}", partial(chain, width, dtype)
        MORE_CASES[f"inference {name}"] = partial(of_width, window=(2, 2), inference=True)
        MORE_CASES[f"training {name}"] = partial(of_width, autocast=dtype == BF16)
    MORE_CASES[f"skipping {width}"] = partial(
        chain, width, BF16, gains=torch.ones(3), autocast=True
    )
    MORE_CASES[f"local training {width}"] = partial(chain, width, BF16, window=(2, 2))
    MORE_CASES[f"lone {width}"] = partial(lone_modules, width)
