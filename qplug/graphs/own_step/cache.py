"""A cache in transformers' form whose tensors stay in place, and whose only counter is on the device."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterator, Sequence
from types import MethodType
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree
from transformers import cache_utils

from qplug.graphs.own_step.cache_layers import Slots, copy_states, fixed_layer, states_of
from qplug.graphs.own_step.carried import Carried, Place, places_in
from qplug.graphs.own_tensors import Undo

# Matrix products are quickest over a multiple of this many slots.
_RING_STEP = 8


class FixedCache:
    """Has room for `capacity` tokens, with layers of the kinds and shapes that the model's own cache has.

    slot: int64 [1], the number of tokens before the one that a step is given.
    rings: whether a sliding layer holds only its window, with each token in the place of the oldest.
    kept: where the step's modules hold state, which must have the shapes of this batch.
    argument: what the step is given. It has the class of the model's own cache.
    """

    def __init__(self, dynamic: Any, slot: Tensor, capacity: int, rings: bool, kept: Sequence[Place]) -> None:
        self.layers = [fixed_layer(layer, slot) for layer in _layers(dynamic)]
        self.argument, self.rings = _with_layers(dynamic, self.layers), rings
        self.carried = Carried([*places_in(self.argument), *kept])
        self._slotted = [layer for layer in self.layers if isinstance(layer, Slots)]
        self.grow(capacity)

    @property
    def has_attention(self) -> bool:
        return bool(self._slotted)

    @property
    def states(self) -> list[Tensor]:
        """The recurrent states, which every step overwrites."""
        return [*(state for layer in self.layers for state in states_of(layer)), *self.carried.tensors]

    def grow(self, capacity: int) -> None:
        """Make more room, one layer at a time, so that the cache is never held twice."""
        self.capacity = capacity
        for layer in self._slotted:
            window = layer.window if self.rings else None
            layer.grow(capacity if window is None else min(capacity, window + -window % _RING_STEP))
            layer.wraps = layer.room < capacity
            # transformers sizes the mask of a layer's streams by this, since they outlast its window.
            layer.max_compression_len = capacity

    def begin_step(self) -> None:
        for layer in self._slotted:
            layer.is_written = False

    @contextlib.contextmanager
    def keeping_states(self) -> Iterator[None]:
        """Undo what steps do meanwhile to the recurrent layers. Keys only go to the same slot again."""
        undo = Undo(self.states)
        yield
        undo()

    def load(self, dynamic: Any, kept: Sequence[Place], length: int) -> None:
        """Take over the state of the model's own cache and modules, which have read this many tokens."""
        self.carried.load([*places_in(dynamic), *kept])
        for layer, source in zip(self.layers, _layers(dynamic), strict=True):
            if isinstance(layer, Slots):
                layer.load(source, length)
            for own, given in zip(states_of(layer), states_of(source), strict=True):
                own.copy_(given)

    def copy(self, empty: Any, kept: Sequence[Place], length: int) -> Any:
        """Give the state of the first tokens as the model's own cache, and to its modules.

        `empty` is the `DynamicCache` that `generate` would make, or `None` if the model makes its own.
        """
        layers = [cache_utils.DynamicLayer() for _ in self.layers] if empty is None else empty.layers
        for layer, target in zip(self.layers, layers, strict=True):
            if isinstance(layer, Slots):
                layer.fill(target, length)
            copy_states(layer, target)
        dynamic = _with_layers(self.argument, layers)
        self.carried.fill([*places_in(dynamic), *kept])
        return dynamic


def branch(dynamic: Any) -> Any:
    """Give a cache that goes on from the model's own and leaves it alone. They share their keys."""
    twin = _with_layers(dynamic, list(map(copy.copy, _layers(dynamic))))
    for source, target in zip(_layers(dynamic), _layers(twin), strict=True):
        copy_states(source, target)
    for table, key in places_in(twin):
        table[key] = pytree.tree_map_only(Tensor, Tensor.clone, table[key])
    return twin


def _layers(cache: Any) -> list[Any]:
    return getattr(cache, "layers", [])


def _with_layers(cache: Any, layers: list[Any]) -> Any:
    twin = copy.copy(cache)
    if isinstance(twin, cache_utils.Cache):
        # Methods that a model has bound to its cache would read the old layers.
        for name, value in vars(cache).items():
            if inspect.ismethod(value) and value.__self__ is cache:
                setattr(twin, name, MethodType(value.__func__, twin))
        twin.layers = layers
    return twin
