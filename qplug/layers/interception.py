"""Tells whether a module may be bypassed by a fused step or by the replay of a graph."""

from __future__ import annotations

import sys
from types import MethodType

from torch import nn
from torch.nn.modules import module as every_module

from qplug.layers.hub_kernels import has_hub_kernel

_OUTPUT_CAPTURING = "transformers.utils.output_capturing"


def is_intercepted(module: nn.Module) -> bool:
    """Return whether a hook or a patched `forward` must see this module's calls, so that it must be called.

    Hooks that are registered for every module count, and those of the module's children do not. The hooks by
    which transformers collects hidden states and attentions count only during a call that asks for those,
    so the answer can change from one call of the model to the next. A kernel from the hub is no patch, since
    it computes what the module's own `forward` does.
    """
    if every_module._global_forward_pre_hooks or every_module._global_forward_hooks:
        return True
    if module._forward_pre_hooks or not all(map(_is_dormant, module._forward_hooks.values())):
        return True
    if "forward" not in vars(module) or has_hub_kernel(module):
        return False
    # A diffusers hook that has been removed leaves the module's own forward behind as an attribute.
    return module.forward != MethodType(type(module).forward, module)


def has_active_dropout(module: nn.Module) -> bool:
    """Return whether this is a dropout layer, or an attention module of transformers, that drops values."""
    share = module.p if isinstance(module, nn.Dropout) else getattr(module, "attention_dropout", 0)
    return bool(module.training and share)


def _is_dormant(hook: object) -> bool:
    """transformers never removes its hooks, but they do nothing while it has no outputs to collect."""
    if getattr(hook, "__module__", None) != _OUTPUT_CAPTURING:
        return False
    return not sys.modules[_OUTPUT_CAPTURING]._active_collector.get()
