"""What all layers share of the sequences that are being decoded: their slots and rotary angles."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qplug_fusion.language.parts import LanguageModel


class Angles:
    """Asks the model's own rotary embedding, so that every kind of scaling comes out as it does there."""

    def __init__(self, model: LanguageModel) -> None:
        # A copy, since some kinds rewrite their buffers as they go, which would count as a changed model.
        self._rotary: Any = copy.deepcopy(model.rotary)
        self._like, self._ask = model.like, model.angles
        config: Any = self._rotary.config
        given = config.rope_parameters
        scalings = [given] if "rope_type" in given else [each for each in given.values() if each]
        self.is_dynamic = any("dynamic" in scaling["rope_type"] for scaling in scalings)
        limits = [
            each["original_max_position_embeddings"] for each in scalings if each["rope_type"] == "longrope"
        ]
        # From this position on, the frequencies depend on how long the sequence has become.
        self.limit: int | None = (
            config.max_position_embeddings if self.is_dynamic else min(limits, default=None)
        )

    def at(self, positions: Tensor, kind: str | None) -> list[Tensor]:
        """The cosines and sines [batch, tokens, rotated features], of one kind if the model has several."""
        return list(self._ask(self._rotary, self._like, positions, *filter(None, [kind])))

    def steps_alike(self, position: int, most: int) -> int:
        """How many steps from the one at this highest position on have the same frequencies."""
        if self.limit is not None and position < self.limit:
            return min(most, self.limit - position)
        return 1 if self.is_dynamic else most


class Batch:
    """Sequences of up to `capacity` tokens. They are padded on the left, so all share their slots.

    tokens: int64 [size, 1], the input of a step.
    padding: int64 [size], the slots before each sequence's first token.
    slot: int64 [], that of the step's token.
    lead: how many slots of padding all sequences have beyond the caller's, to suit a graph of the prompt.
    runs: int32 [2 * size + 1], where each prompt's padding and its tokens begin among those of all prompts.
    """

    def __init__(self, like: Tensor, angles: Angles, size: int, capacity: int) -> None:
        self.like, self.size, self.capacity, self.lead, self.is_padded = like, size, capacity, 0, False
        self.tokens, self.padding, self.slot = (
            like.new_zeros(shape, dtype=torch.int64) for shape in ((size, 1), (size,), ())
        )
        self.runs = like.new_zeros(2 * size + 1, dtype=torch.int32)
        self._angles = angles
        self._tables: dict[str | None, list[Tensor]] = {}

    def angles(self, kind: str | None) -> list[Tensor]:
        """The cosines and sines [size, capacity, rotated features] of each slot's position."""
        if kind not in self._tables:
            widths = [each.shape[-1] for each in self._angles.at(self.tokens, kind)]
            self._tables[kind] = [self.like.new_zeros(self.size, self.capacity, width) for width in widths]
        return self._tables[kind]

    def set_positions(self, first_slot: int, positions: Tensor) -> None:
        """Give the slots from this one on the positions [size, slots]."""
        for kind, tables in self._tables.items():
            for table, values in zip(tables, self._angles.at(positions, kind), strict=True):
                table[:, first_slot : first_slot + positions.shape[1]] = values

    def set_runs(self, length: int, is_padded: bool) -> None:
        """Describe prompts of this length, which have the present `padding`."""
        starts = torch.arange(0, (self.size + 1) * length, length, device=self.runs.device)
        self.runs[::2], self.runs[1::2] = starts, starts[:-1] + self.padding
        self.is_padded = is_padded

    def grow(self, capacity: int) -> None:
        """Each layer's state must grow next. Captured steps are then void."""
        self.capacity = capacity
        self._tables = {
            kind: [lengthened(each, capacity) for each in pair] for kind, pair in self._tables.items()
        }

    @contextlib.contextmanager
    def as_padding(self) -> Iterator[None]:
        """Have the present slot count as padding for a while, so that a step there changes no state."""
        padding = self.padding.clone()
        self.padding.copy_(self.slot + 1)
        try:
            yield
        finally:
            self.padding.copy_(padding)


def lengthened(by_slot: Tensor, slots: int) -> Tensor:
    """Pad [..., fewer slots, features] with zeros."""
    missing = slots - by_slot.shape[-2]
    return functional.pad(by_slot, (0, 0, 0, missing)) if missing else by_slot
