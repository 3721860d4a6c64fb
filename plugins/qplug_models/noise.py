"""Seeded noise in the shapes that each family of diffusers models takes."""

from __future__ import annotations

import abc
from typing import Any

import torch
from torch import Tensor

import qplug
from qplug_models.flags import NoInputsError

TIMESTEPS = 1000
# SDXL is told an image's original size, its crop and its target size.
_SIZE_CONDITIONS = (1024.0, 1024.0, 0.0, 0.0, 1024.0, 1024.0)


class Noise(abc.ABC):
    """Draws a model's inputs on the CPU, so that a seed gives the same ones on every device.

    `scale` is how many pixels a latent stands for each way, and `size` is in latents.
    """

    text_length = 77

    def __init__(self, model: Any, settings: qplug.Settings, seed: int) -> None:
        self.model, self.config, self.settings = model, model.config, settings
        self.is_control = "ControlNet" in type(model).__name__
        self._generator = torch.Generator().manual_seed(seed)
        own_height, own_width = self.own_size()
        self.size = self._latents("height", own_height), self._latents("width", own_width)

    @property
    def scale(self) -> int:
        return 8

    @property
    def patch(self) -> int:
        """How many latents the model takes together each way."""
        return self.config.get("patch_size") or 1

    def own_size(self) -> tuple[int, int]:
        size = self.config.get("sample_size") or 64
        return (size, size) if isinstance(size, int) else tuple(size)

    def details(self) -> dict[str, str | int]:
        rows, columns = self.size
        return {
            "height": rows * self.scale,
            "width": columns * self.scale,
            "latent_size": f"{rows}x{columns}",
        }

    @abc.abstractmethod
    def call(self, batch: int, timestep: int) -> dict[str, Any]:
        """The keyword arguments for a timestep out of `TIMESTEPS`."""

    def normal(self, *shape: int) -> Tensor:
        return self.placed(torch.randn(shape, generator=self._generator))

    def text(self, batch: int, width: int) -> Tensor:
        return self.normal(batch, self.settings.seq_len or self.text_length, width)

    def labels(self, classes: int, *shape: int) -> Tensor:
        return torch.randint(classes, shape, generator=self._generator).to(self.model.device)

    def timesteps(self, batch: int, timestep: int) -> Tensor:
        # A number would be copied to the GPU in each call, which a CUDA graph cannot hold.
        return torch.full((batch,), timestep, device=self.model.device)

    def placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.model.device, self.model.dtype)

    def _latents(self, side: str, default: int) -> int:
        pixels: int | None = getattr(self.settings, side)
        if pixels and pixels % (step := self.scale * self.patch):
            raise qplug.UsageError(f"--{side} must be a multiple of {step} for this model, not {pixels}")
        return pixels // self.scale if pixels else default


class _Pixels(Noise):
    @property
    def scale(self) -> int:
        return 1

    def call(self, batch: int, timestep: int) -> dict[str, Any]:
        return {"sample": self.normal(batch, self.config.in_channels, *self.size)}


class _Unet(Noise):
    """Also its ControlNet, and DiT."""

    @property
    def scale(self) -> int:
        return 1 if type(self.model).__name__ == "UNet2DModel" else 8

    def call(self, batch: int, timestep: int) -> dict[str, Any]:
        config, is_dit = self.config, type(self.model).__name__.startswith("DiT")
        call: dict[str, Any] = {
            "hidden_states" if is_dit else "sample": self.normal(batch, config.in_channels, *self.size),
            "timestep": self.timesteps(batch, timestep),
        }
        if "encoder_hid_dim" in config:
            call["encoder_hidden_states"] = self.text(
                batch, config.encoder_hid_dim or config.cross_attention_dim
            )
        if classes := config.get("num_class_embeds") or config.get("num_embeds_ada_norm"):
            call["class_labels"] = self.labels(classes, batch)
        if config.get("addition_embed_type") == "text_time":
            sizes = self.placed(torch.tensor([_SIZE_CONDITIONS] * batch))
            size_width = len(_SIZE_CONDITIONS) * config.addition_time_embed_dim
            pooled = self.normal(batch, config.projection_class_embeddings_input_dim - size_width)
            call["added_cond_kwargs"] = {"text_embeds": pooled, "time_ids": sizes}
        if self.is_control:
            halvings = len(config.conditioning_embedding_out_channels) - 1
            pixels = (side << halvings for side in self.size)
            call["controlnet_cond"] = self.normal(batch, config.conditioning_channels, *pixels).sigmoid()
        return call


class _Flux(Noise):
    """Its pipeline packs 2 x 2 latents into a token."""

    text_length = 512

    @property
    def patch(self) -> int:
        return 2

    def own_size(self) -> tuple[int, int]:
        return 128, 128

    def details(self) -> dict[str, str | int]:
        return super().details() | {"image_tokens": self.size[0] * self.size[1] // self.patch**2}

    def call(self, batch: int, timestep: int) -> dict[str, Any]:
        config, (rows, columns) = self.config, (side // self.patch for side in self.size)
        text = self.text(batch, config.joint_attention_dim)
        call = {
            "hidden_states": self.normal(batch, rows * columns, config.in_channels),
            "encoder_hidden_states": text,
            "pooled_projections": self.normal(batch, config.pooled_projection_dim),
            "timestep": self.placed(torch.full((batch,), timestep / TIMESTEPS)),
            "img_ids": self.placed(torch.cartesian_prod(*map(torch.arange, (1, rows, columns)))),
            "txt_ids": text.new_zeros(text.shape[1], 3),
        }
        if config.guidance_embeds:
            call["guidance"] = text.new_full((batch,), 3.5)
        if config.get("conditioning_embedding_channels"):
            pixels = (side * config.patch_size * self.scale for side in (rows, columns))
            call["controlnet_cond"] = self.normal(batch, 3, *pixels).tanh()
        elif self.is_control:
            call["controlnet_cond"] = self.normal(*call["hidden_states"].shape)
        if config.get("num_mode"):
            call["controlnet_mode"] = self.labels(config.num_mode, batch, 1)
        return call


class _Sd3(Noise):
    # CLIP's 77 tokens and T5's 256.
    text_length = 333

    def call(self, batch: int, timestep: int) -> dict[str, Any]:
        config = self.config
        shape: tuple[int, ...] = (config.in_channels, *self.size)
        # SD3.5's ControlNets read the transformer's tokens, and no text.
        if self.model.pos_embed is None:
            shape = (self.size[0] * self.size[1] // self.patch**2, self.model.inner_dim)
        call = {
            "hidden_states": self.normal(batch, *shape),
            "pooled_projections": self.normal(batch, config.pooled_projection_dim),
            "timestep": self.timesteps(batch, timestep),
        }
        if config.joint_attention_dim:
            call["encoder_hidden_states"] = self.text(batch, config.joint_attention_dim)
        if self.is_control:
            channels = config.in_channels + config.extra_conditioning_channels
            call["controlnet_cond"] = self.normal(batch, channels, *self.size)
        return call


class _Wan(Noise):
    """A video's first frame is a latent by itself, and each further four frames are one."""

    text_length = 512
    _FRAMES = 17
    _IMAGE_TOKENS = 257

    @property
    def scale(self) -> int:
        # The autoencoder of Wan 2.2's 5B model has 48 channels, and shrinks twice as far.
        return 16 if self.config.out_channels == 48 else 8

    @property
    def patch(self) -> int:
        return int(self.config.patch_size[-1])

    @property
    def frames(self) -> int:
        frames = self.settings.frames or self._FRAMES
        if frames % 4 != 1:
            raise qplug.UsageError(
                f"--frames must be 1 more than a multiple of 4 for this model, not {frames}"
            )
        return frames

    def own_size(self) -> tuple[int, int]:
        most = self.config.rope_max_seq_len * self.patch
        return min(480 // self.scale, most), min(832 // self.scale, most)

    def details(self) -> dict[str, str | int]:
        return super().details() | {"frames": self.frames}

    def call(self, batch: int, timestep: int) -> dict[str, Any]:
        config = self.config
        call = {
            "hidden_states": self.normal(batch, config.in_channels, self.frames // 4 + 1, *self.size),
            "timestep": self.timesteps(batch, timestep),
            "encoder_hidden_states": self.text(batch, config.text_dim),
        }
        if config.image_dim:
            # A model with positions for them reads a first and a last frame.
            images, tokens = (
                (2, config.pos_embed_seq_len // 2) if config.pos_embed_seq_len else (1, self._IMAGE_TOKENS)
            )
            call["encoder_hidden_states_image"] = self.normal(batch * images, tokens, config.image_dim)
        return call


_FAMILIES: dict[str, type[Noise]] = {
    "AutoencoderKL": _Pixels,
    **dict.fromkeys(
        ("UNet2DModel", "UNet2DConditionModel", "ControlNetModel", "DiTTransformer2DModel"), _Unet
    ),
    **dict.fromkeys(("FluxTransformer2DModel", "FluxControlNetModel"), _Flux),
    **dict.fromkeys(("SD3Transformer2DModel", "SD3ControlNetModel"), _Sd3),
    "WanTransformer3DModel": _Wan,
}


def noise_for(model: Any, settings: qplug.Settings, seed: int) -> Noise:
    if (kind := type(model).__name__) not in _FAMILIES:
        raise NoInputsError(
            f"qplug cannot make inputs for a {kind} alone; "
            "name its pipeline, or give it with inputs as file.py:function"
        )
    return _FAMILIES[kind](model, settings, seed)
