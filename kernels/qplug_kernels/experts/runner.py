"""Runs a block's experts: chooses between the two ways to multiply, and strings the launches together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qplug_kernels.decoder import rows
from qplug_kernels.decoder.terms import RmsNorm
from qplug_kernels.experts import routing
from qplug_kernels.experts.by_expert import ExpertTile, group_size
from qplug_kernels.experts.by_token import TokenTile
from qplug_kernels.experts.fp8 import rounded_for
from qplug_kernels.experts.gates import CLAMPED, gate_of
from qplug_kernels.experts.projection import Projection
from qplug_kernels.experts.terms import GivenPicks, Matrix, Picks, ScoredPicks
from qplug_kernels.runtime import PlanCache, device_info, gpu_obstacle
from qplug_kernels.weight_only.layout import BAND
from qplug_kernels.weight_only.product import KERNEL_DTYPES

# Beyond this many, sorting the picks costs less than reading an expert again for each of its tokens.
_MAX_LONE_TOKENS = 8


class GroupedExperts:
    """Gives each token the weighted sum of `narrowing(activate(widening(x)))` over its picks.

    An expert's `widening` is one matrix, or else one for the gates and one for the values. The constructor
    raises `ValueError` with the reason for experts that the kernels cannot take.
    """

    def __init__(
        self,
        widening: Sequence[Sequence[Matrix]],
        narrowing: Sequence[Matrix],
        activate: Callable[[Tensor], Tensor],
        dtype: torch.dtype,
    ) -> None:
        if len(narrowing) > routing.MAX_EXPERTS:
            raise ValueError(f"it has more than {routing.MAX_EXPERTS} experts")
        width = widening[0][0].storage.channels
        gate = gate_of(activate, width)
        # Two sources must part between bands.
        gate = gate if gate == CLAMPED or width % (2 * BAND) == 0 else None
        self._activate = None if gate else activate
        self.widening = Projection(widening, gate, dtype)
        self.narrowing = Projection([[matrix] for matrix in narrowing], None, dtype)
        self._device = device_info(self.narrowing.device)
        self._has_wgmma = self._device.is_hopper and all(
            each.storage.allows_wgmma for each in (self.widening, self.narrowing)
        )
        self._fitted: dict[tuple[int, int], tuple[TokenTile, TokenTile] | None] = {}
        self._expert_tiles: PlanCache[list[ExpertTile]] = PlanCache()
        # An overlapping launch reads the weights before it waits for the kernel in front of it.
        torch.cuda.current_stream(self.narrowing.device).synchronize()

    def __call__(
        self, x: Tensor, picks: Picks, norm: RmsNorm | None = None, addend: Tensor | None = None
    ) -> Tensor:
        """`x` and `addend` are contiguous, 16-byte aligned [tokens, features]. `norm` is applied first."""
        tiles = self._token_tiles(len(x), picks.per_token)
        if norm is not None and (not tiles or self.widening.storage.is_fp8):
            x, norm = rows.rms_norm(x, norm)[1], None
        if tiles:
            x = rounded_for(self.widening.storage, x)
            widened = self._activated(tiles[0].run(self.widening, x, picks, norm))
            return tiles[1].run(self.narrowing, widened, picks, addend=addend)
        given = routing.choose(picks) if isinstance(picks, ScoredPicks) else picks
        picked = self.multiply(x, given.experts, self.sort(given.experts))
        return routing.combine(picked, given, self.narrowing.experts, addend)

    def sort(self, experts: Tensor) -> routing.Groups:
        count = self.narrowing.experts
        return routing.sort(experts, count, group_size(experts.numel(), count, self._has_wgmma))

    def multiply(self, x: Tensor, experts: Tensor, groups: routing.Groups) -> Tensor:
        """Both products, from [tokens, features] to [tokens * picks, features]."""
        if (sizes := (groups.size, len(groups.groups))) not in self._expert_tiles.plans:
            both = (self.widening, self.narrowing)
            self._expert_tiles.add(
                sizes, [ExpertTile.fitting(each, *sizes, self._has_wgmma, self._device) for each in both]
            )
        (first, second), x = self._expert_tiles.plans[sizes], rounded_for(self.widening.storage, x)
        widened = self._activated(first.run(self.widening, x, experts, groups, is_early=False))
        return second.run(self.narrowing, widened, experts, groups, is_early=True)

    def _activated(self, widened: Tensor) -> Tensor:
        if self._activate is not None:
            widened = self._activate(widened).to(widened.dtype).contiguous()
        return rounded_for(self.narrowing.storage, widened)

    def _token_tiles(self, tokens: int, picks: int) -> tuple[TokenTile, TokenTile] | None:
        """`None` unless the tokens are so few that they seldom share an expert."""
        if tokens > max(1, min(_MAX_LONE_TOKENS, self.narrowing.experts // (4 * picks))):
            return None
        if (tokens, picks) not in self._fitted:
            first = TokenTile.fitting(self.widening, tokens, picks, False, self._device)
            second = TokenTile.fitting(self.narrowing, tokens, picks, True, self._device)
            self._fitted[tokens, picks] = (first, second) if first and second else None
        return self._fitted[tokens, picks]


def matrix_of(layer: Any) -> Matrix | None:
    """What the kernels can read of a float linear layer, or of a compressed one with an `expert_matrix`."""
    if type(layer) is torch.nn.Linear:
        return Matrix.of_floats(layer.weight.detach(), layer.bias)
    matrix: Matrix | None = layer.expert_matrix() if hasattr(layer, "expert_matrix") else None
    return matrix


def experts_runner(
    experts: Sequence[Sequence[Any]], activate: Callable[[Tensor], Tensor], dtype: torch.dtype
) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
    """Serve as the built-in layers' method of this name, which the core calls on a block's first layer.

    It gets each expert's two layers, and the function that goes between them. It returns `None` to decline,
    or else a function of `(input, picks, weights)` that gives each token the weighted sum of its experts'
    outputs. The input is [tokens, features], and the int64 picks and FP32 weights are [tokens, k]. A pick
    past the last expert adds nothing. The function must not wait for the GPU, so that a graph can replay it.
    """
    if dtype not in KERNEL_DTYPES or gpu_obstacle(experts[0][0].weight.device):
        return None
    widening, narrowing = (
        list(filter(None, map(matrix_of, layers))) for layers in zip(*experts, strict=True)
    )
    if not len(widening) == len(narrowing) == len(experts):
        return None
    try:
        grouped = GroupedExperts([[matrix] for matrix in widening], narrowing, activate, dtype)
    except ValueError:
        return None
    return lambda x, picks, weights: grouped(x, GivenPicks(picks, weights))
