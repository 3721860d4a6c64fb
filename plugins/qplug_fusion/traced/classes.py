"""Finds a model's blocks, and gives each a subclass of its own class whose `forward` fuses."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

import qplug
from qplug_fusion.traced.block import run_block

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def fuse_blocks(model: nn.Module) -> None:
    for block in list(_blocks(model)):
        can_gain = any(getattr(layer, "fusable", False) for layer in block.modules())
        if can_gain and not isinstance(block, TracedBlock):
            TracedBlock.mix_into(block)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of lists that are blocks. Language models have the decode loop."""
    if getattr(module, "can_generate", bool)() and not module.config.is_encoder_decoder:  # type: ignore[union-attr]
        return
    for child in module.children():
        inner = list(_blocks(child))
        is_member = isinstance(module, _LISTS) and type(child) not in (nn.ModuleList, nn.ModuleDict)
        yield from [*inner, child] if is_member and _is_block(child, inner) else inner


def _is_block(member: nn.Module, inner: list[nn.Module]) -> bool:
    """Return whether it has several layers besides those of the `inner` blocks.

    One that holds blocks must also have a GroupNorm, whose images only a record of the whole can keep
    channels-last. The inner blocks fuse on their own whenever it does not.
    """
    own = set(member.modules()).difference(*(block.modules() for block in inner))
    has_layers = sum(isinstance(each, nn.Linear | nn.Conv2d) for each in own) > 1
    return has_layers and (not inner or any(type(each) is nn.GroupNorm for each in own))


class TracedBlock(qplug.Mixin):
    """Runs the block's `forward` through `run_block`, and keeps its signature for libraries that read it."""

    pickled_as = "traced"

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if TracedBlock not in cls.__bases__:
            return

        @functools.wraps(cls.own_class.forward)
        def forward(self: TracedBlock, *args: Any, **kwargs: Any) -> Any:
            return run_block(self, super().forward, args, kwargs)

        cls.forward = forward
        if "diffusers.models" in sys.modules:
            _register_for_caches(cls, cls.own_class)


def _new_block(own: type) -> Any:
    """Old pickles hold this name."""
    return object.__new__(TracedBlock._mixed_class(own))


def _register_for_caches(fused: type, own: type) -> None:
    """diffusers' layer skipping and caches look a block up by its exact class."""
    from diffusers.hooks._helpers import TransformerBlockRegistry

    with contextlib.suppress(ValueError):
        TransformerBlockRegistry.register(fused, copy.copy(TransformerBlockRegistry.get(own)))
