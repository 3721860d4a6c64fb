"""A branch's linear layers with the norm before them, and the gate or the addition after them.

Each takes the most that its layers can fuse, and leaves the rest to the decoder's own kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import qplug
from qplug_fusion.language.parts import Residual, like_of
from qplug_kernels.decoder import rows
from qplug_kernels.decoder.terms import Pending, RmsNorm
from qplug_kernels.steps import Steps
from qplug_kernels.weight_only.float_product import FloatProduct
from qplug_kernels.weight_only.normed_product import NormedProduct


class Reading:
    """Layers that read the normalized residual. With a `gate` they give one output."""

    def __init__(self, norm: RmsNorm, layers: Sequence[nn.Linear], gate: str | None = None) -> None:
        self._layers, self.norm, self._gate = layers, norm, gate
        self._with_norm, self._without_norm = _fused(layers, norm, gate), _fused(layers, None, gate)

    def __call__(self, residual: Residual) -> tuple[Tensor, list[Tensor]]:
        """Give the whole residual, and the outputs."""
        x, _, outputs = self.keeping_norm(residual)
        return x, outputs

    def keeping_norm(self, residual: Residual) -> tuple[Tensor, Tensor | None, list[Tensor]]:
        """Give those, and between them the normalized residual if it had to be written out."""
        (x, pending), fused = residual, self._with_norm
        if pending is None and fused and _takes(fused, x):
            return x, None, _listed(fused(x))
        if pending and isinstance(fused, NormedProduct) and (joined := fused.after_joining(x, pending)):
            return joined[0], None, joined[1]
        x, normalized = rows.rms_norm(x, self.norm, pending)
        if self._without_norm and _takes(self._without_norm, x):
            return x, normalized, _listed(self._without_norm(normalized))
        outputs = [_call(layer, normalized) for layer in self._layers]
        if self._gate:
            gates, values = outputs if len(outputs) == 2 else outputs[0].chunk(2, -1)
            outputs = [rows.apply_gate(gates, values, self._gate)]
        return x, normalized, outputs


class Writing:
    """A layer whose output joins the residual as `Pending` describes it."""

    def __init__(
        self,
        layer: nn.Linear,
        after: RmsNorm | None = None,
        addend_gain: float = 1,
        gain: Tensor | None = None,
    ) -> None:
        self.layer, self._joining = layer, (after, addend_gain, gain)
        self._is_plain = after is None and addend_gain == 1 and gain is None
        self._fused = _fused([layer], None, None)

    def project(self, x: Tensor) -> Tensor:
        output: Tensor = self._fused(x) if self._fused and _takes(self._fused, x) else _call(self.layer, x)
        return output

    def __call__(self, x: Tensor, residual: Tensor) -> Residual:
        if self._is_plain and self._fused and _takes(self._fused, x):
            return Residual(self._fused(x, residual))
        return Residual(residual, Pending((self.project(x),), *self._joining))


def _fused(layers: Sequence[nn.Linear], norm: RmsNorm | None, gate: str | None) -> Callable[..., Any] | None:
    first, *others = layers
    if isinstance(first, qplug.QuantizedLinear):
        module, offset = (None, 0.0) if norm is None else (_as_module(norm), norm.offset)
        return Steps(module, others=others, glu=gate, norm_offset=offset).ask(first, like_of(first))
    is_float = all(type(layer) is nn.Linear and layer.weight.is_cuda for layer in layers)
    return FloatProduct.of(layers, like_of(first), norm, gate) if is_float else None


def _as_module(norm: RmsNorm) -> nn.RMSNorm:
    module = nn.RMSNorm(len(norm.weight), norm.epsilon, device="meta")
    module.weight = nn.Parameter(norm.weight, requires_grad=False)
    return module


def _takes(fused: Callable[..., Any], x: Tensor) -> bool:
    return not isinstance(fused, FloatProduct) or fused.takes(x)


def _listed(outputs: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def _call(layer: nn.Linear, x: Tensor) -> Tensor:
    """A stranger's layer may give its output in any form, and the kernels take only one."""
    output: Tensor = layer(x)
    is_plain = output.dtype == x.dtype and output.is_contiguous() and output.data_ptr() % 16 == 0
    return output if is_plain else output.to(x.dtype, memory_format=torch.contiguous_format, copy=True)
