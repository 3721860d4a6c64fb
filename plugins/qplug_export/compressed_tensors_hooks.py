"""The export format `compressed-tensors`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import qplug
from qplug_export.refusal import require_backend

if TYPE_CHECKING:
    from torch import nn


@qplug.hookimpl
def qplug_plan_format(
    model: nn.Module, backend: str, options: Any, core_options: Mapping[str, str]
) -> Mapping[str, str]:
    from torch import nn

    from qplug_export.compressed_tensors import FORMAT, check_architecture
    from qplug_export.experts import expert_options
    from qplug_export.smoothing import foldable_options

    require_backend(FORMAT, backend, ("int4", "dense", "fp8"))
    check_architecture(model)
    has_convolutions = any(isinstance(module, nn.Conv2d) for module in model.modules())
    needed = {"embeddings": "false"} | ({"layers": "linear"} if has_convolutions else {})
    needed |= expert_options(model, backend, options, core_options.get("exclude"))
    return needed | ({"rotate": "false", **foldable_options(model, options)} if backend == "dense" else {})


@qplug.hookimpl
def qplug_write_format(
    model: nn.Module, layers: Mapping[str, qplug.Codes], companions: Mapping[str, Any], destination: Path
) -> None:
    from qplug_export.compressed_tensors import write

    write(model, layers, companions, destination)
