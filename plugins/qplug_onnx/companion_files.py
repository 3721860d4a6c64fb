"""Writes the files beside the graph, from which optimum and sentence-transformers build a model around it."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel


def write_companions(model: Any, companions: Mapping[str, Any], folder: Path) -> None:
    if isinstance(model, PreTrainedModel):
        config = copy.deepcopy(model.config)
        vars(config).pop("quantization_config", None)
        config.update({"architectures": [type(model).__name__], "dtype": torch.float32})
        config.save_pretrained(folder)
    for each in (tokenizer_of(companions), companions.get("processor")):
        if each is not None:
            each.save_pretrained(folder)
    if (path := folder / "tokenizer_config.json").exists():
        settings = _for_either_transformers(json.loads(path.read_bytes()))
        path.write_text(json.dumps(settings, indent=2, ensure_ascii=False), "utf-8")


def tokenizer_of(companions: Mapping[str, Any]) -> Any:
    """Give the one that was passed, or else that of a `SentenceTransformer`, or `None`."""
    return companions.get("tokenizer", getattr(companions.get("sentence_transformer"), "tokenizer", None))


def _for_either_transformers(settings: dict[str, Any]) -> dict[str, Any]:
    """Spell a tokenizer's settings so that transformers 4 reads them too, which optimum runs on."""
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return settings
