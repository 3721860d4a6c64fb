"""Writes the files beside the graph, from which optimum and sentence-transformers build a model around it."""

from __future__ import annotations

import copy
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
    for role in ("tokenizer", "processor"):
        if role in companions:
            companions[role].save_pretrained(folder)
