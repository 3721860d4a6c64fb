"""Finds the attention over long sequences in a model's call, which can be most of its time."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from qplug.records import Workload

_MIN_TOKENS = 2048


def long_attention_widths(workload: Workload) -> tuple[int, ...]:
    """Make the timed call, and give the widths of the heads that attend over many tokens with no mask."""
    # A model that cannot be called is reported by the baseline's row.
    with contextlib.suppress(Exception), torch.no_grad(), _Widths() as widths:
        workload.model(*workload.args, **workload.kwargs)
    return tuple(sorted(widths.found))


class _Widths(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention:
            self._note(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _note(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **_: Any,
    ) -> None:
        if attn_mask is None and not is_causal and min(query.shape[-2], key.shape[-2]) >= _MIN_TOKENS:
            self.found.add(query.shape[-1])
