"""Gated DeltaNet as a layer's mixer, with its recurrent state and the last inputs of its convolution."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from qplug_fusion.language.batch import Batch
from qplug_fusion.language.parts import Residual, Unsupported
from qplug_fusion.language.projections import Reading, Writing
from qplug_kernels.decoder import delta_rule
from qplug_kernels.decoder.terms import DeltaRule, DeltaState


@dataclass(frozen=True)
class DeltaNet:
    """`inputs` gives Q, K and V side by side, the norm's gates, the rule's strengths and its steps."""

    inputs: Reading
    rule: DeltaRule
    output: Writing
    window = None

    def new_state(self, batch: Batch) -> Recurrence:
        step, most = delta_rule.WIDTH_STEP, delta_rule.MAX_WIDTH
        if any(width % step or width > most for width in (self.rule.key_width, self.rule.value_width)):
            raise Unsupported(f"its linear heads are no multiple of {step} wide, or wider than {most}")
        if self.rule.taps.dtype != batch.like.dtype:
            raise Unsupported("its convolutions differ from its embedding in dtype")
        return Recurrence(self.rule, batch)

    def __call__(self, residual: Residual, state: Recurrence, is_prompt: bool) -> Residual:
        x, projections = self.inputs(residual)
        return self.output(delta_rule.apply_delta_rule(projections, self.rule, state.held, is_prompt), x)


class Recurrence:
    """The state of one such layer, whose size does not depend on the length of the sequences."""

    is_recurrent = True

    def __init__(self, rule: DeltaRule, batch: Batch) -> None:
        shape = (batch.size, rule.value_heads, rule.value_width, rule.key_width)
        history, state = (
            batch.like.new_zeros(batch.size, *rule.taps.T.shape),
            batch.like.new_zeros(shape, dtype=torch.float32),
        )
        self.held, self._batch = DeltaState(history, state, batch.padding, batch.slot), batch

    def grow(self) -> None:
        """There is nothing to grow."""

    def copy_to(self, cache: Any, index: int, length: int) -> None:
        # transformers has the convolution's inputs in order, and the state with the keys' axis first.
        cache.update_conv_state(self.held.history.roll(-self._batch.lead - length, 1).mT, index)
        cache.update_recurrent_state(self.held.state.mT.contiguous(), index)
        # In newer transformers the layer counts its tokens, and has just counted only those of the history.
        if hasattr(layer := cache.layers[index], "cumulative_length_linear"):
            layer.cumulative_length_linear.fill_(length)

    def copy_from(self, layer: Any, length: int) -> None:
        self.held.history.copy_(layer.conv_states[0].mT.roll(length, 1))
        self.held.state.copy_(layer.recurrent_states[0].mT)
