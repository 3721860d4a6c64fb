"""All that a block's `forward` may depend on besides its arguments."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qplug import is_intercepted

_TENSOR_TABLES = ("_parameters", "_buffers")
# torch gives each module a dozen empty dictionaries, of which only these can change what a call does.
_TABLES = ("_modules", "_forward_pre_hooks", "_forward_hooks")


class BlockState:
    """A snapshot of the settings within a block. It holds neither the block nor its weights."""

    def __init__(self, block: nn.Module) -> None:
        self._inner = inner = list(_inner_modules(block))
        self.whole_modules = list(filter(_runs_whole, inner))
        opened = [module for module in inner if not _runs_whole(module)]
        self._tensor_tables = [vars(module)[name] for module in (block, *opened) for name in _TENSOR_TABLES]
        self._plain_tensors = [
            value
            for module in (block, *opened)
            for value in vars(module).values()
            if isinstance(value, Tensor)
        ]
        self._own = _own_settings(block)
        self._tables: list[Any] = [*map(vars, inner), block._modules]
        for settings in (self._own, *map(vars, opened)):
            self._tables += _nested_tables(settings)
        self._tables += [vars(module)[name] for module in self.whole_modules for name in _TABLES[1:]]
        self._contents = [table.copy() for table in self._tables]

    def holds(self, block: nn.Module) -> bool:
        try:
            return self._tables == self._contents and _own_settings(block) == self._own
        except (RuntimeError, ValueError):
            # Only a tensor or an array that has been replaced gets as far as `==`.
            return False

    def is_plain(self) -> bool:
        """Return whether this call may bypass the inner modules. A dormant hook can wake for any call."""
        return not any(map(is_intercepted, self._inner))

    def tensors(self) -> list[Tensor]:
        """Those of the block that its own code can read, as they are now."""
        found = (tensor for table in self._tensor_tables for tensor in table.values() if tensor is not None)
        return [*found, *self._plain_tensors]


def attention_choice() -> tuple[object, ...]:
    """The global switches that pick an attention kernel."""
    cuda = torch.backends.cuda
    dispatch = sys.modules.get("diffusers.models.attention_dispatch")
    return (
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()),
        *(cuda.cudnn_sdp_enabled(), dispatch and dispatch._AttentionBackendRegistry._active_backend),
    )


def _runs_whole(module: nn.Module) -> bool:
    """Compressed layers launch kernels unknown to torch, and a BatchNorm may join a convolution."""
    if type(module) is nn.BatchNorm2d:
        return not module.training and module.running_mean is not None
    return isinstance(module, nn.Linear | nn.Conv2d) and "weight" not in module._parameters


def _inner_modules(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield child
        if not _runs_whole(child):
            yield from _inner_modules(child)


def _own_settings(block: nn.Module) -> dict[str, Any]:
    """Without what wraps the block from outside, which runs in any case."""
    return {name: value for name, value in vars(block).items() if not _is_wrapping(name)}


def _is_wrapping(name: str) -> bool:
    return "hook" in name or name.endswith("forward") or name == "_qplug_programs"


def _nested_tables(settings: dict[str, Any]) -> Iterator[Any]:
    """What can change in place, such as an adapter's scales or an attention processor's attributes."""
    for name, value in settings.items():
        if isinstance(value, list | set) or (isinstance(value, dict) and (value or name in _TABLES)):
            yield from [] if name in _TENSOR_TABLES else [value]
        elif isinstance(getattr(value, "__dict__", None), dict) and not isinstance(value, Tensor | dict):
            yield vars(value)
