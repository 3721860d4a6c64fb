"""What sentence-transformers keeps beside a transformers model: its pooling, prompts and further layers.

Without them that library pools by the mean and does not normalize, and the embeddings change in silence.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from torch import nn

from qplug.layers.label import compressed_layers

ROLE = "sentence_transformer"
MODULES = "modules.json"
_USUAL_CLASS = re.compile(r"^sentence_transformers\.[\w.]+\.(Transformer|Pooling|Dense|Normalize)$")


def inner_model(model: Any) -> nn.Module | None:
    """The transformers model of a `SentenceTransformer`, if it holds all parameters and compressed layers."""
    inner = compressed_part(model) if hasattr(model, "encode") else None
    return None if inner is None or any(list(each.parameters()) for each in list(model)[1:]) else inner


def compressed_part(model: nn.Module) -> nn.Module | None:
    """The transformers model of a `SentenceTransformer` or `CrossEncoder`, if nothing else is compressed."""
    if not (isinstance(model, nn.Sequential) and hasattr(model, "save_pretrained") and len(model)):
        return None
    first, *others = model
    if any(any(compressed_layers(each)) for each in others):
        return None
    inner: nn.Module | None = getattr(first, "auto_model", None)
    return inner


def write(folder: Path, companion: Any) -> None:
    """`companion` is a `SentenceTransformer`, or a folder that holds one."""
    if isinstance(companion, str | os.PathLike):
        _copy(Path(companion), folder)
        return
    with tempfile.TemporaryDirectory(dir=folder) as whole:
        companion.save_pretrained(whole, create_model_card=False)
        _copy(Path(whole), folder)
    # An export's format may have written it in a way of its own.
    if not (folder / "tokenizer_config.json").exists():
        companion.tokenizer.save_pretrained(folder)


def export(folder: Path, companion: Any) -> None:
    """Write the files under the first names of the usual classes, which every release of the library knows.

    It must be an older one where it runs on optimum.
    """
    write(folder, companion)
    modules = json.loads((folder / MODULES).read_bytes())
    for module in modules:
        module["type"] = _USUAL_CLASS.sub(r"sentence_transformers.models.\1", module["type"])
    (folder / MODULES).write_text(json.dumps(modules, indent=2), "utf-8")


def exported_bytes(companion: Any) -> int:
    with tempfile.TemporaryDirectory() as folder:
        export(Path(folder), companion)
        return sum(path.stat().st_size for path in Path(folder).rglob("*"))


def _copy(source: Path, folder: Path) -> None:
    subfolders = {module["path"] for module in json.loads((source / MODULES).read_bytes())}
    for path in source.iterdir():
        if path.is_dir() and path.name in subfolders:
            shutil.copytree(path, folder / path.name, copy_function=shutil.copyfile)
        elif path.name == MODULES or path.match("*sentence_*.json"):
            shutil.copyfile(path, folder / path.name)
