"""Shows stacked experts and embedding tables as linear layers, and undoes that where none is replaced."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from qplug.compress.memory import memory_of
from qplug.layers.experts import kind_of_experts, stack_of
from qplug.layers.holder import Holder
from qplug.layers.label import make_layer
from qplug.layers.table import ROWS, Table, is_plain_table


@contextmanager
def opened(model: nn.Module, *, tables: bool, skipped: dict[str, str] | None = None) -> Iterator[None]:
    """For a while all stacked experts are linear layers, and with `tables` all embedding tables are too.

    skipped: reasons by layer name. Those of a module that is closed again are left under its own name.
    """
    ties = _tied_by_memory(model) if tables else []
    names = [name for name, _ in model.named_modules()]
    with _opened(model, names, ties, {} if skipped is None else skipped):
        yield


@contextmanager
def opened_as_saved(model: nn.Module, layers: Iterable[str], aliases: Mapping[str, str]) -> Iterator[None]:
    """Opens what holds the layers of these names. `aliases` has the first name for each further one."""
    groups = {name: [name] for name in layers}
    for alias, first in aliases.items():
        groups.setdefault(first, []).append(alias)
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    ties = [
        [name for each in names if (name := each.removesuffix(f".{ROWS}")) in modules]
        for names in groups.values()
        if any(name.rpartition(".")[2] == ROWS for name in names)
    ]
    with _opened(model, {stack_of(name) for name in groups} & modules, ties, {}):
        yield


def holders(model: nn.Module) -> Iterator[tuple[str, Holder]]:
    """Under each of their names."""
    modules = model.named_modules(remove_duplicate=False)
    return ((name, module) for name, module in modules if isinstance(module, Holder))


@contextmanager
def _opened(
    model: nn.Module, stacks: Collection[str], ties: Sequence[Sequence[str]], skipped: dict[str, str]
) -> Iterator[None]:
    """`stacks` name the modules that may be experts. Each of `ties` names tables, and their head if any."""
    library_ties = _library_ties(model) if ties else {}
    openings: list[_Opening] = []
    try:
        # Views made under inference mode could never get a gradient.
        with torch.inference_mode(False):
            for name in stacks:
                openings += _open_experts(model.get_submodule(name))
            for tied in ties:
                openings += _open_tables([model.get_submodule(name) for name in tied])
        yield
    finally:
        names: dict[nn.Module, str] = {module: name for name, module in reversed(list(holders(model)))}
        for opening in openings:
            opening.finish(names[opening.module], skipped)
        _forget_ties(library_ties)


class _Opening:
    """What it takes to close a module again. Make it first, and call `watch` once the module is open."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._class, self._attributes = type(module), dict(vars(module))

    def watch(self) -> None:
        layers: dict[str, nn.Module] = {
            name: each for name, each in self.module.named_modules() if isinstance(each, nn.Linear)
        }
        self._names = list(layers)
        # The float parameters live only as long as a float layer does, so that their memory is freed.
        self._kept = weakref.WeakKeyDictionary(dict.fromkeys(layers.values(), self._attributes))
        del self._attributes

    def finish(self, name: str, skipped: dict[str, str]) -> None:
        layers = [self.module.get_submodule(each) for each in self._names]
        floats = [layer for layer in layers if layer in self._kept]
        if len(floats) < len(layers):
            # A view would keep its whole stack alive.
            with torch.inference_mode(False):
                for parameter in (parameter for layer in floats for parameter in layer.parameters()):
                    parameter.data = parameter.detach().clone(memory_format=torch.contiguous_format)
            return
        self.module.__dict__ = self._kept[layers[0]]
        self.module.__class__ = self._class
        inner = [f"{name}.{each}".lstrip(".") for each in self._names]
        reasons = [skipped.pop(each) for each in inner if each in skipped]
        if reasons:
            skipped[name] = reasons[0]


def _open_experts(module: nn.Module) -> Iterator[_Opening]:
    if (kind := kind_of_experts(module)) and _is_untouched(module):
        opening = _Opening(module)
        kind.unstack(module)
        opening.watch()
        yield opening


def _open_tables(tied: Sequence[nn.Module]) -> Iterator[_Opening]:
    rows: nn.Module | None = next((module for module in tied if isinstance(module, nn.Linear)), None)
    for module in tied:
        if is_plain_table(module) and _is_untouched(module):
            rows = rows or make_layer(module.get_parameter("weight"), None, {}).train(module.training)
            opening = _Opening(module)
            Table.adopt(module, ("weight",), {ROWS: rows})
            opening.watch()
            yield opening


def _is_untouched(module: nn.Module) -> bool:
    """By accelerate's hooks, another quantizer or a patch."""
    is_plain = all(
        type(each) is nn.Parameter and each.is_floating_point() and each.element_size() > 1 and each.numel()
        for each in module.parameters()
    )
    return is_plain and not (vars(module).keys() & {"forward", "_hf_hook"} or module._state_dict_hooks)


def _tied_by_memory(model: nn.Module) -> list[list[str]]:
    """Names, since a module that was held here could not be freed."""
    groups: dict[object, list[str]] = {}
    for name, module in model.named_modules():
        weight = module._parameters.get("weight")
        if isinstance(module, nn.Embedding | nn.Linear) and type(weight) is nn.Parameter:
            groups.setdefault((memory_of(weight), weight.shape, weight.stride()), []).append(name)
    return list(groups.values())


def _library_ties(model: nn.Module) -> dict[Any, dict[str, str]]:
    """For each of transformers' models within `model`, the parameters that its `tie_weights()` joins."""
    parts: list[Any] = [part for part in model.modules() if hasattr(part, "all_tied_weights_keys")]
    return {part: part.get_expanded_tied_weights_keys(all_submodels=False) for part in parts}


def _forget_ties(library_ties: Mapping[Any, Mapping[str, str]]) -> None:
    """A table that stays open has no parameter for `tie_weights()` to find."""
    for part, own in library_ties.items():
        if gone := {f"{name}.weight" for name, _ in holders(part)}:
            part._tied_weights_keys, part.all_tied_weights_keys = (
                {target: source for target, source in ties.items() if gone.isdisjoint((target, source))}
                for ties in (own, part.all_tied_weights_keys)
            )
