"""Notices a change among thousands of layers, such as a model's experts, without a look at each."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from qplug.layers.base import QuantizedLayer
from qplug.layers.runner_cache import Edits
from qplug.layers.snapshot import Addresses, Snapshot


class LayersState:
    """Remembers some modules' attributes, children and hooks, and their tensors' addresses.

    A look at an object costs a miss of the processor's cache. So the modules that count their edits are
    compared only after some module, of any model, has had an edit or a new hook. Nothing counts an
    assignment to a tensor's `.data`, so every address is compared every time.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        counted: list[nn.Module] = []
        others: list[nn.Module] = []
        for module in modules:
            if type(module) is nn.Module and not isinstance(module._modules, _CountedChildren):
                module._modules = _CountedChildren(module._modules)
            (counted if counts_edits(module) else others).append(module)
        self._counts = _counts()
        self._counted, self._others = Snapshot(map(vars, counted)), Snapshot(map(vars, others))
        self._modules, self._classes = counted, list(map(type, counted))
        self.addresses = Addresses(tensors_of([*counted, *others]))

    def holds(self) -> bool:
        """Return whether everything is still as it was."""
        if (counts := _counts()) != self._counts:
            if not (self._counted.holds() and self._classes == list(map(type, self._modules))):
                return False
            self._counts = counts
        return self._others.holds() and self.addresses.hold()


def counts_edits(module: nn.Module) -> bool:
    """Return whether this is a compressed layer or a mere container, with no hook that could be removed."""
    is_hooked = module._forward_pre_hooks or module._forward_hooks or "forward" in vars(module)
    return (isinstance(module, QuantizedLayer) or type(module) is nn.Module) and not is_hooked


def tensors_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    """List these modules' own parameters and buffers."""
    tables = (table for each in modules for table in (each._parameters, each._buffers))
    return [tensor for table in tables for tensor in table.values() if tensor is not None]


def _counts() -> tuple[int, int]:
    return Edits.count, RemovableHandle.next_id


def _counting(method: Callable[..., Any]) -> Any:
    def edit(*args: Any, **kwargs: Any) -> Any:
        Edits.count += 1
        return method(*args, **kwargs)

    return edit


class _CountedChildren(dict[str, Any]):
    """A container's `_modules`, to which libraries also write directly. Copies and pickles are plain."""

    __setitem__, __delitem__ = _counting(dict.__setitem__), _counting(dict.__delitem__)
    update, pop, clear = _counting(dict.update), _counting(dict.pop), _counting(dict.clear)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())
