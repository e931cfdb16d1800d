"""The textures on generated scenes' surfaces."""

import functools

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image, ImageDraw
from torch.nn import functional as F

# scikit-image's public-domain and CC0 photographs. Its Motorcycle pair is kept for testing.
PHOTOGRAPHS = ("astronaut", "brick", "camera", "chelsea", "coffee", "grass", "gravel", "rocket")
_TEXTURE_SIZE = 256


@functools.cache
def textures() -> list[torch.Tensor]:
    """Zero-mean `[1, 3, H, W]` textures: photographs at two sizes, noise, stripes and shapes."""
    import skimage.data

    images = []
    for name in PHOTOGRAPHS:
        photograph = torch.from_numpy(np.atleast_3d(getattr(skimage.data, name)()) / 255).float()
        photograph = photograph.permute(2, 0, 1).expand(3, -1, -1)[None]
        images += [photograph, F.interpolate(photograph, scale_factor=0.5, mode="area")]
    rng = np.random.default_rng(0)
    frequencies = np.fft.fftfreq(_TEXTURE_SIZE)
    for index in range(12):
        frequency = np.hypot(frequencies[:, None] * rng.choice([1, 1, 6]), frequencies) + 0.01
        white = np.fft.fft2(rng.normal(size=(4, _TEXTURE_SIZE, _TEXTURE_SIZE)))
        patterned = index % 2
        noise = np.fft.ifft2(white / frequency ** (rng.uniform(0.8, 1.6) + 1.4 * patterned)).real
        noise = noise / noise.std()
        if patterned:
            noise = np.tanh(12 * np.sin(rng.uniform(1, 3) * noise))
        images.append(torch.from_numpy(0.16 * noise[:1] + 0.05 * noise[1:]).float()[None])
    images += [_dead_leaves(rng) for _ in range(10)]
    return [(image - image.mean((2, 3), keepdim=True)).contiguous() for image in images]


def _dead_leaves(rng: Generator) -> torch.Tensor:
    """Overlapping shapes of every size, with shadows: like leaves, stones or a distant town."""
    side, count = 2 * _TEXTURE_SIZE, 4000
    canvas = Image.new("RGB", (side, side), (128, 128, 128))
    draw = ImageDraw.Draw(canvas)
    shape = draw.rectangle if rng.random() < 0.3 else draw.ellipse
    # Photographs' statistics come from radii whose density falls with their cube.
    radii = (rng.uniform(2, 5) / np.sqrt(rng.uniform(0.004, 1, (count, 1)))) * rng.uniform(
        0.4, 1.4, (count, 2)
    )
    centres = rng.uniform(0, side, (count, 2))
    boxes = np.concatenate([centres - radii, centres + radii], 1)
    shadows = boxes + np.tile(radii, 2) * rng.uniform(0, 0.35)
    colours = rng.normal(135, 42, (count, 1)) + rng.normal(0, rng.uniform(2, 14), (count, 3))
    for box, shadow, colour in zip(boxes, shadows, colours.clip(0, 255).astype(int), strict=True):
        shape(shadow.tolist(), tuple((colour // 2).tolist()))
        shape(box.tolist(), tuple(colour.tolist()))
    pixels = np.array(canvas.resize((_TEXTURE_SIZE, _TEXTURE_SIZE), Image.Resampling.LANCZOS))
    return torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
