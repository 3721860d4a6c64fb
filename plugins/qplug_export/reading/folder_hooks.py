"""Reads a folder of safetensors files in compressed-tensors, GPTQ, AWQ, FP8 or MXFP4."""

from __future__ import annotations

import importlib
import json
from pathlib import Path
from typing import Any

import qplug

# The module that reads each `quant_method`.
_READERS = {
    "awq": "awq",
    "compressed-tensors": "compressed_tensors",
    "fp8": "fp8",
    "gptq": "gptq",
    "mxfp4": "mxfp4",
}
# These tools once kept their settings beside `config.json`.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


@qplug.hookimpl
def qplug_read_format(path: Path) -> qplug.StoredModel | None:
    settings = _settings(path)
    if (reader := _READERS.get(str(settings.get("quant_method")).lower())) is None:
        return None
    from qplug_export.reading.folder import TensorFolder, stored_model

    tensors = importlib.import_module(f"{__package__}.{reader}").tensors(TensorFolder(path), settings)
    return stored_model(path, tensors)


def _settings(folder: Path) -> dict[str, Any]:
    config = _read(folder / "config.json")
    for part in (config, config.get("text_config") or {}):
        if settings := part.get("quantization_config") or part.get("compression_config"):
            return dict(settings)
    for name, method in _OWN_FILES.items():
        if config and (settings := _read(folder / name)):
            return {"quant_method": method, **settings}
    return {}


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise qplug.CheckpointError(f"{path} is no JSON object: {error}") from error
