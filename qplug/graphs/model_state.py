"""Notices when a model has changed in a way that its captured graphs would miss."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter, is_
from typing import Any

from torch import nn

from qplug.layers.base import QuantizedLayer
from qplug.layers.experts import Experts
from qplug.layers.layers_state import LayersState, counts_edits, tensors_of
from qplug.layers.runner_cache import NEVER_CHANGES, Edits
from qplug.layers.snapshot import Addresses, Snapshot


class ModelState(Snapshot):
    """Remembers what a graph has fixed: a model's attributes, its layers' runners and its tensors' addresses.

    It keeps the objects alive, so the graph stays safe to replay after one of them has been replaced. The
    layers of the experts are left to `experts`, which must be asked too.
    """

    def __init__(self, model: nn.Module, noted: Iterable[tuple[dict[str, Any], str]] = ()) -> None:
        """`noted` has attributes that each call sets anew, as a module's `vars` and a name."""
        modules = list(model.modules())
        in_experts = {part for each in modules if isinstance(each, Experts) for part in each.modules()}
        counted = dict.fromkeys(each for each in modules if each in in_experts and counts_edits(each))
        others = [each for each in modules if each not in counted]
        super().__init__(map(vars, others))
        # Qwen's vision-language models note each prompt's positions in an attribute, which no step reads.
        noted = [*noted, *((vars(each), "rope_deltas") for each in others if "rope_deltas" in vars(each))]
        contents = dict(zip(map(id, self._tables), self._contents, strict=True))
        self._noted = [(table, contents[id(table)], name) for table, name in noted]
        self.experts = ExpertsState(list(counted))
        self._addresses, self._runners = Addresses(tensors_of(others)), _Runners(others)

    def same_memory(self) -> bool:
        """Return whether the graph can be replayed without touching memory that has been freed."""
        return self._addresses.hold()

    def holds(self) -> bool:
        for table, contents, name in self._noted:
            contents[name] = table.get(name)
        return super().holds() and self._runners.hold()


class ExpertsState(LayersState):
    """Watches the experts' layers, whose forty thousand addresses can take ten milliseconds to compare.

    It keeps their memory alive, so the caller can set the GPU to work before it asks whether the result will
    be of use.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        super().__init__(modules)
        self._runners = _Runners(modules)
        self._memory = [each.untyped_storage() for each in self.addresses.tensors if each.is_cuda]

    def holds(self) -> bool:
        return super().holds() and self._runners.hold()


class _Runners:
    """The runners of some layers. One that has not been built is in no graph, so building it is no change."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._edits = Edits.count
        caches = (each._cache for each in modules if isinstance(each, QuantizedLayer))
        self._caches = [cache for cache in caches if not cache.is_stale()]
        self._runners = [cache.runner for cache in self._caches]
        biased = [cache for cache in self._caches if cache.bias is not NEVER_CHANGES]
        self._biases = [cache.bias for cache in biased]
        self._versions = [cache.bias_version for cache in biased]

    def hold(self) -> bool:
        # Dropping or replacing a runner counts as an edit. A write into a bias does not.
        if (edits := Edits.count) != self._edits:
            if not all(map(is_, map(attrgetter("runner"), self._caches), self._runners)):
                return False
            self._edits = edits
        return self._versions == list(map(attrgetter("_version"), self._biases))
