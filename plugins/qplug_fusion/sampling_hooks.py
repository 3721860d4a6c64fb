"""The entry point that draws the decode loop's tokens with qplug's own kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING

import qplug

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor


@qplug.hookimpl
def qplug_build_sampler(
    logits: Tensor, top_k: int | None, top_p: float | None, min_p: float | None
) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
    from qplug_kernels.runtime import gpu_obstacle
    from qplug_kernels.sampling.top_k import MAX_TOP_K, MAX_VOCABULARY, TopKSampler

    if top_k is None or top_k > MAX_TOP_K or logits.shape[1] > MAX_VOCABULARY or gpu_obstacle(logits.device):
        return None
    return TopKSampler(top_k, 1.0 if top_p is None else top_p, min_p or 0.0)
