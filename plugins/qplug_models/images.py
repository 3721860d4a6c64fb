"""Reads a folder of images."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

import qplug

_SUFFIXES = {".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


def read_images(folder: str, count: int | None, default: int, flag: str) -> list[Image.Image]:
    """The first RGB images by name, subfolders included. Without a `count`, all of them up to `default`."""
    root = Path(folder)
    if not root.is_dir():
        raise qplug.UsageError(f"{folder} is not a folder, and this model reads a folder of images")
    try:
        paths = list(itertools.islice(_image_paths(root), count or default))
    except OSError as error:
        raise qplug.UsageError(f"cannot read {error.filename}: {error.strerror}") from error
    if not paths:
        raise qplug.UsageError(f"{folder} holds no images ({', '.join(sorted(_SUFFIXES))})")
    if count and len(paths) < count:
        raise qplug.UsageError(
            f"{folder} has {len(paths)} images, but {count} are needed; add some or lower {flag}"
        )
    return [_read(path) for path in paths]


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


def _image_paths(root: Path) -> Iterator[Path]:
    """In the order of their names. A folder that links lead to several times is read once."""
    pending, seen = [root], set()
    while pending:
        path = pending.pop()
        if not path.exists():
            raise qplug.UsageError(f"the link {path} leads nowhere; mend or remove it")
        if path.is_file() and path.suffix.lower() in _SUFFIXES:
            yield path
        elif path.is_dir() and path.resolve() not in seen:
            seen.add(path.resolve())
            # macOS leaves hidden `._name.jpg` files beside images, and notebooks leave hidden copies.
            visible = (each for each in path.iterdir() if not each.name.startswith("."))
            pending += sorted(visible, reverse=True)


def _read(path: Path) -> Image.Image:
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            # Converting would clip deep grey at 255, and leave a white picture or a black one.
            if image.mode.startswith(("I", "F")):
                image = Image.fromarray(np.round(255 * _brightness(file, np.asarray(image))).astype(np.uint8))
            return image.convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise qplug.UsageError(f"cannot read the image {path}: {error}") from error


def _brightness(file: Image.Image, pixels: np.ndarray) -> np.ndarray:
    """[H, W] from 0 for black to 1 for white, of a grey image with more than 8 bits."""
    tags = getattr(file, "tag_v2", {})
    fix = "save it with 8 or 16 unsigned bits, or as floats from 0 to 1"
    if file.mode == "I" and file.format == "TIFF":
        raise ValueError(f"signed and 32-bit integers do not say what white is; {fix}")
    # Pillow widens the pixels of other formats to 16 bits.
    (bits,) = tags.get(ExifTags.Base.BitsPerSample, (16,))
    values = pixels if file.mode == "F" else pixels / np.float32(2**bits - 1)
    if not 0 <= values.min() <= values.max() <= 1:
        raise ValueError(f"its values run from {values.min():g} to {values.max():g}; {fix}")
    is_negative = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    return 1 - values if is_negative else values
