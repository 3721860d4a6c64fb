"""Notices when a model has changed in a way that its captured graphs would miss."""

from __future__ import annotations

from collections.abc import Iterable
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
    runner that has not been built is in no graph, so building it later is no change. The layers of the
    experts are left to `experts`, which must be asked too.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        in_experts = {part for each in modules if isinstance(each, Experts) for part in each.modules()}
        bare = dict.fromkeys(each for each in modules if each in in_experts and _is_bare(each))
        others = [each for each in modules if each not in bare]
        super().__init__(map(vars, others))
        # Qwen's vision-language models note each prompt's positions in an attribute, which no step reads.
        pairs = zip(self._tables, self._contents, strict=True)
        self._noting = [pair for pair in pairs if isinstance(pair[0], dict) and "rope_deltas" in pair[0]]
        self.experts = ExpertsState(list(bare))

        self._tensors = _tensors_of(others)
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
        return (
            super().holds()
            and all(map(is_, map(attrgetter("runner"), self._caches), self._runners))
            and self._versions == list(map(attrgetter("bias._version"), self._caches))
        )


class ExpertsState:
    """Watches the children and the tensors of the experts' modules, and whatever could intercept their calls.

    There can be twenty thousand of them, and a look at all takes some 20 ms. So this keeps their memory
    alive, and the caller can set the GPU to work before it asks whether the result will be of use.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        layers = [each for each in modules if isinstance(each, QuantizedLayer)]
        self._children = Snapshot(each._modules for each in modules if each._modules)
        # These need a look only if some layer, of any model, has been given a tensor or a hook.
        tables = attrgetter("_buffers", "_parameters", "_forward_pre_hooks", "_forward_hooks")
        self._counted, self._counts = Snapshot(table for each in layers for table in tables(each)), _counts()
        # A patched `forward` adds an entry to one of these.
        self._attributes: list[dict[str, Any]] = list(map(vars, layers))
        self._entries = sum(map(len, self._attributes))
        self._tensors = _tensors_of(layers)
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._memory = [each.untyped_storage() for each in self._tensors if each.is_cuda]

    def holds(self) -> bool:
        if (counts := _counts()) != self._counts and self._counted.holds():
            self._counts = counts
        return (
            counts == self._counts
            and self._children.holds()
            and sum(map(len, self._attributes)) == self._entries
            and self._addresses == list(map(Tensor.data_ptr, self._tensors))
        )


def _tensors_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    return [tensor for each in modules for tensor in (*each.parameters(False), *each.buffers(False))]


def _counts() -> tuple[int, int]:
    return RunnerCache.clearings, RemovableHandle.next_id


def _is_bare(module: nn.Module) -> bool:
    """Return whether this is a compressed layer or a mere container, and nothing intercepts it."""
    is_watched = module._forward_pre_hooks or module._forward_hooks or "forward" in vars(module)
    return (isinstance(module, QuantizedLayer) or type(module) is nn.Module) and not is_watched
