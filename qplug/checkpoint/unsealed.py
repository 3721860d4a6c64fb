"""Opens a save with no manifest, as `save_pretrained` once wrote, or as a float pipeline may hold one."""

from __future__ import annotations

from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from qplug.checkpoint import sentence_files
from qplug.checkpoint.libraries import model_class
from qplug.checkpoint.library_form import METHOD, SavedConfig
from qplug.checkpoint.manifest import MANIFEST, ModelEntry
from qplug.errors import CheckpointError
from qplug.json_format import read_json

DENOISERS = ("transformer", "unet")
_ROLE_FILES = {
    "pipeline": "model_index.json",
    "tokenizer": "tokenizer_config.json",
    "processor": "*processor_config.json",
    sentence_files.ROLE: sentence_files.MODULES,
}


def find_unsealed(folder: Path) -> ModelEntry | None:
    """The compressed model of a folder with no manifest. Of a pipeline's, the denoiser comes first."""
    if (folder / MANIFEST).exists():
        return None
    subfolders = ["."]
    if (folder / _ROLE_FILES["pipeline"]).is_file():
        subfolders = [*DENOISERS, *sorted(path.name for path in folder.iterdir() if path.is_dir())]
    for subfolder in subfolders:
        if declares_layers(folder / subfolder):
            config = _config(folder / subfolder)
            if "_class_name" in config:
                return ModelEntry("diffusers", config["_class_name"], subfolder, None)
            return ModelEntry("transformers", config["architectures"][0], subfolder, None)
    return None


def declares_layers(folder: Path) -> bool:
    """Whether the folder's `config.json` lists compressed layers."""
    return bool((_config(folder).get("quantization_config") or {}).get("quant_method") == METHOD)


def load_unsealed(
    folder: Path, entry: ModelEntry, skeleton: nn.Module | None, device: torch.device | str | None
) -> nn.Module:
    if skeleton is not None:
        raise CheckpointError(
            f"{folder} has no {MANIFEST}, and so takes no model=; "
            "leave that out, or call from_pretrained of the model's class"
        )
    folder = folder / entry.config_folder
    options: dict[str, Any] = {"device_map": device and {"": torch.device(device)}}
    if entry.library == "diffusers":
        # Its config records no dtype.
        layers = SavedConfig.from_dict(_config(folder)["quantization_config"]).layers
        options["dtype"] = getattr(torch, next((layer.dtype for layer in layers.values()), "float32"))
    else:
        # transformers would download kernels for a GPU, which `qplug.load` does for no other checkpoint.
        options["use_kernels"] = False
    return cast(nn.Module, model_class(entry).from_pretrained(folder, use_safetensors=True, **options))


def companion_roles(folder: Path) -> list[str]:
    return [role for role, pattern in _ROLE_FILES.items() if any(folder.glob(pattern))]


def _config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    config: dict[str, Any] = read_json(path) if path.is_file() else {}
    return config
