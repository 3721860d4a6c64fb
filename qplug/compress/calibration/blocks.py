"""Divides a model into the blocks that are calibrated one after another."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import nn

from qplug.layers.holder import Holder
from qplug.layers.table import Table

# A module with more layers than any one transformer or resnet block has is divided, list or no list.
_MAX_LAYERS = 24
# A list of up to this many layers is a part of a block, such as a gated feed-forward.
_SHORT_LIST = 3


@dataclass(frozen=True)
class Block:
    """A submodule's name, and the names of the layers in it that need statistics. There may be none.

    is_layer: the submodule is itself the one layer in `layers`.
    """

    name: str
    layers: tuple[str, ...]
    is_layer: bool


def find_blocks(model: nn.Module, layers: Mapping[str, nn.Module]) -> list[Block]:
    """The largest submodules that hold no stack, in the order of their definition.

    That gives a decoder's layers, and a UNet's resnets and transformer blocks. A layer outside all of them,
    such as an output head, is a block by itself. Each of `layers` is in exactly one block.
    """
    unclaimed = {layer: name for name, layer in layers.items()}
    blocks = []
    found: set[nn.Module] = set()
    for name, module in _divide("", model, is_root=True):
        if module not in found:
            found.add(module)
            is_layer = module in unclaimed
            inside = tuple(unclaimed.pop(part) for part in module.modules() if part in unclaimed)
            blocks.append(Block(name, inside, is_layer))
    return blocks


def _divide(name: str, module: nn.Module, is_root: bool = False) -> Iterator[tuple[str, nn.Module]]:
    count = _count_layers(module)
    # A table never calls its rows. If they are the head too, that is their block.
    if not count or isinstance(module, Table):
        return
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict) or (
        is_root and isinstance(module, nn.Sequential)
    )
    if isinstance(module, nn.Linear | nn.Conv2d) or not (
        is_container or count > _MAX_LAYERS or any(map(_is_stack, module.modules()))
    ):
        yield name, module
        return
    for child_name, child in module.named_children():
        yield from _divide(f"{name}.{child_name}" if name else child_name, child)


def _is_stack(module: nn.Module) -> bool:
    """A list of blocks, as opposed to a short list such as a projection and its dropout."""
    if not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
        return False
    counts = [_count_layers(child) for child in module.children()]
    return max(counts, default=0) > 1 or sum(counts) > _SHORT_LIST


def _count_layers(module: nn.Module) -> int:
    """A module of experts counts as one, as it did while they were stacked."""
    if isinstance(module, Holder):
        return 1
    is_layer = isinstance(module, nn.Linear | nn.Conv2d) or any(
        parameter.ndim > 1 for parameter in module.parameters(recurse=False)
    )
    return is_layer + sum(map(_count_layers, module.children()))
