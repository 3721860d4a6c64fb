"""Watches all that a block's `forward` may depend on besides its arguments."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qplug import Snapshot, is_intercepted

_TENSOR_TABLES = ("_parameters", "_buffers")


class BlockState:
    """A snapshot of the settings within a block. It holds neither the block nor its weights."""

    def __init__(self, block: nn.Module) -> None:
        self._inner = inner = list(_inner_modules(block))
        self.whole_modules = list(filter(_runs_whole, inner))
        opened = [module for module in inner if not _runs_whole(module)]
        self.layer_norms = [module for module in opened if isinstance(module, nn.LayerNorm)]
        self._tensor_tables = [vars(module)[name] for module in (block, *opened) for name in _TENSOR_TABLES]
        self._plain_tensors = [
            value
            for module in (block, *opened)
            for value in vars(module).values()
            if isinstance(value, Tensor)
        ]
        self._own = _own_settings(block)
        # Objects such as an attention processor hold settings too.
        helpers = [
            vars(value)
            for settings in (self._own, *map(vars, opened))
            for value in settings.values()
            if isinstance(getattr(value, "__dict__", None), dict) and not isinstance(value, Tensor | dict)
        ]
        # The weights are inputs of a program, so they may be replaced.
        self._settings = Snapshot([self._own, *map(vars, inner), *helpers], shallow=_TENSOR_TABLES)

    def holds(self, block: nn.Module) -> bool:
        """Return whether the block still has the settings that it had."""
        self._own.clear()
        self._own.update(_own_settings(block))
        return self._settings.holds()

    def is_plain(self) -> bool:
        """Return whether this call may bypass the inner modules. A dormant hook can wake for any call."""
        return not any(map(is_intercepted, self._inner))

    def tensors(self) -> list[Tensor]:
        """List the tensors that the block's own code can read, as they are now."""
        found = (tensor for table in self._tensor_tables for tensor in table.values() if tensor is not None)
        return [*found, *self._plain_tensors]


def attention_choice() -> tuple[object, ...]:
    """Read the global switches that pick an attention kernel."""
    cuda = torch.backends.cuda
    dispatch = sys.modules.get("diffusers.models.attention_dispatch")
    return (
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()),
        *(cuda.cudnn_sdp_enabled(), dispatch and dispatch._AttentionBackendRegistry._active_backend),
    )


def _runs_whole(module: nn.Module) -> bool:
    """Compressed layers launch kernels unknown to torch, and these two norms may join a convolution."""
    if type(module) is nn.GroupNorm:
        return True
    if type(module) is nn.BatchNorm2d:
        return not module.training and module.running_mean is not None
    return isinstance(module, nn.Linear | nn.Conv2d) and "weight" not in module._parameters


def _inner_modules(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield child
        if not _runs_whole(child):
            yield from _inner_modules(child)


def _own_settings(block: nn.Module) -> dict[str, Any]:
    """Give the block's attributes without what wraps it from outside, which runs in any case."""
    return {name: value for name, value in vars(block).items() if not _is_wrapping(name)}


@functools.cache
def _is_wrapping(name: str) -> bool:
    return "hook" in name or name.endswith("forward") or name == "_qplug_programs"
