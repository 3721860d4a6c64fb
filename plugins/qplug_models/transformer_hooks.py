"""Builds the built-in transformers for language, diffusion and vision, all with seeded random weights."""

from __future__ import annotations

import functools
import pkgutil
import re
from pathlib import Path
from typing import TYPE_CHECKING

import qplug
from qplug_models.flags import with_flag_use

if TYPE_CHECKING:
    import torch

# These are the keys of `language_shapes.SHAPES`, which takes seconds to import.
LANGUAGE_MODELS = (
    "llama-8b",
    "qwen3-30b-a3b",
    "qwen3.5-35b-a3b",
    "qwen3.5-27b",
    "gpt-oss-20b",
    "gemma4-31b",
    "gemma4-26b-a4b",
)
_BUILDERS = {
    **dict.fromkeys(LANGUAGE_MODELS, "qplug_models.language_shapes:workload"),
    "flux": "qplug_models.diffusion_shapes:flux_workload",
    "wan-14b": "qplug_models.diffusion_shapes:wan_workload",
    "vit-large": "qplug_models.vit:large_workload",
    "vit-base": "qplug_models.vit:base_workload",
}


@qplug.hookimpl
def qplug_prepare_model(ref: str) -> None:
    if builder := _BUILDERS.get(ref.partition(":")[0]):
        pkgutil.resolve_name(builder)


@qplug.hookimpl
def qplug_build_model(
    ref: str, device: torch.device, dtype: torch.dtype, seed: int, settings: qplug.Settings
) -> qplug.Workload | None:
    name, has_option, option = ref.partition(":")
    # People keep real models in folders of these very names.
    is_real = any(Path(ref, file).is_file() for file in ("config.json", "model_index.json"))
    if name not in _BUILDERS or is_real:
        return None
    layers = re.fullmatch(r"layers=([1-9][0-9]*)", option)
    if has_option and layers is None:
        raise qplug.UsageError(f"{name} takes only a number of layers, as in {name}:layers=2, not {option!r}")
    import torch

    dtype = torch.bfloat16 if settings.own_dtype else dtype
    build = pkgutil.resolve_name(_BUILDERS[name])
    if name in LANGUAGE_MODELS:
        build = functools.partial(build, name)
    return with_flag_use(build(int(layers[1]) if layers else None, device, dtype, seed, settings), settings)
