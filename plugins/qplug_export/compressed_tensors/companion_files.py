"""Writes the files of a transformers checkpoint that hold no weights."""

from __future__ import annotations

import contextlib
import copy
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

_LEGACY_TEMPLATE = "chat_template.json"
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    _LEGACY_TEMPLATE,
)


def write_companions(
    model: Any, companions: Mapping[str, Any], folder: Path, quantization: Mapping[str, Any] | None
) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    vars(config).pop("quantization_config", None)
    if quantization:
        config.quantization_config = quantization
    generation = model.generation_config if model.can_generate() else None
    for extra in (config, generation, companions.get("tokenizer"), companions.get("processor")):
        if extra is not None:
            extra.save_pretrained(folder)
    if "processor" not in companions:
        _copy_processor_files(model, folder)


def _copy_processor_files(model: Any, folder: Path) -> None:
    """The servers need the source's processor even where it was not given, or needs a library to load."""
    revision = getattr(model.config, "_commit_hash", None)
    for name in _PROCESSOR_FILES if model.name_or_path else ():
        with contextlib.suppress(OSError, ValueError, KeyError):
            found = cached_file(model.name_or_path, name, revision=revision, local_files_only=True)
            if found and name == _LEGACY_TEMPLATE:
                # transformers refuses a folder with both forms, and the processor's is the one for images.
                template = json.loads(Path(found).read_bytes())["chat_template"]
                (folder / "chat_template.jinja").write_text(template, "utf-8")
            elif found:
                shutil.copyfile(found, folder / name)
