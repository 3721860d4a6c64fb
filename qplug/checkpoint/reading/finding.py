"""Finds the files of a checkpoint, and the plugin that can read them."""

from __future__ import annotations

import itertools
import os
from pathlib import Path

from qplug.checkpoint.library_form import METHOD
from qplug.errors import CheckpointError, PluginError, explained
from qplug.file_names import HUB_NAME, parts_pattern
from qplug.json_format import read_json
from qplug.registry import FORMATS, READERS, load_plugins
from qplug.stored_model import StoredModel

# A repository such as gpt-oss's keeps further copies of the weights in subfolders and in other formats.
_OTHER_COPIES = ["*/*", "*.bin", "*.pt", "*.pth", "*.gguf", "*.onnx"]


def local_path(ref: str | os.PathLike[str]) -> Path:
    """A text of the form org/name or org/name/file.gguf is on the hub, unless there is such a path."""
    match = HUB_NAME.fullmatch(ref) if isinstance(ref, str) else None
    file: str | None = match["file"] if match else None
    is_local_file = file and (not file.endswith(".gguf") or Path(ref).parent.exists())
    if match is None or Path(ref).exists() or is_local_file:
        return Path(ref).expanduser()
    from huggingface_hub import snapshot_download

    with explained(f"{ref} is no {'file' if file else 'folder'}, and the hub did not give it"):
        if file:
            return Path(snapshot_download(match["repository"], allow_patterns=parts_pattern(file)), file)
        method = quantization_method(Path(snapshot_download(str(ref), allow_patterns="config.json")))
        return Path(
            snapshot_download(str(ref), ignore_patterns=None if method in (None, METHOD) else _OTHER_COPIES)
        )


def quantization_method(folder: Path) -> str | None:
    """The `quant_method` that the folder's `config.json` names."""
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    method = (config.get("quantization_config") or {}).get("quant_method")
    return method and str(method)


def find_stored(path: Path) -> StoredModel | None:
    """Ask each plugin that reads. One that cannot be imported matters only if no other knows the files."""
    broken = []
    for plugin in itertools.chain(load_plugins(FORMATS), load_plugins(READERS)):
        if isinstance(plugin, PluginError):
            broken.append(plugin)
        elif isinstance(stored := plugin.hook.qplug_read_format(path=path), StoredModel):
            return stored
        elif stored is not None:
            raise PluginError(f"qplug_read_format of {plugin.name!r} must return a qplug.StoredModel or None")
    if broken and (path.is_file() or quantization_method(path)):
        raise CheckpointError(f"no plugin reads {path}, but {broken[0]}")
    return None


def is_readable(ref: str | os.PathLike[str]) -> bool:
    """Whether a format plugin takes this file, folder or hub name for its own, so `qplug.load` reads it.

    Raises `CheckpointError` if one does, but finds it damaged or in a scheme that it cannot honour.
    """
    with explained(f"cannot load {ref}"):
        return find_stored(local_path(ref)) is not None
