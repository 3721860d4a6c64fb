"""Makes a backend's own `nn.Module` a better stand-in for the `nn.Linear` that it replaces."""

from __future__ import annotations

import functools
from collections.abc import Callable
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from qplug.layers.base import map_nested
from qplug.layers.linear_and_conv import linear_output_shape
from qplug.layers.mixin import Mixin
from qplug.layers.pickles import new_mixed_module
from qplug.layers.weight_view import WeightView


class ForeignLinear(Mixin):
    """Checks inputs, keeps the graph whole, and supplies `weight` and `bias` where the module has none."""

    pickled_as = "linear"
    in_features: int
    out_features: int
    _weight_dtype: torch.dtype
    _has_bias: bool

    @classmethod
    def _mixed_bases(cls, own: type) -> tuple[type, ...]:
        return cls, own, nn.Linear

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if input.is_nested:
            return map_nested(self.forward, input)
        shape = linear_output_shape(input.shape, self.in_features, self.out_features)
        if input.numel() == 0:
            return nn.functional.linear(input, input.new_zeros(()).expand(shape[-1], self.in_features))
        output: Tensor = super().forward(input.contiguous(), *args, **kwargs)
        if torch.is_grad_enabled() and input.requires_grad and not output.requires_grad:
            output = _MeasuredGradient.apply(output, input, self)  # type: ignore[no-untyped-call]
        return output

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "weight":
                shape = (self.out_features, self.in_features)
                return WeightView(shape, self._weight_dtype, self._probe(0).device, self._measure_weight)
            if name == "bias":
                return self._respond(self._probe(1))[0] if self._has_bias else None
            raise

    def extra_repr(self) -> str:
        return self.own_class.extra_repr(self)

    def _probe(self, rows: int) -> Tensor:
        held = next(chain(self.buffers(), self.parameters()), None)
        device = None if held is None else held.device
        return torch.zeros(rows, self.in_features, dtype=self._weight_dtype, device=device)

    @torch.no_grad()
    def _respond(self, input: Tensor) -> Tensor:
        output: Tensor = super().forward(input)
        return output

    def _measure_weight(self) -> Tensor:
        """Work out the weight [N, K] from the module's response to each unit vector."""
        units = self._probe(self.in_features).fill_diagonal_(1)
        return (self._respond(units) - self._respond(self._probe(1))).T.to(self._weight_dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._weight_dtype = fn(self._probe(0)).dtype
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self


class _MeasuredGradient(torch.autograd.Function):
    """Joins an output that lost its graph to the input. The weight is measured only on the way back."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, input: Tensor, module: ForeignLinear) -> Tensor:
        ctx.module = module
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, gradient @ ctx.module._measure_weight().to(gradient.dtype), None


def make_drop_in(module: nn.Module, layer: nn.Linear) -> None:
    """Make the module an `nn.Linear` like `layer`, unless it is one already or TorchScript has frozen it."""
    if isinstance(module, nn.Linear | torch.jit.ScriptModule):
        return
    vars(module).update(
        in_features=layer.in_features,
        out_features=layer.out_features,
        _weight_dtype=layer.weight.dtype,
        _has_bias=layer.bias is not None,
    )
    ForeignLinear.mix_into(module)


_new_drop_in = functools.partial(new_mixed_module, ForeignLinear)  # Old pickles hold this name.
