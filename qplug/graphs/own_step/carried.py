"""State that a model keeps outside the layers of transformers' cache, in tensors that have a fixed shape.

RWKV has it in a list, MiniMax in an attribute of its cache, and RecurrentGemma in attributes of its modules.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from qplug.graphs.own_step.twin import own_modules
from qplug.measure.capture import CaptureError

# A list or a dictionary, and where in it a tensor lies, or a container of some.
Place = tuple[Any, Any]
# The name of a module, and that of its attribute.
Attribute = tuple[str, str]


class Carried:
    """Puts copies of its own into some places. A step may write into those, or put new tensors there."""

    def __init__(self, places: Sequence[Place]) -> None:
        leaves, self._structure = _flattened(places)
        self._places, self._leaves = places, _copies(leaves)
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        self._put(places, self._leaves)

    def load(self, source: Sequence[Place]) -> None:
        """Take over the values that lie in other such places."""
        leaves, structure = _flattened(source)
        if structure != self._structure or list(map(_outline, leaves)) != list(map(_outline, self._leaves)):
            raise CaptureError("it keeps state that is more than tensors of a fixed shape")
        for own, given in zip(self._leaves, leaves, strict=True):
            if isinstance(own, Tensor) and own is not given:
                own.copy_(given)

    def end_step(self) -> None:
        """Move what a step has left into the tensors that the next replay will read."""
        self.load(self._places)
        self._put(self._places, self._leaves)

    def fill(self, target: Sequence[Place]) -> None:
        """Put copies into other such places."""
        self._put(target, _copies(self._leaves))

    def _put(self, places: Sequence[Place], leaves: list[Any]) -> None:
        for (table, key), value in zip(places, pytree.tree_unflatten(leaves, self._structure), strict=True):
            table[key] = value


def places_in(cache: Any) -> list[Place]:
    """List what a cache holds besides its layers. RecurrentGemma binds methods to it in each call."""
    if isinstance(cache, list):
        return [(cache, index) for index in range(len(cache))]
    table = vars(cache)
    return [(table, name) for name, value in table.items() if name != "layers" and not callable(value)]


def places_of(model: nn.Module, attributes: Sequence[Attribute]) -> list[Place]:
    return [(vars(model.get_submodule(module)), name) for module, name in attributes]


def tensor_attributes(twin: nn.Module) -> dict[Attribute, Tensor]:
    """Give the tensors that a twin's modules hold in plain attributes."""
    return {
        (module_name, name): value
        for module_name, module in own_modules(twin)
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    }


def _flattened(places: Sequence[Place]) -> tuple[list[Any], pytree.TreeSpec]:
    return pytree.tree_flatten([table[key] for table, key in places])


def _copies(leaves: list[Any]) -> list[Any]:
    return [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def _outline(leaf: Any) -> Any:
    return (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf
