"""The arguments that tell a diffusers pipeline what to draw, how large, and how many."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from PIL import Image, ImageOps

from qplug.errors import UsageError
from qplug.inputs.files import SAME_DATA, TextSource
from qplug.inputs.images import holds_images, read_folder, refuse_overlap
from qplug.records import Settings

_Item = TypeVar("_Item")
_Parameters = Mapping[str, inspect.Parameter]

IMAGE_ARGUMENTS = frozenset({"image", "control_image"})
_IMAGES = 4
_SIDES = ("height", "width")
_LATENT_SIDE = 64
_EVALUATION_PROMPTS = (
    "a red fox asleep in fresh snow, photograph",
    "an old fisherman's face in window light, oil painting",
    "a busy street market at night in the rain",
    "a glass of water and three lemons on a white table",
)
_CALIBRATION_PROMPTS = (
    "a mountain lake at sunrise, wide view",
    "two children flying a kite, watercolour",
    "a steam engine's wheels, close up, black and white",
    "a bright kitchen full of plants, interior photograph",
)


def subjects(
    pipeline: Any, settings: Settings, calibration: bool, generator: torch.Generator
) -> dict[str, Any]:
    accepted = inspect.signature(pipeline.__call__).parameters
    count = settings.calibration_samples if calibration else settings.samples
    name = type(pipeline).__name__
    takes_images = bool(IMAGE_ARGUMENTS & accepted.keys())
    sources = [settings.calibration, settings.data] if calibration else [settings.data]
    folder = next(filter(holds_images, sources), None) if takes_images else None
    sizes = _sizes(name, accepted, settings, resizes_image=folder is not None)
    if folder is not None:
        return sizes | _from_images(pipeline, accepted, folder, settings, calibration)
    if "prompt" in accepted:
        prompts = _calibration_prompts(settings) if calibration else _evaluation_prompts(settings)
        return sizes | {"prompt": prompts}
    if takes_images:
        raise UsageError(f"{name} starts from an image; give a folder of images as --data")
    if settings.prompt or settings.data or (calibration and settings.calibration):
        raise UsageError(f"{name} takes no prompts; leave out --prompt, --data and --calibration")
    if "class_labels" in accepted:
        classes = _denoiser_config(pipeline).num_embeds_ada_norm
        labels = torch.randint(classes, (count or _IMAGES,), generator=generator)
        return sizes | {"class_labels": labels.tolist()}
    if "batch_size" in accepted:
        return sizes | {"batch_size": count or _IMAGES}
    raise UsageError(f"qplug cannot tell how to call {name}; give its denoiser as file.py:function")


def prompt_warnings(settings: Settings, calibration: bool) -> tuple[str, ...]:
    """What is left out of the file of prompts."""
    path = settings.calibration if calibration else settings.data
    if not path or holds_images(path):
        return ()
    source = TextSource(path, settings.column, calibration=calibration)
    # The timed call takes one prompt, but its warnings must stand for the evaluation's too.
    source.prompts(max(_IMAGES, (settings.calibration_samples if calibration else settings.samples) or 0))
    return source.warnings


def _sizes(name: str, accepted: _Parameters, settings: Settings, resizes_image: bool) -> dict[str, Any]:
    sizes = {}
    for flag, argument in (("height", "height"), ("width", "width"), ("frames", "num_frames")):
        if (value := getattr(settings, flag)) and argument in accepted:
            sizes[argument] = value
        elif value and (flag == "frames" or not resizes_image):
            raise UsageError(f"{name} has no {flag} to set; leave out --{flag}")
    if settings.seq_len and "max_sequence_length" in accepted:
        sizes["max_sequence_length"] = settings.seq_len
    return sizes


def _from_images(
    pipeline: Any, accepted: _Parameters, folder: str, settings: Settings, calibration: bool
) -> dict[str, Any]:
    """The folder's images, over again where more are asked for, each with a prompt."""
    count = settings.calibration_samples if calibration else settings.samples
    # Most video pipelines start from one image at a time.
    pictures = read_folder(folder, count or (1 if "num_frames" in accepted else _IMAGES))
    is_borrowed = calibration and folder != settings.calibration
    if calibration and not is_borrowed:
        refuse_overlap(settings, pictures)
    pictures = _repeat(pictures, count or len(pictures))

    height, width = (getattr(settings, side) or _own_size(pipeline, accepted, side) for side in _SIDES)
    images = [ImageOps.fit(picture.image, (width, height)) for picture in pictures]
    mask = Image.new("L", (width, height))
    mask.paste(255, (width // 4, height // 4, 3 * width // 4, 3 * height // 4))
    offered: dict[str, Any] = {
        **dict.fromkeys(IMAGE_ARGUMENTS, images if len(images) > 1 else images[0]),
        "mask_image": [mask] * len(images),
        "height": height,
        "width": width,
    }
    if "prompt" not in accepted:
        if settings.prompt:
            raise UsageError(f"{type(pipeline).__name__} takes no prompts; leave out --prompt")
    elif is_borrowed:
        offered["prompt"] = _repeat(_calibration_prompts(settings), len(images))
    elif settings.prompt and not calibration:
        offered["prompt"] = [settings.prompt] * len(images)
    else:
        spare = _repeat(_CALIBRATION_PROMPTS if calibration else _EVALUATION_PROMPTS, len(images))
        offered["prompt"] = [each.caption() or other for each, other in zip(pictures, spare, strict=True)]
    return {argument: value for argument, value in offered.items() if argument in accepted}


def _own_size(pipeline: Any, accepted: _Parameters, side: str) -> int:
    """The height or the width in pixels that the pipeline was made for. A photograph's own is far more."""
    if side in accepted and isinstance(default := accepted[side].default, int):
        return default
    latent = getattr(pipeline, "default_sample_size", None) or _denoiser_config(pipeline).get("sample_size")
    if isinstance(latent, Sequence):
        latent = latent[_SIDES.index(side)]
    return int((latent or _LATENT_SIDE) * getattr(pipeline, "vae_scale_factor", 1))


def _denoiser_config(pipeline: Any) -> Any:
    unet = getattr(pipeline, "unet", None)
    return (pipeline.transformer if unet is None else unet).config


def _evaluation_prompts(settings: Settings) -> list[str]:
    if settings.prompt and settings.data:
        raise UsageError("--prompt and --data both give prompts; leave one out")
    if settings.data:
        return _file_prompts(TextSource(settings.data, settings.column), settings.samples, "--samples")
    return _repeat((settings.prompt,) if settings.prompt else _EVALUATION_PROMPTS, settings.samples)


def _calibration_prompts(settings: Settings) -> list[str]:
    if not settings.calibration:
        return _repeat(_CALIBRATION_PROMPTS, settings.calibration_samples)
    source = TextSource(settings.calibration, settings.column, calibration=True)
    prompts = _file_prompts(source, settings.calibration_samples, "--calibration-samples")
    has_own = settings.data and not holds_images(settings.data)
    if has_own and set(prompts) & set(_evaluation_prompts(settings)):
        raise UsageError(SAME_DATA)
    return prompts


def _file_prompts(source: TextSource, count: int | None, flag: str) -> list[str]:
    prompts = source.prompts(count or _IMAGES)
    if count and len(prompts) < count:
        raise UsageError(
            f"{source.name} has {len(prompts)} prompts, but {count} are needed; add some or lower {flag}"
        )
    return prompts


def _repeat(items: Sequence[_Item], count: int | None) -> list[_Item]:
    return [items[index % len(items)] for index in range(count or _IMAGES)]
