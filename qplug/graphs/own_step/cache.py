"""A cache in transformers' form whose tensors stay in place, and whose only counter is on the device."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from qplug.measure.capture import CaptureError

# Each of these has its tokens along the last axis but one.
_TOKEN_TENSORS = ("keys", "values", "indexer_keys")
_KNOWN_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.DynamicIndexedLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)
# Matrix products are quickest over a multiple of this many slots.
_RING_STEP = 8


class FixedCache(cache_utils.Cache):  # type: ignore[misc]
    """Has room for `capacity` tokens, with layers of the kinds and shapes that the `DynamicCache` has.

    slot: int64 [1], the number of tokens before the one that a step is given.
    rings: whether a sliding layer holds only its window, with each token in the place of the oldest.
    """

    def __init__(self, dynamic: Any, slot: Tensor, capacity: int, rings: bool) -> None:
        super().__init__(layers=[_fixed_layer(layer, slot) for layer in dynamic.layers])
        self.rings = rings
        self._slotted = [layer for layer in self.layers if isinstance(layer, _Slots)]
        self.grow(capacity)

    @property
    def has_attention(self) -> bool:
        return bool(self._slotted)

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
        states = [(state, state.clone()) for layer in self.layers for state in _states(layer)]
        yield
        for state, before in states:
            state.copy_(before)

    def load(self, dynamic: Any, length: int) -> None:
        """Take over the state of a `DynamicCache` that has read this many tokens."""
        for layer, source in zip(self.layers, dynamic.layers, strict=True):
            if isinstance(layer, _Slots):
                layer.load(source, length)
            for own, given in zip(_states(layer), _states(source), strict=True):
                own.copy_(given)

    def fill(self, dynamic: Any, length: int) -> None:
        """Copy the state of the first tokens into an empty `DynamicCache`."""
        for layer, target in zip(self.layers, dynamic.layers, strict=True):
            if isinstance(layer, _Slots):
                layer.fill(target, length)
            _copy_states(layer, target)


def branch(dynamic: Any) -> Any:
    """Give a `DynamicCache` that goes on from this one and leaves it alone. They share their keys."""
    twin = copy.copy(dynamic)
    twin.layers = list(map(copy.copy, dynamic.layers))
    for source, target in zip(dynamic.layers, twin.layers, strict=True):
        _copy_states(source, target)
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
    if type(source) not in _KNOWN_LAYERS:
        raise CaptureError(f"its cache has a {type(source).__name__}")
    if not isinstance(source, cache_utils.DynamicLayer):
        layer = cache_utils.LinearAttentionLayer()
    elif isinstance(source, cache_utils.LinearAttentionLayer):
        layer = _SlotsAndStates(source, slot)
    else:
        layer = _Slots(source, slot)
    _copy_states(source, layer)
    return layer


def _states(layer: Any) -> list[Tensor]:
    tables = (getattr(layer, name, {}) for name in ("conv_states", "recurrent_states"))
    return [state for table in tables for state in table.values() if state is not None]


def _copy_states(source: Any, target: Any) -> None:
    """Give the target its own copy of a recurrent layer's states, and of what that layer notes about them."""
    if isinstance(source, cache_utils.LinearAttentionLayer):
        names = {*vars(cache_utils.LinearAttentionLayer())} & {*vars(source)}
        vars(target).update(copy.deepcopy({name: vars(source)[name] for name in names}))
