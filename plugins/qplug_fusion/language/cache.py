"""The static cache of one batch, with the rotary angles of its slots."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qplug_fusion.language.families import LanguageModel
from qplug_kernels.decoder.terms import LayerCache


class Angles:
    """Asks the model's own rotary embedding, so that every kind of scaling comes out as it does there."""

    def __init__(self, model: LanguageModel) -> None:
        # A copy, since some kinds rewrite their buffers as they go, which would count as a changed model.
        self._rotary: Any = copy.deepcopy(model.rotary)
        self._like = model.like
        self.kinds = list(dict.fromkeys(layer.rotary for layer in model.layers))
        config: Any = self._rotary.config
        scalings = [
            config.rope_parameters[kind[0]] if kind else config.rope_parameters for kind in self.kinds
        ]
        self.is_dynamic = any("dynamic" in scaling["rope_type"] for scaling in scalings)
        limits = [
            each["original_max_position_embeddings"] for each in scalings if each["rope_type"] == "longrope"
        ]
        # From this position on, the frequencies depend on how long the sequence has become.
        self.limit: int | None = (
            config.max_position_embeddings if self.is_dynamic else min(limits, default=None)
        )

    def at(self, positions: Tensor, kind: tuple[str, ...]) -> tuple[Tensor, Tensor]:
        """The cosines and sines [batch, tokens, rotated features]."""
        cosines, sines = self._rotary(self._like, positions, *kind)
        return cosines, sines

    def steps_alike(self, position: int, most: int) -> int:
        """How many steps from the one at this highest position on have the same frequencies."""
        if self.limit is not None and position < self.limit:
            return min(most, self.limit - position)
        return 1 if self.is_dynamic else most


class Cache:
    """All that a captured step reads and writes. It holds `capacity` tokens of each sequence."""

    def __init__(self, model: LanguageModel, angles: Angles, batch: int, capacity: int) -> None:
        like = model.like
        self.batch, self.capacity = batch, capacity
        self.tokens, self.padding, self.slot = (
            like.new_zeros(shape, dtype=torch.int64) for shape in ((batch, 1), (batch,), ())
        )
        self._angles = angles
        self._tables: dict[tuple[str, ...], list[Tensor]] = {
            kind: [like.new_zeros(batch, capacity, each.shape[-1]) for each in angles.at(self.tokens, kind)]
            for kind in angles.kinds
        }
        arrivals = like.new_zeros(batch * model.layers[0].heads.queries, dtype=torch.int32)
        self.layers = []
        for layer in model.layers:
            keys, values = (
                like.new_zeros(batch, layer.heads.keys, capacity, layer.heads.width) for _ in "kv"
            )
            cosines, sines = self._tables[layer.rotary]
            self.layers.append(LayerCache(keys, values, cosines, sines, self.padding, self.slot, arrivals))

    def set_positions(self, first_slot: int, positions: Tensor) -> None:
        """For the slots from this one on, from [batch, slots]."""
        for kind, tables in self._tables.items():
            for table, values in zip(tables, self._angles.at(positions, kind), strict=True):
                table[:, first_slot : first_slot + positions.shape[1]] = values

    def grow(self, capacity: int) -> None:
        """One layer at a time, so that the cache is never held twice. Captured steps are then void."""

        def longer(tensor: Tensor) -> Tensor:
            return functional.pad(tensor, (0, 0, 0, capacity - self.capacity))

        tables = {id(table): longer(table) for pair in self._tables.values() for table in pair}
        for index, old in enumerate(self.layers):
            angles = {"cosines": tables[id(old.cosines)], "sines": tables[id(old.sines)]}
            self.layers[index] = replace(old, keys=longer(old.keys), values=longer(old.values), **angles)
        self._tables = {kind: [tables[id(table)] for table in pair] for kind, pair in self._tables.items()}
        self.capacity = capacity
