"""Finds a model's attention modules, and runs their calls of torch's attention in 8 bits."""

from __future__ import annotations

import re
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import qplug
from qplug_kernels.attention import dispatch

_ATTENTION_CLASS = re.compile("attention|attn", re.IGNORECASE)
_HEAD_SETTING = re.compile("heads$|^n_?head$|head_(dim|size)$")
# A module that changed its own state in a call could be neither fused nor replayed.
_what_ran: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


def round_attention(model: nn.Module) -> None:
    """Give 8-bit attention to each attention module that holds a layer with that option."""
    found = False
    for module in list(_attention_modules(model)):
        layer = next((each for each in module.modules() if getattr(each, "rounds_attention", False)), None)
        if layer is not None and not isinstance(module, Int8Attention):
            Int8Attention.mix_into(module)
            module.qplug_kernel = layer.kernel
        found |= layer is not None
    if not found:
        warnings.warn(
            "attention=int8 changes nothing, since no attention module holds a layer of this variant; "
            'qplug knows one by "Attention" in its class\'s name, or by an attribute like num_heads',
            stacklevel=1,
        )


def _attention_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the innermost ones. Every torch call within one passes through Python, which takes time."""
    inner = [each for child in module.children() for each in _attention_modules(child)]
    is_named = _ATTENTION_CLASS.search(type(module).__name__) or any(map(_HEAD_SETTING.search, vars(module)))
    has_layers = any(isinstance(each, nn.Linear | nn.Conv2d) for each in module.modules())
    yield from inner or ([module] if is_named and has_layers else [])


class Int8Attention(qplug.Mixin):
    """Pickles hold this name. `qplug_kernel` is the option `kernel` of the module's layers."""

    qplug_kernel: str

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # No other runtime has the operator. In code that it traces, older dynamo always says that it exports.
        if not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting():
            return super().forward(*args, **kwargs)
        rounding = _Rounding(self.qplug_kernel)
        with rounding:
            result = super().forward(*args, **kwargs)
        if not torch.compiler.is_compiling():
            _what_ran.setdefault(self, set()).update(rounding.ran or ["float attention (not torch's SDPA)"])
        return result

    @property
    def qplug_implementation(self) -> str:
        """Name each way in which this module's calls have run so far."""
        return "+".join(sorted(_what_ran.get(self, ())))


class _Rounding(TorchFunctionMode):
    def __init__(self, requested: str) -> None:
        super().__init__()
        self._requested = requested
        self.ran: list[str] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Under a mode, torch.compile fails on this method's own call of `super()`.
        if func is torch.Tensor.unflatten and torch.compiler.is_compiling():
            return torch.unflatten(*args, **kwargs)
        if func is not functional.scaled_dot_product_attention:
            return func(*args, **kwargs)
        call = _as_autocast_would(dispatch.Call(*args, **kwargs))
        kernel = dispatch.implementation(self._requested, call.query.device)
        if reason := dispatch.obstacle(call, kernel):
            self.ran.append(f"float attention ({reason})")
            return func(*args, **kwargs)
        self.ran.append(f"int8 attention ({kernel})")
        scale = call.query.shape[3] ** -0.5 if call.scale is None else call.scale
        return dispatch.int8_attention(call.query, call.key, call.value, scale, kernel)


def _as_autocast_would(call: dispatch.Call) -> dispatch.Call:
    device_type = call.query.device.type
    if not (torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)):
        return call
    query, key, value = (each.to(torch.get_autocast_dtype(device_type)) for each in call[:3])
    return dispatch.Call(query, key, value, *call[3:])
