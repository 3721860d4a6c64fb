"""Reads a folder of images, and their captions."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from qplug.errors import UsageError
from qplug.inputs.captions import Captions
from qplug.inputs.text_files import IMAGE_SUFFIXES
from qplug.records import Settings

_EVALUATION_IMAGES = 16
_CALIBRATION_IMAGES = 32


@dataclass(frozen=True)
class Picture:
    """An upright RGB image, and its file."""

    image: Image.Image
    path: Path
    captions: Captions | None = None

    def caption(self) -> str:
        """The text of the `.txt` file of the same name, or else that of the folder's table, or none."""
        return (self.captions or Captions(self.path.parent, [self.path])).of(self.path)


def read_images(settings: Settings, *, calibration: bool = False, spread: bool = False) -> list[Picture]:
    """The first `--samples` (16) images of `--data`, or none without it.

    With `calibration`, the first `--calibration-samples` (32) of `--calibration`, which must be other ones.
    With `spread` they come from each subfolder in turn, so that a few images do not all show one class.
    """
    folder, count, default, flag = (
        (settings.calibration, settings.calibration_samples, _CALIBRATION_IMAGES, "--calibration-samples")
        if calibration
        else (settings.data, settings.samples, _EVALUATION_IMAGES, "--samples")
    )
    if not folder:
        return []
    pictures = read_folder(folder, count or default, spread)
    if count and len(pictures) < count:
        raise UsageError(
            f"{folder} has {len(pictures)} images, but {count} are needed; add some or lower {flag}"
        )
    if calibration:
        refuse_overlap(settings, pictures, spread)
    return pictures


def holds_images(path: str | None) -> bool:
    """Whether `--data` or `--calibration` names a folder with images in it, as opposed to text."""
    return bool(path and Path(path).is_dir() and _first_paths(path, 1))


def read_folder(folder: str, most: int, spread: bool = False) -> list[Picture]:
    """The first images by name, subfolders included."""
    if not Path(folder).is_dir():
        raise UsageError(f"{folder} is not a folder, and this model reads a folder of images")
    if not (paths := _first_paths(folder, most, spread)):
        raise UsageError(f"{folder} holds no images ({', '.join(sorted(IMAGE_SUFFIXES))})")
    captions = Captions(Path(folder), paths)
    return [Picture(_read(path), path, captions) for path in paths]


def refuse_overlap(settings: Settings, calibration: Iterable[Picture], spread: bool = False) -> None:
    if not (settings.data and holds_images(settings.data)):
        return
    evaluation = read_folder(settings.data, settings.samples or _EVALUATION_IMAGES, spread)
    ours, theirs = (
        {hashlib.sha256(each.image.tobytes()).digest() for each in side} for side in (evaluation, calibration)
    )
    if shared := len(ours & theirs):
        raise UsageError(
            f"--calibration repeats {shared} of the images of --data, which would flatter every variant; "
            "give other images"
        )


def _first_paths(folder: str, most: int, spread: bool = False) -> list[Path]:
    try:
        paths = _image_paths(Path(folder))
        if spread:
            groups = itertools.groupby(paths, lambda path: path.relative_to(folder).parts[:-1][:1])
            rounds = itertools.zip_longest(*[list(group) for _, group in groups])
            paths = filter(None, itertools.chain.from_iterable(rounds))
        return list(itertools.islice(paths, most))
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error


def _image_paths(root: Path) -> Iterator[Path]:
    """In the order of their names. A folder that links lead to several times is read once."""
    pending, seen = [root], set()
    while pending:
        path = pending.pop()
        if not path.exists():
            raise UsageError(f"the link {path} leads nowhere; mend or remove it")
        if path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES:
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
        raise UsageError(f"cannot read the image {path}: {error}") from error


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
