"""Replays the steps of transformers' own decoding loop, for a model that no fusion plugin knows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from qplug.graphs.decode_loop import cache_name, has_own_cache
from qplug.layers.experts import has_separate_experts
from qplug.layers.interception import is_intercepted
from qplug.measure.capture import on_side_stream, record

# Each call pays for a capture, and transformers' attention reads a static cache's empty part too.
_MIN_STEPS, _MAX_TOKENS = 16, 8192


def static_cache(model: Any, tokens: Tensor, config: Any, arguments: Mapping[str, Any]) -> Any:
    """Make a cache whose steps can be replayed, or `None` where that would be wrong or no quicker."""
    from transformers import DynamicCache, StaticCache, StaticLayer

    suited = (
        tokens.is_cuda
        and model._can_compile_fullgraph
        and model.config._attn_implementation in ("sdpa", "eager")
        and type(arguments.get(cache_name())) is DynamicCache
        and arguments.get("inputs_embeds") is None
        and not (config.return_dict_in_generate or has_own_cache(config, arguments))
        and tokens.shape[1] + _MIN_STEPS <= config.max_length <= _MAX_TOKENS
        and not has_separate_experts(model)
        and not any(map(is_intercepted, model.modules()))
    )
    cache = StaticCache(model.config, config.max_length) if suited else None
    # Sliding windows and recurrent layers count in Python, which a replay would leave out.
    return cache if cache is not None and all(type(layer) is StaticLayer for layer in cache.layers) else None


class ReplayedSteps:
    """Stands in for the model in one call of `generate`. The first step warms up and the second is recorded.

    Steps stay eager if that fails, or if they differ in more than the values of their tensors.
    """

    def __init__(self, model: Callable[..., Any]) -> None:
        self.replays = 0
        self._model = model
        self._signature: object = None
        self._recorded: tuple[torch.cuda.CUDAGraph, list[Any], Any] | None = None

    def __call__(self, **inputs: Any) -> Any:
        cache = inputs.pop(cache_name())
        leaves, structure = pytree.tree_flatten(inputs)

        def step(given: list[Any]) -> Any:
            return self._model(**{cache_name(): cache}, **pytree.tree_unflatten(given, structure))

        state = [value for layer in cache.layers for value in vars(layer).values()]
        signature = (
            [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves],
            [value.data_ptr() if isinstance(value, Tensor) else value for value in state],
        )
        if self._signature is None:
            self._signature = signature
            with on_side_stream():
                return step(leaves)
        if self._recorded is None and signature == self._signature:
            self._record(step, leaves)
        if self._recorded is None or signature != self._signature:
            return step(leaves)
        graph, fixed, output = self._recorded
        for place, leaf in zip(fixed, leaves, strict=True):
            if isinstance(leaf, Tensor):
                place.copy_(leaf)
        graph.replay()
        self.replays += 1
        return output

    def _record(self, step: Callable[[list[Any]], Any], leaves: list[Any]) -> None:
        fixed = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        try:
            with on_side_stream():
                graph, output = record([lambda: step(fixed)])
        except RuntimeError:
            # Nothing has run, so the cache is as it was. No signature equals this one.
            self._signature = object()
        else:
            self._recorded = (graph, fixed, output)
