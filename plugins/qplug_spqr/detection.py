"""Tells whether a folder or a hub repository holds an SpQR model. Importing this imports no torch."""

from __future__ import annotations

import json
from pathlib import Path

UNQUANTIZED_FILE = "not_quantized_weights.pt"
CONFIG_FILE = "config.json"


def holds_spqr(ref: str) -> bool:
    """False too for what cannot be read: the plugin for ordinary models then says why."""
    folder = Path(ref).expanduser()
    if (folder / UNQUANTIZED_FILE).is_file():
        return True
    if not folder.is_dir() and ref.count("/") != 1:
        return False
    try:
        path = folder / CONFIG_FILE if folder.is_dir() else _download_config(ref)
        return bool(json.loads(path.read_bytes())["quantization_config"]["quant_method"] == "spqr")
    except Exception:
        return False


def local_folder(ref: str) -> Path:
    """The folder itself, or a repository's download without its code and its pickles."""
    if (folder := Path(ref).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(ref, allow_patterns=["*.json", "*.safetensors", "*.model", "*.txt", "*.jinja"])
    )


def _download_config(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, CONFIG_FILE))
