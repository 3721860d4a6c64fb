"""Reads a `.gguf` file, any part of a split one, or a folder that holds one model so."""

from __future__ import annotations

import importlib.util
import re
from pathlib import Path

import qplug

_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")


@qplug.hookimpl
def qplug_read_format(path: Path) -> qplug.StoredModel | None:
    if (file := _model_file(path)) is None:
        return None
    if importlib.util.find_spec("gguf") is None:
        raise qplug.UsageError(f"{file} needs the package gguf: pip install 'qplug-quant[gguf]'")
    from qplug_export.reading.gguf_model import stored_model

    return stored_model(file)


def _model_file(path: Path) -> Path | None:
    if path.is_file():
        # A file in the hub's cache, or in Ollama's, has no suffix.
        with path.open("rb") as file:
            return path if file.read(4) == b"GGUF" or path.suffix.lower() == ".gguf" else None
    if (path / "config.json").exists() and any(path.glob("*.safetensors")):
        return None
    files = sorted(path.glob("*.gguf"))
    files = [each for each in files if "mmproj" not in each.name and not _LATER_PART.search(each.name)]
    if len(files) > 1 and not (path / "config.json").exists():
        raise qplug.CheckpointError(f"{path} holds {len(files)} models; name one, such as {files[0]}")
    return files[0] if len(files) == 1 and not any(path.glob("pytorch_model*")) else None
