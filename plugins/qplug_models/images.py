"""Reads a folder of images."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

import qplug

_SUFFIXES = {".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}


def read_images(folder: str, count: int | None, default: int, flag: str) -> list[Image.Image]:
    """The first RGB images by name, subfolders included. Without a `count`, all of them up to `default`."""
    root = Path(folder)
    if not root.is_dir():
        raise qplug.UsageError(f"{folder} is not a folder, and this model reads a folder of images")
    paths = sorted(path for path in root.rglob("*") if _is_image(path.relative_to(root)) and path.is_file())
    if not paths:
        raise qplug.UsageError(f"{folder} holds no images ({', '.join(sorted(_SUFFIXES))})")
    if count and len(paths) < count:
        raise qplug.UsageError(
            f"{folder} has {len(paths)} images, but {count} are needed; add some or lower {flag}"
        )
    return [_read(path) for path in paths[: count or default]]


def refuse_overlap(evaluation: Iterable[Image.Image], calibration: Iterable[Image.Image]) -> None:
    ours, theirs = (
        {hashlib.sha256(image.tobytes()).digest() for image in side} for side in (evaluation, calibration)
    )
    if shared := len(ours & theirs):
        raise qplug.UsageError(
            f"--calibration repeats {shared} of the images of --data, which would flatter every variant; "
            "give other images"
        )


def as_pixels(images: Iterable[Image.Image], channels: int) -> torch.Tensor:
    """[N, channels, H, W] FP32 from -1 to 1, of equally large images."""
    mode = {1: "L", 4: "RGBA"}.get(channels, "RGB")
    pixels = np.stack([np.atleast_3d(np.asarray(image.convert(mode))) for image in images])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def _is_image(relative: Path) -> bool:
    # macOS leaves hidden `._name.jpg` files beside images, and notebooks leave hidden copies.
    return relative.suffix.lower() in _SUFFIXES and not any(part.startswith(".") for part in relative.parts)


def _read(path: Path) -> Image.Image:
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I;16"):
                # Converting would clip 16-bit grey at 255, and leave a white picture.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise qplug.UsageError(f"cannot read the image {path}: {error}") from error
