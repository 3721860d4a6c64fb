"""Refuses a model that no variant would make fit into GGUF."""

from __future__ import annotations

from typing import Any

import qplug
from qplug_export.compressed_tensors import rules as compressed_tensors_rules
from qplug_export.refusal import SAVE_INSTEAD


def unheld(model: Any, reason: str) -> qplug.UsageError:
    """Make a refusal that names compressed-tensors only if that format holds the model."""
    try:
        compressed_tensors_rules.check_architecture(model, {})
        variants = compressed_tensors_rules.RULES.variants(model)
    except qplug.UsageError:
        variants = []
    other = f"export to compressed-tensors, and quantize as {' or '.join(variants)}"
    return qplug.UsageError(f"{reason}; {other if variants else SAVE_INSTEAD}")
