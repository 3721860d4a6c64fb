"""The workload of a diffusers model that comes without its pipeline, and so can only be given noise."""

from __future__ import annotations

from typing import Any

import qplug
from qplug_models.noise import TIMESTEPS, noise_for

_CALIBRATION_BATCHES = 4


def denoiser_workload(
    model: Any, settings: qplug.Settings, seed: int, *, default_batch: int = 1, random_weights: bool = False
) -> qplug.Workload:
    batch, timed = settings.batch or default_batch, noise_for(model, settings, seed)
    call = timed.call(batch, TIMESTEPS // 2)

    def calibration() -> qplug.Calibration:
        count = settings.calibration_samples or _CALIBRATION_BATCHES
        noise = noise_for(model, settings, seed + 1)
        batches = [noise.call(1, (2 * index + 1) * TIMESTEPS // (2 * count)) for index in range(count)]
        # Random weights have no real inputs to miss.
        warning = "calibrated on noise, which lacks the outliers of real latents; name the model's pipeline"
        source = f"noise under another seed, at {count} timesteps"
        return qplug.Calibration(batches, source, () if random_weights else (warning,))

    details: dict[str, str | int] = {"batch": batch, **timed.details()}
    if "encoder_hidden_states" in call:
        details["seq_len"] = call["encoder_hidden_states"].shape[1]
    return qplug.Workload(
        model,
        kwargs=call,
        task="diffusion",
        random_weights=random_weights,
        calibration=calibration,
        details=details,
    )
