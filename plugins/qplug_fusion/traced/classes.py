"""Finds a model's blocks, and gives each a subclass of its own class whose `forward` fuses."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from qplug_fusion.traced.block import run_block

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def fuse_blocks(model: nn.Module) -> None:
    for block in list(_blocks(model)):
        is_fused = hasattr(block, "_unfused_class") or _has_own_fusion(block)
        if not is_fused and any(getattr(layer, "fusable", False) for layer in block.modules()):
            own: type = type(block)
            block.__class__ = _fused_class(own)


def _has_own_fusion(block: nn.Module) -> bool:
    """Whether the code for a UNet's blocks takes it on, which gains more."""
    if "diffusers.models" not in sys.modules:
        return False
    from qplug_fusion.unet import FUSED_CLASSES

    return isinstance(block, tuple(FUSED_CLASSES))


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The innermost members of lists that hold several layers. The decode loop fuses language models."""
    if getattr(module, "can_generate", bool)() and not module.config.is_encoder_decoder:  # type: ignore[union-attr]
        return
    for child in module.children():
        inner = list(_blocks(child))
        layers = sum(isinstance(each, nn.Linear | nn.Conv2d) for each in child.modules())
        is_member = isinstance(module, _LISTS) and type(child) not in (nn.ModuleList, nn.ModuleDict)
        yield from inner or ([child] if is_member and layers > 1 else [])


@functools.cache
def _fused_class(own: Any) -> Any:
    """It keeps the name, by which accelerate and others recognize blocks."""

    @functools.wraps(own.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return run_block(self, super(fused, self).forward, args, kwargs)

    def reduce(self: nn.Module, protocol: Any) -> tuple[Any, ...]:
        # pickle finds classes by name, and the subclass has none of its own.
        return _new_block, (own,), self.__getstate__()

    namespace = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "_unfused_class": own,
        "__module__": own.__module__,
    }
    fused: Any = type(own.__name__, (own,), namespace)
    if "diffusers.models" in sys.modules:
        _register_for_caches(fused, own)
    return fused


def _new_block(own: type) -> Any:
    return object.__new__(_fused_class(own))


def _register_for_caches(fused: type, own: type) -> None:
    """diffusers' layer skipping and caches look a block up by its exact class."""
    from diffusers.hooks._helpers import TransformerBlockRegistry

    with contextlib.suppress(ValueError):
        TransformerBlockRegistry.register(fused, copy.copy(TransformerBlockRegistry.get(own)))
