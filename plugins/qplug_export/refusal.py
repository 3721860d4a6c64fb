"""Why a model cannot be exported."""

from __future__ import annotations

from typing import Any

import qplug


def require_backend(format: str, backend: str, held: tuple[str, ...]) -> None:
    """Other people's backends pass, since they may offer codes that the format holds."""
    if backend in {"bnb", "bsr", "dense", "float", "fp8", "int4", "sparse", "spqr"} - set(held):
        raise qplug.UsageError(f"{format} has no scheme for {backend}; quantize as {' or '.join(held)}")


def require_plain_transformer(format: str, model: Any) -> None:
    import transformers

    if not isinstance(model, transformers.PreTrainedModel):
        raise qplug.UsageError(
            f"{format} holds transformers models, and {type(model).__name__} is none; use qplug.save"
        )
    if any(hasattr(type(module), "adapter_layer_names") for module in model.modules()):
        raise qplug.UsageError(f"{format} holds no adapters; merge them into the float model first")
