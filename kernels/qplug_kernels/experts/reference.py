"""The experts' kernels in plain torch, on any device. `runner.py` gives the shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qplug_kernels.decoder.reference import rms_norm
from qplug_kernels.decoder.terms import RmsNorm
from qplug_kernels.experts.terms import GivenPicks, Matrix, Picks, ScoredPicks


def choose(scored: ScoredPicks) -> GivenPicks:
    rule, logits = scored.rule, scored.logits.float()
    experts = logits.argsort(dim=1, descending=True, stable=True)[:, : rule.top]
    weights = (logits * rule.logit_scale).softmax(1).gather(1, experts)
    if rule.normalizes:
        weights = weights / weights.sum(1, keepdim=True)
    if rule.expert_scales is not None:
        weights = weights * rule.expert_scales[experts]
    if scored.shared_logits is not None:
        experts = torch.nn.functional.pad(experts, (0, 1), value=logits.shape[1])
        weights = torch.cat([weights, scored.shared_logits.float().sigmoid()], 1)
    return GivenPicks(experts, weights * rule.gain)


@dataclass(frozen=True)
class ReferenceExperts:
    widening: Sequence[Sequence[Matrix]]
    narrowing: Sequence[Matrix]
    activate: Callable[[Tensor], Tensor]
    dtype: torch.dtype

    def __call__(
        self, x: Tensor, picks: Picks, norm: RmsNorm | None = None, addend: Tensor | None = None
    ) -> Tensor:
        experts, weights = choose(picks) if isinstance(picks, ScoredPicks) else picks
        x = x if norm is None else rms_norm(x, norm)[1]
        total = x.new_zeros((len(x), self.narrowing[0].storage.channels), dtype=torch.float32)
        for index, (widening, narrowing) in enumerate(zip(self.widening, self.narrowing, strict=True)):
            tokens, places = (experts == index).nonzero().unbind(1)
            if len(tokens):
                widened = torch.cat([matrix.reference(x[tokens]) for matrix in widening], 1)
                output = narrowing.reference(self.activate(widened.float()).to(x.dtype))
                total.index_add_(0, tokens, output * weights[tokens, places, None])
        return (total if addend is None else total + addend).to(x.dtype)
