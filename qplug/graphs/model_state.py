"""Notices when a model has changed in a way that its captured graphs would miss."""

from __future__ import annotations

from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from qplug.layers.base import QuantizedLayer
from qplug.layers.experts import Experts
from qplug.layers.runner_cache import RunnerCache
from qplug.layers.snapshot import Snapshot


class ModelState(Snapshot):
    """Remembers what a graph has fixed: a model's attributes, its layers' runners and its tensors' addresses.

    It keeps the objects alive, so the graph stays safe to replay after one of them has been replaced. A
    runner that has not been built is in no graph, so building it later is no change.

    Every call pays for the check, and a model can have ten thousand layers in its experts. Those have no
    settings, so only their children, their tensors and whatever could intercept their calls are watched.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        in_experts = {part for each in modules if isinstance(each, Experts) for part in each.modules()}
        bare = dict.fromkeys(each for each in modules if each in in_experts and _is_bare(each))
        super().__init__(vars(each) for each in modules if each not in bare)
        # Qwen's vision-language models note each prompt's positions in an attribute, which no step reads.
        pairs = zip(self._tables, self._contents, strict=True)
        self._noting = [pair for pair in pairs if isinstance(pair[0], dict) and "rope_deltas" in pair[0]]

        layers = [each for each in bare if isinstance(each, QuantizedLayer)]
        self._children = Snapshot(each._modules for each in bare if each._modules)
        # These need a look only if some layer, of any model, has been given a tensor or a hook.
        tables = attrgetter("_buffers", "_parameters", "_forward_pre_hooks", "_forward_hooks")
        self._counted, self._counts = Snapshot(table for each in layers for table in tables(each)), _counts()
        # A patched `forward` adds an entry to one of these.
        self._attributes: list[dict[str, Any]] = list(map(vars, layers))
        self._entries = sum(map(len, self._attributes))

        self._tensors: list[Tensor] = [*model.parameters(), *model.buffers()]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        caches = (each._cache for each in modules if isinstance(each, QuantizedLayer))
        self._caches = [cache for cache in caches if not cache.is_stale()]
        self._runners = [cache.runner for cache in self._caches]
        self._versions = [cache.bias_version for cache in self._caches]

    def same_memory(self) -> bool:
        """Return whether the graph can be replayed without touching memory that has been freed."""
        return self._addresses == list(map(Tensor.data_ptr, self._tensors))

    def holds(self) -> bool:
        for table, contents in self._noting:
            contents["rope_deltas"] = table.get("rope_deltas")
        if (counts := _counts()) != self._counts and self._counted.holds():
            self._counts = counts
        return (
            counts == self._counts
            and super().holds()
            and self._children.holds()
            and sum(map(len, self._attributes)) == self._entries
            and all(map(is_, map(attrgetter("runner"), self._caches), self._runners))
            and self._versions == list(map(attrgetter("bias._version"), self._caches))
        )


def _counts() -> tuple[int, int]:
    return RunnerCache.clearings, RemovableHandle.next_id


def _is_bare(module: nn.Module) -> bool:
    """Return whether this is a compressed layer or a mere container, and nothing intercepts it."""
    is_watched = module._forward_pre_hooks or module._forward_hooks or "forward" in vars(module)
    return (isinstance(module, QuantizedLayer) or type(module) is nn.Module) and not is_watched
