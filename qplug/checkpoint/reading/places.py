"""Finds the place in a model of each tensor of a checkpoint, by transformers' own conversion rules."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from qplug.checkpoint.libraries import library_of
from qplug.checkpoint.reading.rows import join_rows
from qplug.codes import Codes
from qplug.errors import CheckpointError
from qplug.layers.experts import kind_of_experts

_OF_AN_EXPERT = re.compile(r"(?P<stack>.+)\.(?P<index>\d+)\.(?P<projection>\w+)\.(?P<role>weight|bias)")
_HALVES = ("gate_proj", "up_proj")


@dataclass
class Conversion:
    """Stored tensors that make one or more of the model's. `patterns` has the rule's pattern for each."""

    target: str
    converter: Any = None
    patterns: dict[str, str | None] = field(default_factory=dict)

    def apply(self, stored: Mapping[str, Tensor | Codes], model: Any) -> Mapping[str, Tensor | Codes]:
        """Codes stay codes if the rule only moves whole rows, and are decoded if it does more."""
        if self.converter is None:
            if len(stored) > 1:
                raise CheckpointError(f"{' and '.join(map(repr, stored))} both stand for {self.target!r}")
            return {self.target: next(iter(stored.values()))}
        coded = [each for each in stored.values() if isinstance(each, Codes)]
        if len(coded) == len(stored) and (joined := join_rows(coded)) is not None:
            # Each weight stands in as the number of its row, so that the rule shows where the rows go.
            numbers = torch.arange(len(joined.values), dtype=torch.int32)[:, None].expand(joined.values.shape)
            parts = numbers.split([len(each.values) for each in coded])
            moved = self._convert(dict(zip(stored, parts, strict=True)), model)
            if all(_has_whole_rows(each, joined) for each in moved.values()):
                return {name: _rows_at(joined, each[:, 0]) for name, each in moved.items()}
        return self._convert({name: decoded(each) for name, each in stored.items()}, model)

    def _convert(self, tensors: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for name, tensor in tensors.items():
            converter.add_tensor(self.target, name, self.patterns[name], tensor)
        converted = converter.convert(self.target, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in converted.items()}


def decoded(stored: Tensor | Codes) -> Tensor:
    """The FP32 weight of codes, with no reordering or rotation of the inputs, or else the tensor itself."""
    if isinstance(stored, Tensor):
        return stored
    weight = stored.dequantize()
    if (rotation := stored.input_rotation) is not None:
        weight = (weight.unflatten(1, (-1, len(rotation))) @ rotation.T).flatten(1)
    return weight if stored.input_order is None else weight[:, stored.input_order.argsort()]


def _has_whole_rows(numbers: Tensor, codes: Codes) -> bool:
    return numbers.shape[1:] == codes.values.shape[1:] and bool((numbers == numbers[:, :1]).all())


def _rows_at(codes: Codes, rows: Tensor) -> Codes:
    return codes.map_rows(lambda each: each[rows])


class Places:
    """Sorts the names of a checkpoint, without reading a tensor.

    conversions: by the name of the first tensor that each makes.
    experts: for each module of experts whose tensors come one expert at a time, and for each name within it
        such as "3.gate_up_proj.weight", the stored name of the whole, or those of the gate and the up half.
    unplaced: the names that the model has no place for.
    """

    def __init__(self, model: Any, names: Iterable[str]) -> None:
        self._state, self._prefix = model.state_dict(), getattr(model, "base_model_prefix", None)
        self._stacks = {name: each for name, each in model.named_modules() if kind_of_experts(each)}
        rules = get_model_conversion_mapping(model) if library_of(model) == "transformers" else []
        self._renamings = [each for each in rules if isinstance(each, WeightRenaming)]
        self._converters = [each for each in rules if isinstance(each, WeightConverter)]
        self.conversions: dict[str, Conversion] = {}
        self.experts: dict[str, dict[str, list[str | None]]] = defaultdict(dict)
        self.unplaced: dict[str, str] = {}
        for name in sorted(names, key=dot_natural_key):
            self._place(name)

    def _place(self, name: str) -> None:
        target, pattern = rename_source_key(
            name, self._renamings, self._converters, self._prefix, self._state
        )
        if target not in self._state and name in self._state:
            target, pattern = name, None
        converter = next((each for each in self._converters if pattern in each.source_patterns), None)
        if self._place_in_expert(name, target, converter, pattern):
            return
        if target in self._state:
            self.conversions.setdefault(target, Conversion(target, converter)).patterns[name] = pattern
        else:
            self.unplaced[name] = target

    def _place_in_expert(self, name: str, target: str, converter: Any, pattern: str | None) -> bool:
        """A family whose float checkpoints are stacked has no rule, and other tools use the usual names."""
        if (match := _OF_AN_EXPERT.fullmatch(name)) is None:
            return False
        stack, _, projection = target.rpartition(".")
        if stack in self._stacks and converter is not None and _only_stacks(converter):
            half = converter.source_patterns.index(pattern) if converter.source_patterns[1:] else None
        else:
            projection, half = match["projection"], None
            found = (self._stack_of(each, match["stack"]) for each in (self._renamings, []))
            if (stack := next(filter(None, found), "")) == "":
                return False
            if projection in _HALVES and hasattr(self._stacks[stack], "gate_up_proj"):
                projection, half = "gate_up_proj", _HALVES.index(projection)
        parameter = f"{stack}.{projection}" + "_bias" * (match["role"] == "bias")
        if parameter not in self._state or int(match["index"]) >= self._stacks[stack].num_experts:
            return False
        inner = f"{int(match['index'])}.{projection}.{match['role']}"
        parts = self.experts[stack].setdefault(inner, [None] if half is None else [None, None])
        if len(parts) != (1 if half is None else 2) or parts[half or 0]:
            raise CheckpointError(f"{name!r} and {next(filter(None, parts))!r} stand for the same weights")
        parts[half or 0] = name
        return True

    def _stack_of(self, renamings: list[Any], stored: str) -> str | None:
        renamed, _ = rename_source_key(f"{stored}.down_proj", renamings, [], self._prefix, self._state)
        stack = str(renamed).removesuffix(".down_proj")
        return stack if stack in self._stacks else None


def _only_stacks(converter: Any) -> bool:
    steps = [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]
    return steps == [("MergeModulelist", 0), ("Concatenate", 1)][: len(converter.source_patterns)]
