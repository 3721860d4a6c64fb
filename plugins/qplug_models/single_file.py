"""Loads one `.safetensors` file, as ComfyUI keeps a model, through diffusers' `from_single_file`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import qplug
from qplug_models.source import Loaded, Source, find_source

_TEXT_ENCODERS = ("cond_stage_model.", "conditioner.", "text_encoders.")
# diffusers would drop these, and load the codes as if they were the weights.
_SCALES = (".scale_weight", ".weight_scale")
_FIX = "name a diffusers folder or repository of the same architecture, as in {}:config=REF"


def read_weights(file: Path) -> dict[str, Tensor]:
    """The tensors are mapped, and take no memory until they are read."""
    from diffusers.models.model_loading_utils import load_state_dict

    weights: dict[str, Tensor] = load_state_dict(str(file))
    return weights


def stored_dtype(weights: Mapping[str, Tensor]) -> torch.dtype:
    """The dtype of most weights. No model computes in 8-bit floats, and BF16 holds them exactly."""
    counts: Counter[torch.dtype] = Counter()
    for tensor in weights.values():
        counts[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
    ((dtype, _),) = counts.most_common(1)
    return dtype if dtype.itemsize > 1 else torch.bfloat16


def load_single_file(source: Source, dtype: torch.dtype | None) -> Loaded:
    """A pipeline where the file holds one, and otherwise its one model."""
    weights = read_weights(Path(source.ref))
    if any(name.endswith(_SCALES) for name in weights):
        raise qplug.UsageError(
            f"{source.ref} has scales that no installed plugin reads; give its 16-bit original"
        )
    config = _configuration(source, weights)
    try:
        return _load(source.ref, weights, config, dtype or stored_dtype(weights))
    # diffusers looks up each name, or leaves a weight on the meta device and then fails to move it.
    except (LookupError, NotImplementedError) as error:
        raise qplug.UsageError(
            f"{source.ref} lacks tensors that the configuration of {config.ref} calls for; "
            + _FIX.format(source.ref)
        ) from error


def named_configuration(source: Source) -> dict[str, Any] | None:
    """The denoiser's configuration, if the user names one or it lies beside the file."""
    if not source.config["config"]:
        return None
    named = find_source(source.config["config"])
    if named.kind not in ("pipeline", "diffusers") or (config := named.denoiser_config()) is None:
        raise qplug.UsageError(f"{named.ref} has no denoiser of diffusers; {_FIX.format(source.ref)}")
    return config


def with_fix(source: Source, reason: str) -> str:
    """Tensors that do not fit the configuration which they suggest may be those of an unusual model."""
    is_measured = source.kind == "file" and not source.config["config"]
    return f"{reason}; or {_FIX.format(source.ref)}" if is_measured and "configuration" in reason else reason


def _load(file: str, weights: Mapping[str, Tensor], config: Source, dtype: torch.dtype) -> Loaded:
    import diffusers
    from diffusers.loaders.single_file_utils import SingleFileComponentError

    diffusers.logging.disable_progress_bar()
    folder = config.denoiser_folder()
    warnings: tuple[str, ...] = ()
    if folder and any(name.startswith(_TEXT_ENCODERS) for name in weights):
        try:
            pipeline = config.model_class().from_single_file(file, config=config.ref, dtype=dtype)
            return getattr(pipeline, folder), {"pipeline": pipeline}, ()
        except SingleFileComponentError as error:
            warnings = (f"only the {folder} of {file} was loaded: {str(error).splitlines()[0]}",)
    kind: Any = getattr(diffusers, config.config[folder][1], None) if folder else config.model_class()
    if not hasattr(kind, "from_single_file"):
        raise qplug.UsageError(f"diffusers reads no single file for {config.ref}; {_FIX.format(file)}")
    return (
        kind.from_single_file(weights, config=config.ref, subfolder=folder or None, dtype=dtype),
        {},
        warnings,
    )


def _configuration(source: Source, weights: Mapping[str, Tensor]) -> Source:
    """A file holds none. Unless the user names one, diffusers finds a repository by the tensors' names."""
    from diffusers.loaders.single_file_utils import fetch_diffusers_config, infer_diffusers_model_type

    if source.config["config"]:
        return find_source(source.config["config"])
    fix = _FIX.format(source.ref)
    # diffusers takes whatever it does not know for Stable Diffusion 1.
    has_unet = any(name.startswith("model.diffusion_model.input_blocks.") for name in weights)
    if infer_diffusers_model_type(weights) == "v1" and not has_unet:
        raise qplug.UsageError(f"diffusers does not recognize the model in {source.ref}; {fix}")
    repository = fetch_diffusers_config(weights)["pretrained_model_name_or_path"]
    try:
        return find_source(repository)
    except qplug.UsageError as error:
        reason = str(error).partition("; --model takes")[0]
        raise qplug.UsageError(f"{source.ref} needs a configuration, but {reason}; or {fix}") from error
