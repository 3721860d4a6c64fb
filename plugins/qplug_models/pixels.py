"""Images for models that come without a processor, or without data."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
from PIL import Image


def as_pixels(images: Iterable[Image.Image], channels: int) -> torch.Tensor:
    """[N, channels, H, W] FP32 from -1 to 1, of equally large images."""
    mode = {1: "L", 4: "RGBA"}.get(channels, "RGB")
    pixels = np.stack([np.atleast_3d(np.asarray(image.convert(mode))) for image in images])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def colour_fields(count: int, seed: int) -> list[Image.Image]:
    """Smooth patches of colour, which are nearer to photographs than white noise is."""
    coarse = np.random.default_rng(seed).integers(256, size=(count, 12, 12, 3), dtype=np.uint8)
    return [Image.fromarray(pixels).resize((256, 256), Image.Resampling.BICUBIC) for pixels in coarse]
