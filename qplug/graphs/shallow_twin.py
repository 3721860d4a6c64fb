"""A second module over the same children, tensors and hooks, whose own attributes can be changed."""

from __future__ import annotations

from typing import Any

from torch import nn


def shallow_twin(module: nn.Module, **changes: Any) -> Any:
    """Give one with these attributes changed. `copy.copy` would go through the module's pickling."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **changes)
    return twin
