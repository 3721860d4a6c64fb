"""The layers of a `FixedCache`, each of which stands for a kind of layer in transformers' dynamic cache."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import cache_utils

from qplug.measure.capture import CaptureError

# Each of these has its tokens along the last axis but one.
_TOKEN_TENSORS = ("keys", "values", "indexer_keys")
_STREAM_ATTRIBUTES = ("compressed_states", "compression_tails", "record_past")
# These are in `cache_utils`, but no version of transformers has them all.
_KNOWN_LAYERS = (
    "DummyLayer",
    "DynamicLayer",
    "DynamicCompressedLayer",
    "DynamicSlidingWindowCompressedLayer",
    "DynamicSlidingWindowLayer",
    "DynamicIndexedLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)
# Where transformers lacks this class, no cache has streams.
_StaticStreams: Any = getattr(cache_utils, "StaticCompressedLayer", object)


class Slots(cache_utils.CacheLayerMixin):  # type: ignore[misc]
    """An attention layer's keys and values, [batch, heads, room, width]. Token t is in slot t % room."""

    is_compileable = True

    def __init__(self, source: Any, slot: Tensor) -> None:
        cache_utils.CacheLayerMixin.__init__(self)
        self.is_sliding, self.window = source.is_sliding, getattr(source, "sliding_window", None)
        self.is_initialized, self.is_written, self.wraps = True, False, False
        self.room, self.max_compression_len, self._slot = 0, 0, slot
        self._names = [name for name in _TOKEN_TENSORS if getattr(source, name, None) is not None]
        for name in self._names:
            setattr(self, name, getattr(source, name)[..., :0, :])

    def grow(self, room: int) -> None:
        if room > self.room:
            for name in self._names:
                setattr(self, name, functional.pad(getattr(self, name), (0, 0, 0, room - self.room)))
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


class _SlotsAndStates(cache_utils.LinearAttentionLayer, Slots):  # type: ignore[misc]
    """Serves a block that runs attention and a recurrent layer side by side."""

    def __init__(self, source: Any, slot: Tensor) -> None:
        Slots.__init__(self, source, slot)

    get_max_length, get_seq_length = Slots.get_max_length, Slots.get_seq_length


class _SlotsAndStreams(Slots, _StaticStreams):  # type: ignore[misc]
    """Serves sparse attention, which also keeps streams [batch, groups, width] of pooled tokens, by name.

    A stream's tail has the tokens of its unfinished group, and is a recurrent state.
    """

    def load(self, source: Any, length: int) -> None:
        super().load(source, length)
        for name, own in self.compressed_states.items():
            # A prompt may leave an empty group at the end, for which there need be no room.
            given = source.compressed_states[name][:, : own.shape[1]]
            own.zero_()[:, : given.shape[1]] = given

    def update_compressed_states(
        self, states: Tensor, counts: Tensor, length: int, group: int, name: str, *rest: Any
    ) -> Any:
        # Only a step tells the size of a group. The first after a growth is never the one that is recorded.
        stream = self.compressed_states[name]
        if (lacking := -(-self.max_compression_len // group) - stream.shape[1]) > 0:
            self.compressed_states[name] = functional.pad(stream, (0, 0, 0, lacking))
        return super().update_compressed_states(states, counts, length, group, name, *rest)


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


def fixed_layer(source: Any, slot: Tensor) -> Any:
    kind = type(source)
    if kind.__module__ != cache_utils.__name__ or kind.__name__ not in _KNOWN_LAYERS:
        raise CaptureError(f"its cache has a {kind.__name__}")
    if not isinstance(source, cache_utils.DynamicLayer):
        layer = kind()
    elif isinstance(source, cache_utils.LinearAttentionLayer):
        layer = _SlotsAndStates(source, slot)
    elif _has_streams(source):
        layer = _SlotsAndStreams(source, slot)
    else:
        layer = Slots(source, slot)
    copy_states(source, layer)
    return layer


def states_of(layer: Any) -> list[Tensor]:
    tables = (getattr(layer, name, {}) for name in ("conv_states", "recurrent_states", "compression_tails"))
    states = [state for table in tables for state in table.values() if state is not None]
    # In newer transformers a recurrent layer counts its tokens.
    return (
        [*states, layer.cumulative_length_linear]
        if states and hasattr(layer, "cumulative_length_linear")
        else states
    )


def copy_states(source: Any, target: Any) -> None:
    """Give the target its own copy of a layer's states and streams, and of what it notes about them."""
    names = set(_STREAM_ATTRIBUTES) if _has_streams(source) else set()
    if isinstance(source, cache_utils.LinearAttentionLayer):
        names |= {*vars(cache_utils.LinearAttentionLayer())} & {*vars(source)}
    vars(target).update(copy.deepcopy({name: vars(source)[name] for name in names}))


def _has_streams(layer: Any) -> bool:
    return hasattr(layer, "compressed_states")
