"""The workload of a diffusers model that comes without its pipeline, and so can only be given noise."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import qplug
from qplug_models.flags import unused_data

_TIMESTEPS = 1000
_TEXT_LENGTH = 77
_CALIBRATION_BATCHES = 4
# SDXL is told an image's original size, its crop and its target size.
_SIZE_CONDITIONS = (1024.0, 1024.0, 0.0, 0.0, 1024.0, 1024.0)
_KINDS = ("UNet2DModel", "UNet2DConditionModel", "DiTTransformer2DModel", "AutoencoderKL")


def denoiser_workload(
    model: Any, settings: qplug.Settings, seed: int, *, default_batch: int = 1, random_weights: bool = False
) -> qplug.Workload:
    if type(model).__name__ not in _KINDS:
        raise qplug.UsageError(
            f"qplug cannot make inputs for a {type(model).__name__} alone; "
            "name its pipeline, or give it with inputs as file.py:function"
        )
    batch = settings.batch or default_batch
    call = _Noise(model, settings, seed).call(batch, _TIMESTEPS // 2)

    def calibration() -> qplug.Calibration:
        count = settings.calibration_samples or _CALIBRATION_BATCHES
        noise = _Noise(model, settings, seed + 1)
        batches = [noise.call(1, (2 * index + 1) * _TIMESTEPS // (2 * count)) for index in range(count)]
        # Random weights have no real inputs to miss.
        warning = "calibrated on noise, which lacks the outliers of real latents; name the model's pipeline"
        source = f"noise under another seed, at {count} timesteps"
        return qplug.Calibration(batches, source, () if random_weights else (warning,))

    details: dict[str, str | int] = {
        "batch": batch,
        "latent_size": "x".join(map(str, _sample_size(model.config))),
    }
    if "encoder_hidden_states" in call:
        details["seq_len"] = call["encoder_hidden_states"].shape[1]
    return qplug.Workload(
        model,
        kwargs=call,
        task="diffusion",
        random_weights=random_weights,
        calibration=calibration,
        details=details,
        warnings=unused_data(settings, "this model is given noise"),
    )


def _sample_size(config: Any) -> tuple[int, ...]:
    size = config.sample_size or 64
    return (size, size) if isinstance(size, int) else tuple(size)


class _Noise:
    """Draws a denoiser's inputs on the CPU, so that a seed gives the same ones on every device."""

    def __init__(self, model: Any, settings: qplug.Settings, seed: int) -> None:
        self._kind, self._config = type(model).__name__, model.config
        self._device, self._dtype = model.device, model.dtype
        self._text_length = settings.seq_len or _TEXT_LENGTH
        self._generator = torch.Generator().manual_seed(seed)

    def call(self, batch: int, timestep: int) -> dict[str, Any]:
        config = self._config
        latent = self._normal(batch, config.in_channels, *_sample_size(config))
        call: dict[str, Any] = {"hidden_states" if self._kind.startswith("DiT") else "sample": latent}
        if self._kind != "AutoencoderKL":
            # A number would be copied to the GPU in each call, which a CUDA graph cannot hold.
            call["timestep"] = torch.full((batch,), timestep, device=self._device)
        if self._kind == "UNet2DConditionModel":
            width = config.encoder_hid_dim or config.cross_attention_dim
            call["encoder_hidden_states"] = self._normal(batch, self._text_length, width)
        if classes := config.get("num_class_embeds") or config.get("num_embeds_ada_norm"):
            labels = torch.randint(classes, (batch,), generator=self._generator)
            call["class_labels"] = labels.to(self._device)
        if config.get("addition_embed_type") == "text_time":
            sizes = torch.tensor([_SIZE_CONDITIONS] * batch, device=self._device, dtype=self._dtype)
            size_width = len(_SIZE_CONDITIONS) * config.addition_time_embed_dim
            pooled = self._normal(batch, config.projection_class_embeddings_input_dim - size_width)
            call["added_cond_kwargs"] = {"text_embeds": pooled, "time_ids": sizes}
        return call

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device, self._dtype)
