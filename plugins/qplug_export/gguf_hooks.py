"""The export format `gguf`."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import qplug
from qplug_export.refusal import require_backend

if TYPE_CHECKING:
    from torch import nn


@qplug.hookimpl
def qplug_plan_format(
    model: nn.Module, companions: Mapping[str, Any], backend: str, core_options: Mapping[str, str]
) -> Mapping[str, str]:
    _require_package()
    from qplug_export.gguf_file import describe

    require_backend("gguf", backend, ("int4", "dense"))
    describe(model, companions)
    # llama.cpp gives each 32 inputs a scale of their own, so smoothing would only widen the weights' range.
    if backend == "dense":
        return {"rotate": "false", "smooth": "false"}
    return {} if core_options["embeddings"] == "false" else {"embeddings": "unrotated"}


@qplug.hookimpl
def qplug_write_format(
    model: nn.Module, layers: Mapping[str, qplug.Codes], companions: Mapping[str, Any], destination: Path
) -> None:
    _require_package()
    from qplug_export.gguf_file import write

    write(model, layers, companions, destination)


def _require_package() -> None:
    if importlib.util.find_spec("gguf") is None:
        raise qplug.UsageError("gguf needs the package of that name: pip install 'qplug-quant[gguf]'")
