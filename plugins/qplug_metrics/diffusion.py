"""Compares a compressed denoiser with the baseline, step by step and by the images that come of it."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

import qplug

_GAP_PIXELS = 2


def diffusion_metrics(
    pipeline: Any, subject: nn.Module, baseline: nn.Module, variant: str, settings: qplug.Settings
) -> list[qplug.Metric]:
    name = "unet" if getattr(pipeline, "unet", None) is not None else "transformer"
    has_several = isinstance(baseline, qplug.Components)
    denoiser = getattr(pipeline, name) if has_several else baseline
    predictions: list[Any] = []
    with (
        qplug.baseline_in_place(subject, baseline),
        denoiser.register_forward_hook(lambda module, args, output: predictions.append(_prediction(output))),
    ):
        expected = qplug.sample_pipeline(pipeline, baseline, settings)
    # On the baseline's trajectory, so that each step's error is its own and not that of the steps before.
    if has_several:
        steps = (
            qplug.run_batch(subject, {name: each[name]})[name] for each in expected.calls if name in each
        )
    else:
        steps = (qplug.run_batch(subject, call) for call in expected.calls)
    ours = [_prediction(output) for output in steps]
    # There are none where the denoiser is not among the components.
    trajectory = qplug.output_metrics(ours, predictions) if ours else []
    images = qplug.sample_pipeline(pipeline, subject, settings).images
    if settings.out is not None:
        _write_side_by_side(
            expected.images, images, Path(settings.out, "images", f"{quote(variant, safe='')}.png")
        )
    return [
        *_renamed(trajectory, "trajectory", ("rel_error", "psnr_db")),
        # PSNR's peak is at least 1, which is just the range of these images. NaN counts as a black pixel.
        *_renamed(qplug.output_metrics(images.nan_to_num(), expected.images), "image", ("psnr_db",)),
    ]


def _prediction(output: Any) -> Tensor:
    """A copy, since guidance may overwrite the denoiser's output."""
    prediction: Tensor = output if isinstance(output, Tensor) else output[0]
    return prediction.to("cpu", copy=True)


def _renamed(metrics: list[qplug.Metric], prefix: str, names: tuple[str, ...]) -> list[qplug.Metric]:
    return [dataclasses.replace(each, name=f"{prefix}_{each.name}") for each in metrics if each.name in names]


def _write_side_by_side(expected: Tensor, actual: Tensor, path: Path) -> None:
    """The baseline's [N, H, W, C] images in a row, and the variant's below them."""
    tiles = functional.pad(torch.stack([expected, actual]), (0, 0, 0, _GAP_PIXELS, 0, _GAP_PIXELS), value=1)
    sheet = tiles.transpose(1, 2).flatten(2, 3).flatten(0, 1)[:-_GAP_PIXELS, :-_GAP_PIXELS]
    pixels = sheet.nan_to_num().clamp(0, 1).mul(255).round().byte().squeeze(-1)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.numpy()).save(path)
