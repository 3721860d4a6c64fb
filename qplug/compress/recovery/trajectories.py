"""A denoiser's training data: what its own pipeline asks of it."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qplug.compress.recovery.data import Data, split_step
from qplug.compress.recovery.memory import Estimate
from qplug.compress.recovery.request import Progress, Recovery
from qplug.inputs.batches import map_tensors, move_tensors
from qplug.inputs.files import CALIBRATION_SEED_OFFSET, TextSource
from qplug.inputs.images import holds_images
from qplug.inputs.sampling import sample_pipeline
from qplug.inputs.subjects import IMAGE_ARGUMENTS
from qplug.measure.outputs import tensors_in
from qplug.records import Context

_GPU_IMAGES, _CPU_IMAGES = 128, 4
# A large denoiser gets fewer images in a step, rather than many more batches.
_MAX_BATCHES_A_STEP = 4
_EPOCHS = 2
_HELD_OUT_BATCHES = 8
_SUBJECTS = (
    *(
        "a woman reading on a train",
        "a harbour full of boats",
        "a horse in a meadow",
        "a bowl of noodle soup",
    ),
    *("a cathedral's ceiling", "three friends laughing", "a robot mending a clock", "a desert road"),
    *("a parrot on a branch", "a shop sign that says OPEN", "a city seen from above"),
)
_STYLES = (
    "photograph",
    "pencil drawing",
    "at dusk, film still",
    "3D render",
    "close up",
    "poster",
    "gouache",
)


def one_call(recovery: Recovery, denoiser: nn.Module) -> Any:
    """The denoiser's batch for one image."""
    return _run(replace(recovery, settings=replace(recovery.settings, steps=2)), denoiser, 0, 1)[0]


def trajectory_data(
    recovery: Recovery,
    denoiser: nn.Module,
    given: Sequence[Any],
    steps: int,
    memory: Estimate,
    context: Context,
    progress: Progress,
) -> Data:
    """Draws from torch's generator. The batches are on the CPU, and the held-out ones are of other images."""
    most = memory.samples_at_once()
    wanted = _CPU_IMAGES if context.device.type == "cpu" else _GPU_IMAGES
    per_step, images = split_step(min(wanted, _MAX_BATCHES_A_STEP * most), most)
    needed = steps * per_step // _EPOCHS
    if memory.by_block:
        needed = min(needed, memory.batches_held(images))

    progress("sampling trajectories to recover on", 0, needed)
    held_out = _mixed(_run(recovery, denoiser, 0, images))[:_HELD_OUT_BATCHES]
    calls: list[Any] = []
    for runs in itertools.count(1):
        calls += _run(recovery, denoiser, runs, images)
        progress("sampling trajectories to recover on", min(len(calls), needed), needed)
        if len(calls) >= needed:
            break
    training, source = _mixed(calls), f"the trajectories of {runs * images} images"
    if recovery.settings.calibration and not _takes_prompts(recovery.pipeline):
        training, source = [*given, *training], f"{source}, and {len(given)} calibration batches"
    return Data(training, held_out, source, per_step, images)


def _takes_prompts(pipeline: Any) -> bool:
    return "prompt" in inspect.signature(pipeline.__call__).parameters


def _run(recovery: Recovery, denoiser: nn.Module, index: int, images: int) -> list[Any]:
    """The calls for some images of one prompt, from noise that neither evaluation nor calibration uses."""
    settings, prompt = recovery.settings, None
    folder = None
    if IMAGE_ARGUMENTS & inspect.signature(recovery.pipeline.__call__).parameters.keys():
        folder = next(filter(holds_images, (settings.calibration, settings.data)), None)
    if _takes_prompts(recovery.pipeline):
        prompt = f"{_SUBJECTS[index % len(_SUBJECTS)]}, {_STYLES[index % len(_STYLES)]}"
        if settings.calibration and settings.calibration != folder:
            prompts = TextSource(settings.calibration, settings.column, calibration=True).prompts(index + 1)
            prompt = prompts[index % len(prompts)]
    seed = settings.seed + 2 * CALIBRATION_SEED_OFFSET + index
    settings = replace(settings, seed=seed, samples=images, prompt=prompt, data=folder, calibration=None)
    calls = sample_pipeline(recovery.pipeline, denoiser, settings).calls
    return [move_tensors(call, torch.device("cpu")) for call in calls]


def _mixed(calls: list[Any]) -> list[Any]:
    """As many batches, with each row from another call, so that a batch spans the timesteps and prompts.

    A row keeps its place in the batch, so a tensor that is the same in all calls can stay as it is, whether
    or not it has a row for each image. Calls that differ in any other way are only shuffled.
    """
    tensors = [list(tensors_in(call)) for call in calls]
    shuffled = [calls[index] for index in torch.randperm(len(calls)).tolist()]
    if len({repr(map_tensors(lambda tensor: torch.tensor(tensor.shape), call)) for call in calls}) > 1:
        return shuffled
    rows = len(tensors[0][0])
    sources = torch.rand(len(calls), rows).argsort(0)
    columns: list[Sequence[Tensor]] = []
    for versions in zip(*tensors, strict=True):
        if all(torch.equal(version, versions[0]) for version in versions):
            columns.append(versions)
        elif versions[0].shape[:1] == (rows,) or versions[0].ndim == 0:
            stacked = torch.stack([each if each.ndim else each.expand(rows) for each in versions])
            columns.append(stacked[sources, torch.arange(rows)].unbind())
        else:
            return shuffled
    return [_refilled(calls[0], mix) for mix in zip(*columns, strict=True)]


def _refilled(call: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), call)
