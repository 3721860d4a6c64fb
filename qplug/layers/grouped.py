"""Asks a backend for one runner over all of a block's experts, and tells when that has gone stale."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from qplug.layers.hub_kernels import without_hub_kernels
from qplug.layers.interception import is_intercepted
from qplug.layers.layers_state import LayersState
from qplug.layers.runner_cache import ALIGNMENT


class GroupedRunner:
    """Holds what the first layer's optional `experts_runner` gives, or `None` in `run`.

    `experts` are modules with two linear layers each, and `parts` all the modules that a call would pass.
    """

    def __init__(
        self,
        experts: Sequence[nn.Module],
        parts: Sequence[nn.Module],
        activate: Callable[[Tensor], Tensor],
        dtype: torch.dtype,
    ) -> None:
        self._dtype, self._state, self._parts = dtype, LayersState(parts), parts
        self._parameters = [each for part in parts for each in part._parameters.values() if each is not None]
        pairs = [tuple(expert.children()) for expert in experts]
        self._first = pairs[0][0]
        self.run: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
        is_plain = all(len(pair) == 2 for pair in pairs) and not any(map(is_intercepted, parts))
        if is_plain and (offer := getattr(self._first, "experts_runner", None)):
            # A backend may try the activation on the CPU, where a GPU's kernel cannot run.
            with torch.inference_mode(False), torch.no_grad(), without_hub_kernels(nn.ModuleList(parts)):
                self.run = offer(pairs, activate, dtype)

    def holds(self, dtype: torch.dtype) -> bool:
        """Return whether it was made for inputs of this dtype, and the experts are still as they were."""
        return dtype == self._dtype and self._state.holds()

    def __call__(self, inputs: Tensor, picks: Tensor, weights: Tensor) -> Tensor | None:
        """Map [tokens, features] by the picks and their weights [tokens, k], or give `None` to decline."""
        if self.run is None or is_intercepted(self._parts[0]):
            return None
        if torch.is_grad_enabled() and any(
            each.requires_grad for each in (inputs, weights, *self._parameters)
        ):
            return None
        if (
            inputs.device != self._state.addresses.tensors[0].device
            or inputs.shape[1] != self._first.in_features
        ):
            return None
        if not inputs.is_contiguous() or inputs.data_ptr() % ALIGNMENT:
            inputs = inputs.clone(memory_format=torch.contiguous_format)
        return self.run(inputs, picks.long().contiguous(), weights.float().contiguous())
