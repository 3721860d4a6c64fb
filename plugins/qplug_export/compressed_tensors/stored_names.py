"""Gives tensors the names of their architecture's checkpoints, by running transformers' rules backwards."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    rename_source_key,
    revert_weight_conversion,
)

import qplug
from qplug_export.experts import expert_layers, has_halves, holder_of, is_transposed

_ROLES = ("weight", "weight_packed", "weight_scale")


class Piece(NamedTuple):
    """Some rows of one of the model's layers, which a checkpoint stores as a layer of this name."""

    name: str
    rows: slice = slice(None)


class StoredNames:
    """Names the tensors of a model whose layers of the given names are compressed.

    A model gets the names of the checkpoint that it came from. If that has transformers' own, or there is
    none, it gets those of the architecture's first checkpoints, which the servers know best.
    """

    def __init__(self, model: Any, compressed: Collection[str]) -> None:
        self._model, self._skeleton = model, qplug.skeleton_of(model)
        self._loading = get_model_conversion_mapping(self._skeleton)
        self._experts = [name for name in expert_layers(model) if name in compressed]
        plain = set(compressed) - set(self._experts)
        keys = {f"{name}.{role}" for name in plain for role in _ROLES}
        # A rule that splits or joins tensors would do so to a packed layer's shape too.
        rules = [rule for rule in self._source_rules() if not _converts_any(rule, keys)]
        # transformers reads its own names in any case, but compressed experts only through its rules.
        is_sound = self._leads_back(rules, keys | self._skeleton.state_dict().keys())
        self._rules = rules if is_sound else list(filter(_stacks_experts, rules))

    def of(self, layer: str) -> str:
        """Give the stored name of a layer that is stored whole."""
        name, converter = rename_source_key(f"{layer}.weight", *self._backwards, reverse=True)
        return layer if converter else str(name).removesuffix(".weight")

    def pieces(self, layer: str) -> list[Piece]:
        """Whole rows move, so the codes survive."""
        if layer in self._expert_pieces:
            return self._expert_pieces[layer]
        if (holder := holder_of(self._model, layer)) is None:
            return [Piece(self.of(layer))]
        # The servers know these names of an expert's layers, whatever the rules make of the stacks'.
        expert, _, role = layer.rpartition(".")
        expert = self.of(f"{expert}.layer").removesuffix(".layer")
        if role != "gate_up_proj" or not has_halves(holder):
            return [Piece(f"{expert}.{role}")]
        half = self._model.get_submodule(layer).out_features // 2
        return [Piece(f"{expert}.gate_proj", slice(half)), Piece(f"{expert}.up_proj", slice(half, None))]

    def floats(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors under their stored names. A stack goes alone, since splitting it copies it."""
        stacks = {key: each for key, each in tensors.items() if each.ndim == 3 and ".experts." in key}
        others = {key: each for key, each in tensors.items() if key not in stacks}
        self._skeleton._weight_conversions = self._rules
        for part in (others, *({key: each} for key, each in stacks.items())):
            yield from revert_weight_conversion(self._skeleton, part).items()

    @property
    def splits_experts(self) -> bool:
        return any(map(_stacks_experts, self._rules))

    @property
    def unread_experts(self) -> list[str]:
        """The layers of the experts that transformers has no rule to stack."""
        return [name for name in self._experts if name not in self._expert_pieces]

    @functools.cached_property
    def _backwards(self) -> tuple[list[Any], list[Any]]:
        return _by_kind([rule.reverse_transform() for rule in reversed(self._rules)])

    @functools.cached_property
    def _expert_pieces(self) -> dict[str, list[Piece]]:
        """Send stacks through the rules in which each row holds its layer's number and its own."""
        stacks = defaultdict(list)
        for number, name in enumerate(self._experts):
            holder, _, role = name.rsplit(".", 2)
            rows = torch.arange(self._model.get_submodule(name).out_features, dtype=torch.int32)
            axis = 0 if is_transposed(holder_of(self._model, name)) else 1
            stacks[f"{holder}.{role}"].append(torch.stack([torch.full_like(rows, number), rows], axis))
        self._skeleton._weight_conversions = [
            rule for rule in self._rules if _stacks_experts(rule) or not isinstance(rule, WeightConverter)
        ]
        stored = revert_weight_conversion(
            self._skeleton, {key: torch.stack(each) for key, each in stacks.items()}
        )
        pieces = defaultdict(list)
        for key, marks in stored.items():
            if marks.ndim == 2:
                number, first = marks[0].tolist()
                pieces[self._experts[number]].append(
                    Piece(key.removesuffix(".weight"), slice(first, first + len(marks)))
                )
        return dict(pieces)

    def _source_rules(self) -> list[Any]:
        # A language model that was loaded without its tower must not get the whole's prefix back.
        used = {
            _identity(rule)
            for rule in vars(self._model).get("_weight_conversions") or ()
            if not isinstance(rule, PrefixChange) or rule.scope_prefix
        }
        rules = get_model_conversion_mapping(self._skeleton, add_legacy=False)
        if not used.intersection(map(_identity, rules)):
            return [rule for rule in rules if not isinstance(rule, PrefixChange)]
        return [
            rule for rule in rules if _identity(rule) in used or (self._experts and _stacks_experts(rule))
        ]

    def _leads_back(self, rules: Sequence[Any], keys: Collection[str]) -> bool:
        """Return whether `from_pretrained` would put each renamed tensor in its place again."""
        backwards = _by_kind([rule.reverse_transform() for rule in reversed(rules)])
        places, forwards = dict.fromkeys(keys, True), _by_kind(self._loading)
        for key in keys:
            stored, converter = rename_source_key(key, *backwards, reverse=True)
            loaded, _ = rename_source_key(stored, *forwards, self._skeleton.base_model_prefix, places)
            if not converter and key != (loaded if loaded in places else stored):
                return False
        return True


def _by_kind(rules: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Give the renamings and the converters."""
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    return [rule for rule in rules if rule not in converters], converters


def _identity(rule: Any) -> tuple[Any, ...]:
    """A quantizer adds sources to a converter, and leaves its targets."""
    sources = () if isinstance(rule, WeightConverter) else rule.source_patterns
    return rule.scope_prefix, *sources, *rule.target_patterns


def _stacks_experts(rule: Any) -> bool:
    return isinstance(rule, WeightConverter) and all(
        "*" in each and "experts" in each for each in rule.source_patterns
    )


def _converts_any(rule: Any, keys: Collection[str]) -> bool:
    if not isinstance(rule, WeightConverter):
        return False
    backwards = rule.reverse_transform()
    return any(backwards.rename_source_key(key)[1] for key in keys)
