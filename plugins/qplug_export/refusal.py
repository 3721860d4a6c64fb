"""Why a model cannot be exported."""

from __future__ import annotations

from typing import Any

import qplug

SAVE_INSTEAD = "leave out --export, or use qplug.save"


def require_plain_transformer(format: str, model: Any) -> None:
    import transformers

    if not isinstance(model, transformers.PreTrainedModel):
        raise qplug.UsageError(
            f"{format} holds transformers models, and {type(model).__name__} is none; {SAVE_INSTEAD}"
        )
    if any(hasattr(type(module), "adapter_layer_names") for module in model.modules()):
        raise qplug.UsageError(f"{format} holds no adapters; merge them into the float model first")
