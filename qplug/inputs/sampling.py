"""Samples a diffusers pipeline repeatably, and records what its denoiser is asked on the way."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qplug.errors import QplugError, UsageError, one_line
from qplug.inputs.batches import Call, as_batch, map_tensors, model_device
from qplug.inputs.components import Components, with_model
from qplug.inputs.files import CALIBRATION_SEED_OFFSET
from qplug.inputs.subjects import IMAGE_ARGUMENTS, prompt_warnings, subjects
from qplug.records import Settings

_STEPS = 20
# A pipeline never calls an autoencoder whole.
_HALVES = ("encode", "decode")


@dataclass(frozen=True)
class Samples:
    """images: [N, H, W, C] FP32 from 0 to 1, on the CPU. calls: the denoiser's batch at each step.

    For `Components`, the nth batch holds the nth call of each that has so many.
    warnings: what was left out of the file of prompts.
    """

    images: Tensor
    calls: list[Any]
    warnings: tuple[str, ...] = ()


def sample_pipeline(
    pipeline: Any, denoiser: nn.Module, settings: Settings, *, calibration: bool = False
) -> Samples:
    """Sample with `denoiser`, or `Components`, in the place of the pipeline's own, which is left as it was.

    Equal settings give equal noise and prompts. With `calibration`, they are ones that evaluation never uses.
    A sampler that adds noise at each step gives way to DDIM.
    """
    # The pipeline calls each component by itself, so torch.compile's wrapper around them all has no part.
    if isinstance(inner := getattr(denoiser, "_orig_mod", None), Components):
        denoiser = inner
    sampler = with_model(pipeline, denoiser)
    sampler.scheduler = _repeatable_scheduler(pipeline.scheduler)
    if getattr(sampler, "safety_checker", None) is not None:
        # It blacks out images, and two black images would measure as a perfect match.
        sampler.safety_checker = None
    sampler.set_progress_bar_config(disable=True)

    # Drawn on the CPU, so that a seed gives the same noise on every device.
    generator = torch.Generator().manual_seed(settings.seed + CALIBRATION_SEED_OFFSET * calibration)
    arguments = subjects(sampler, settings, calibration, generator)
    parts = dict(denoiser.items()) if isinstance(denoiser, Components) else {"": denoiser}
    with _recording(parts) as recorded, _blamed_on(arguments, pipeline):
        output = sampler(
            **arguments, num_inference_steps=settings.steps or _STEPS, generator=generator, output_type="pt"
        )
    if isinstance(denoiser, Components):
        rounds = (zip(recorded, each, strict=True) for each in itertools.zip_longest(*recorded.values()))
        calls = [{name: call for name, call in each if call} for each in rounds]
    else:
        calls = [as_batch(denoiser, *call) for call in recorded[""]]
    images = torch.as_tensor(output[0]).float().cpu()
    if images.ndim < 4:
        raise UsageError(f"{type(pipeline).__name__} makes no images; give its denoiser as file.py:function")
    # NumPy has no bfloat16, hence tensors. Older pipelines give arrays all the same, with channels last.
    if isinstance(output[0], Tensor):
        images = images.movedim(-3, -1)
    # The frames of a video count as images.
    return Samples(images.flatten(0, -4), calls, prompt_warnings(settings, calibration))


def _repeatable_scheduler(scheduler: Any) -> Any:
    """A fresh scheduler. Noise added at each step would wash out the denoiser's errors."""
    from diffusers import DDIMScheduler

    config = scheduler.config
    kind = type(scheduler).__name__ + config.get("algorithm_type", "").upper()
    adds_noise = any(mark in kind for mark in ("DDPM", "Ancestral", "SDE"))
    if adds_noise and DDIMScheduler in scheduler.compatibles:
        # DDIM clips by default, which suits pixels and ruins latents.
        return DDIMScheduler.from_config(config, clip_sample=config.get("clip_sample", False))
    return type(scheduler).from_config(config)


@contextlib.contextmanager
def _recording(parts: Mapping[str, nn.Module]) -> Iterator[dict[str, list[Call]]]:
    """Copies of the calls that the parts get meanwhile, under the names that `Components` takes."""
    recorded: dict[str, list[Call]] = defaultdict(list)

    def watch(name: str, part: nn.Module) -> None:
        def record(key: str, call: Call) -> None:
            # Schedulers keep timesteps on the CPU, and a CUDA graph cannot hold a copy from there.
            recorded[key].append(map_tensors(lambda tensor: tensor.to(model_device(part), copy=True), call))

        def recording(half: str, method: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                record(f"{name}.{half}", (args, kwargs))
                return method(*args, **kwargs)

            return call

        hook = part.register_forward_pre_hook(lambda _, *call: record(name, call), with_kwargs=True)
        undo.enter_context(hook)
        for half in _HALVES:
            if hasattr(type(part), half):
                setattr(part, half, recording(half, getattr(part, half)))
                undo.callback(delattr, part, half)

    with contextlib.ExitStack() as undo:
        for name, part in parts.items():
            watch(name, part)
        yield recorded


@contextlib.contextmanager
def _blamed_on(arguments: Mapping[str, Any], pipeline: Any) -> Iterator[None]:
    """No signature says whether an image is needed, and each pipeline misses one in its own way."""
    try:
        yield
    except (QplugError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        name, accepted = type(pipeline).__name__, inspect.signature(pipeline.__call__).parameters
        if IMAGE_ARGUMENTS & (accepted.keys() - arguments.keys()):
            raise UsageError(
                f"{name} failed without an input image; give a folder of images as --data ({one_line(error)})"
            ) from error
        if isinstance(error, ValueError):
            raise UsageError(f"{name} refused its inputs: {one_line(error)}") from error
        raise
