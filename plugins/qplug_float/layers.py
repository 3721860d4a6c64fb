"""torch's own layers, as they are or in another floating-point type."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import qplug

IMPLEMENTATION = "torch"
# A compressed layer's tensors are contiguous, so a channels-last weight is stored as [N, R, S, C].
_CAST, _CAST_CHANNELS_LAST = "values", "values_channels_last"


@dataclass(frozen=True)
class CastRunner:
    """Casts the input to the type of the weight, and the output back."""

    operation: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    weight: Tensor
    bias: Tensor | None

    @property
    def implementation(self) -> str:
        return f"{IMPLEMENTATION} {str(self.weight.dtype).removeprefix('torch.')}"

    def __call__(self, input: Tensor) -> Tensor:
        dtype = self.weight.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return self.operation(input.to(dtype), self.weight, bias).to(input.dtype)


class CastLayer(nn.Module):
    def build_runner(self) -> CastRunner:
        raise NotImplementedError

    def dequantize(self) -> Tensor:
        return self.build_runner().weight.to(torch.float32, copy=True)

    def forward(self, input: Tensor) -> Tensor:
        # The base shows torch.compile one opaque operator, and a control has to be open to fusion.
        output: Tensor = (self.build_runner() if torch.compiler.is_compiling() else super().forward)(input)
        return output


class CastLinear(CastLayer, qplug.QuantizedLinear):  # type: ignore[misc, override]
    values: Tensor

    def build_runner(self) -> CastRunner:
        return CastRunner(functional.linear, self.values, self.bias)

    def dequantize_rows(self, rows: Tensor) -> Tensor:
        return functional.embedding(rows, self.values).float()


class CastConv2d(CastLayer, qplug.QuantizedConv2d):  # type: ignore[override]
    values: Tensor
    values_channels_last: Tensor

    def build_runner(self) -> CastRunner:
        weight = self.values if _CAST in self._buffers else self.values_channels_last.movedim(3, 1)
        geometry = {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}
        return CastRunner(functools.partial(functional.conv2d, **geometry), weight, self.bias)


def convert(layer: nn.Linear | nn.Conv2d, dtype: str | None, channels_last: bool) -> nn.Module | qplug.Skip:
    if dtype is None or getattr(torch, dtype) == layer.weight.dtype:
        return _plain(layer, dict(layer.named_parameters()))
    if isinstance(layer, nn.Conv2d) and layer.padding_mode != "zeros":
        return qplug.Skip("padding other than zeros")
    values = layer.weight.to(getattr(torch, dtype))
    if not values.isfinite().all():
        return qplug.Skip(f"weights beyond the range of {dtype}")
    return _cast(layer, _stored(values, channels_last))


def restore(layer: nn.Linear | nn.Conv2d, tensors: Mapping[str, Tensor], channels_last: bool) -> nn.Module:
    """Raises `ValueError` unless `tensors` fit `layer`, which is on the meta device."""
    template: dict[str, Tensor] = dict(layer.named_parameters())
    if "weight" not in tensors:
        template |= _stored(template.pop("weight"), channels_last)
    expected, found = ({name: [*each.shape] for name, each in part.items()} for part in (template, tensors))
    if found != expected:
        raise ValueError(f"expected the tensors {expected}, but found {found}")
    if not all(tensor.is_floating_point() for tensor in tensors.values()):
        raise ValueError("the tensors must be floating-point")
    return _plain(layer, tensors) if "weight" in tensors else _cast(layer, tensors)


def make_channels_last(model: nn.Module) -> None:
    """Like `model.to(memory_format=...)`, which would refuse a model that also has 3-D convolutions."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d) and isinstance(module.weight, nn.Parameter):
            module.weight.data = module.weight.to(memory_format=torch.channels_last)


def _plain(layer: nn.Linear | nn.Conv2d, tensors: Mapping[str, Tensor]) -> nn.Module:
    """An exact `nn.Linear` or `nn.Conv2d`, so that torch.compile treats it as it would the original."""
    plain = copy.copy(layer)
    plain._parameters = dict(layer._parameters)
    plain.load_state_dict({name: tensor.detach() for name, tensor in tensors.items()}, assign=True)
    vars(plain)["qplug_implementation"] = IMPLEMENTATION
    if isinstance(plain, nn.Linear):
        vars(plain)["experts_runner"] = experts_runner
    return plain


def experts_runner(*arguments: Any) -> Any:
    """Pickles of a plain layer name this function, which leaves the kernels free to move theirs."""
    from qplug_kernels.experts import runner

    return runner.experts_runner(*arguments)


def _stored(weight: Tensor, channels_last: bool) -> dict[str, Tensor]:
    is_last = channels_last and weight.ndim == 4
    return {_CAST_CHANNELS_LAST: weight.movedim(1, 3)} if is_last else {_CAST: weight}


def _cast(layer: nn.Linear | nn.Conv2d, tensors: Mapping[str, Tensor]) -> nn.Module:
    return CastConv2d(layer, tensors) if isinstance(layer, nn.Conv2d) else CastLinear(layer, tensors)
