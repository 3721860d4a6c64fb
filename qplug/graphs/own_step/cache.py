"""A cache in transformers' form whose tensors stay in place, and whose only counter is on the device."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterator, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from transformers import cache_utils

from qplug.graphs.own_step.carried import Carried, Place, places_in
from qplug.graphs.own_tensors import Undo
from qplug.measure.capture import CaptureError

# Each of these has its tokens along the last axis but one.
_TOKEN_TENSORS = ("keys", "values", "indexer_keys")
# These are in `cache_utils`, but no version of transformers has them all.
_KNOWN_LAYERS = (
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "DynamicIndexedLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)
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
        self.layers = [_fixed_layer(layer, slot) for layer in _layers(dynamic)]
        self.argument, self.rings = _with_layers(dynamic, self.layers), rings
        self.carried = Carried([*places_in(self.argument), *kept])
        self._slotted = [layer for layer in self.layers if isinstance(layer, _Slots)]
        self.grow(capacity)

    @property
    def has_attention(self) -> bool:
        return bool(self._slotted)

    @property
    def states(self) -> list[Tensor]:
        """The recurrent states, which every step overwrites."""
        return [*(state for layer in self.layers for state in _states(layer)), *self.carried.tensors]

    def grow(self, capacity: int) -> None:
        """Make more room, one layer at a time, so that the cache is never held twice."""
        self.capacity = capacity
        for layer in self._slotted:
            window = layer.window if self.rings else None
            layer.grow(capacity if window is None else min(capacity, window + -window % _RING_STEP))
            layer.wraps = layer.room < capacity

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
            if isinstance(layer, _Slots):
                layer.load(source, length)
            for own, given in zip(_states(layer), _states(source), strict=True):
                own.copy_(given)

    def copy(self, empty: Any, kept: Sequence[Place], length: int) -> Any:
        """Give the state of the first tokens as the model's own cache, and to its modules.

        `empty` is the `DynamicCache` that `generate` would make, or `None` if the model makes its own.
        """
        layers = [cache_utils.DynamicLayer() for _ in self.layers] if empty is None else empty.layers
        for layer, target in zip(self.layers, layers, strict=True):
            if isinstance(layer, _Slots):
                layer.fill(target, length)
            _copy_states(layer, target)
        dynamic = _with_layers(self.argument, layers)
        self.carried.fill([*places_in(dynamic), *kept])
        return dynamic


def branch(dynamic: Any) -> Any:
    """Give a cache that goes on from the model's own and leaves it alone. They share their keys."""
    twin = _with_layers(dynamic, list(map(copy.copy, _layers(dynamic))))
    for source, target in zip(_layers(dynamic), _layers(twin), strict=True):
        _copy_states(source, target)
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


class _Slots(cache_utils.CacheLayerMixin):  # type: ignore[misc]
    """An attention layer's keys and values, [batch, heads, room, width]. Token t is in slot t % room."""

    is_compileable = True

    def __init__(self, source: Any, slot: Tensor) -> None:
        cache_utils.CacheLayerMixin.__init__(self)
        self.is_sliding, self.window = source.is_sliding, getattr(source, "sliding_window", None)
        self.is_initialized, self.is_written, self.wraps = True, False, False
        self.room, self._slot = 0, slot
        self._names = [name for name in _TOKEN_TENSORS if getattr(source, name, None) is not None]
        for name in self._names:
            setattr(self, name, getattr(source, name)[..., :0, :])

    def grow(self, room: int) -> None:
        if room > self.room:
            for name in self._names:
                setattr(self, name, torch.nn.functional.pad(getattr(self, name), (0, 0, 0, room - self.room)))
            self.room = room

    def load(self, source: Any, length: int) -> None:
        if self._names and source.get_seq_length() != length:
            raise CaptureError("its cache does not have one slot for each token")
        for name in self._names:
            given, own = getattr(source, name), getattr(self, name)
            # An infinity that an earlier call left behind would pass through any mask.
            own.zero_().index_copy_(-2, self._slots(length, given.shape[-2]), given)

    def fill(self, target: Any, length: int) -> None:
        slots = self._slots(length, length if self.window is None else min(length, self.window - 1))
        if self._names:
            target.update(self.keys.index_select(-2, slots), self.values.index_select(-2, slots))
        if "indexer_keys" in self._names:
            target.update_indexer(self.indexer_keys.index_select(-2, slots))
        if self._names and self.window is not None:
            target.cumulative_length = length

    def _slots(self, length: int, count: int) -> Tensor:
        """Give the slots of the last `count` tokens among the first `length`."""
        return torch.arange(length - count, length, device=self._slot.device) % self.room

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        raise CaptureError("a step fills a part of the cache that the prompt left empty")

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        slot = self._slot % self.room if self.wraps else self._slot
        self.is_written = True
        return self.keys.index_copy_(-2, slot, keys), self.values.index_copy_(-2, slot, values)

    def update_indexer(self, keys: Tensor) -> Tensor:
        stored: Tensor = self.indexer_keys.index_copy_(-2, self._slot, keys)
        return stored

    def get_seq_length(self) -> Tensor:
        return self._slot[0] + 1 if self.is_written else self._slot[0]

    def get_max_length(self) -> int:
        return self.room

    def get_mask_sizes(self, query_length: int) -> tuple[int, int | _RingOffset]:
        return self.room, _RingOffset(self._slot, self.room) if self.wraps else 0


class _SlotsAndStates(cache_utils.LinearAttentionLayer, _Slots):  # type: ignore[misc]
    """Serves a block that runs attention and a recurrent layer side by side."""

    def __init__(self, source: Any, slot: Tensor) -> None:
        _Slots.__init__(self, source, slot)

    get_max_length = _Slots.get_max_length


class _RingOffset:
    """Stands for the index of a layer's first token, which transformers adds to the slots to make a mask.

    In a ring that differs from slot to slot. Any other use raises a `TypeError`, so it cannot mislead.
    """

    def __init__(self, slot: Tensor, room: int) -> None:
        self._slot, self._room = slot, room

    def __radd__(self, slots: Tensor | int) -> Tensor | int:
        if isinstance(slots, int):
            # This only asks whether the padding mask is long enough, which it always is.
            return slots
        return slots + ((self._slot - slots) // self._room).clamp(min=0) * self._room


def _fixed_layer(source: Any, slot: Tensor) -> Any:
    kind = type(source)
    if kind.__module__ != cache_utils.__name__ or kind.__name__ not in _KNOWN_LAYERS:
        raise CaptureError(f"its cache has a {kind.__name__}")
    if not isinstance(source, cache_utils.DynamicLayer):
        layer = kind()
    elif isinstance(source, cache_utils.LinearAttentionLayer):
        layer = _SlotsAndStates(source, slot)
    else:
        layer = _Slots(source, slot)
    _copy_states(source, layer)
    return layer


def _states(layer: Any) -> list[Tensor]:
    tables = (getattr(layer, name, {}) for name in ("conv_states", "recurrent_states"))
    states = [state for table in tables for state in table.values() if state is not None]
    # In newer transformers a recurrent layer counts its tokens.
    return (
        [*states, layer.cumulative_length_linear]
        if states and hasattr(layer, "cumulative_length_linear")
        else states
    )


def _copy_states(source: Any, target: Any) -> None:
    """Give the target its own copy of a recurrent layer's states, and of what that layer notes about them."""
    if isinstance(source, cache_utils.LinearAttentionLayer):
        names = {*vars(cache_utils.LinearAttentionLayer())} & {*vars(source)}
        vars(target).update(copy.deepcopy({name: vars(source)[name] for name in names}))
