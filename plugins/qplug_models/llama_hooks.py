"""`--model llama-8b`: a language model of Llama-3-8B's shape, with seeded random weights."""

from __future__ import annotations

import importlib
import re
from typing import TYPE_CHECKING

import qplug

if TYPE_CHECKING:
    import torch

_NAME = "llama-8b"


@qplug.hookimpl
def qplug_prepare_model(ref: str) -> None:
    if ref.partition(":")[0] == _NAME:
        importlib.import_module("qplug_models.llama")


@qplug.hookimpl
def qplug_build_model(
    ref: str, device: torch.device, dtype: torch.dtype, seed: int, settings: qplug.Settings
) -> qplug.Workload | None:
    name, has_option, option = ref.partition(":")
    if name != _NAME:
        return None
    layers = re.fullmatch(r"layers=([1-9][0-9]*)", option)
    if has_option and layers is None:
        raise qplug.UsageError(f"{name} takes only a number of layers, as in {name}:layers=2, not {option!r}")

    from qplug_models.llama import llama_workload

    return llama_workload(int(layers[1]) if layers else None, device, dtype, seed, settings)
