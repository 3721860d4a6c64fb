"""Lets a product that applies a norm also add what waits to join the residual, which saves a launch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from qplug_kernels.decoder.rows import VECTOR, PendingKind, pending_field
from qplug_kernels.decoder.terms import Pending, RmsNorm
from qplug_kernels.runtime import PlanCache
from qplug_kernels.weight_only.matvec import THREADS, Matvec
from qplug_kernels.weight_only.product import Layer, ProductLaunch, Shape


class NormedProduct:
    """Layers that read one input, perhaps with a norm before them and a gate after them."""

    def __init__(self, layers: Sequence[Layer], norm: RmsNorm | None, gate: str | None) -> None:
        self._layers, self._norm, self._gate = layers, norm, gate
        self._joining: PlanCache[ProductLaunch | None] = PlanCache()

    def after_joining(self, x: Tensor, pending: Pending) -> tuple[Tensor, list[Tensor]] | None:
        """Give the residual `x` once it has taken in what is pending, and the outputs for its norm.

        The result is `None` unless `x` is one token, whose row and addends fit in a block's registers.
        """
        kind, features = PendingKind.of(pending), x.shape[-1]
        if self._norm is None or x.numel() > features or features * kind.addends > 2 * VECTOR * THREADS:
            return None
        if kind not in self._joining.plans:
            matvec = self._matvec(x)
            self._joining.add(kind, matvec.prepare(self._layers, self._norm, kind) if matvec else None)
        if (product := self._joining.plans[kind]) is None:
            return None
        product.launch.params.pending = pending_field(pending, total := torch.empty_like(x))
        return total, product(x)

    def _shape(self, x: Tensor) -> Shape:
        channels = tuple(layer.channels for layer in self._layers)
        return Shape(x.numel() // x.shape[-1], x.shape[-1], channels, x.dtype, self._gate)

    def _matvec(self, x: Tensor) -> Matvec | None:
        """The kernel for few tokens, if it is the one to take this input."""
        raise NotImplementedError
