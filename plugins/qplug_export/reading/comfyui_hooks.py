"""Reads a `.safetensors` file of ComfyUI's that has scaled weights, or that qplug exported."""

from __future__ import annotations

from pathlib import Path

import qplug


@qplug.hookimpl
def qplug_read_format(path: Path) -> qplug.StoredModel | None:
    if path.suffix.lower() != ".safetensors" or not path.is_file():
        return None
    from qplug_export.reading.comfyui import stored_model

    return stored_model(path)
