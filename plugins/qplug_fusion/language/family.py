"""A family of language models: a description, and the check that a model computes only what it describes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

from torch import nn
from transformers import DynamicCache

import qplug
from qplug_fusion.language.decoder import LanguageDecoder
from qplug_fusion.language.feed_forward import GATES
from qplug_fusion.language.parts import LanguageModel, Unsupported, like_of
from qplug_kernels.runtime import gpu_obstacle
from qplug_kernels.runtime.params import is_vector_of
from qplug_kernels.weight_only.product import KERNEL_DTYPES

_STOCK_MODULES = (nn.Embedding, nn.ModuleList, nn.Dropout, nn.Conv1d, nn.Module)


@dataclass(frozen=True)
class Family:
    """The models whose classes the Python module of this name defines. An entry point may name one.

    `describe` says which of a model's modules are which parts. A subclass from elsewhere is no member, since
    it may compute anything.
    """

    module: str
    describe: Callable[[Any], LanguageModel]

    @qplug.hookimpl
    def qplug_build_decoder(
        self, model: nn.Module, capture: qplug.Capture
    ) -> qplug.Decoder | qplug.Skip | None:
        kind = type(model)
        if kind.__module__ != self.module or not kind.__name__.endswith(
            ("ForCausalLM", "ForConditionalGeneration")
        ):
            return None
        if reason := next(self._obstacles(model), None) or _wrong_place(model):
            return qplug.Skip(reason)
        try:
            # The experts' activation is tried on the CPU, where a GPU's kernel cannot run.
            with qplug.without_hub_kernels(model):
                described = self.describe(model)
            reason = _other_windows(model, described)
            # Its `fill_cache` stands in for `keys_and_values`.
            return qplug.Skip(reason) if reason else cast(qplug.Decoder, LanguageDecoder(described, capture))
        except Unsupported as error:
            return qplug.Skip(str(error))

    def _obstacles(self, model: Any) -> Iterator[str]:
        """The decoder calls the linear layers and the embeddings, and goes around every other module."""
        body = model.get_decoder()
        head = model.get_output_embeddings() or body
        used = {model, model.base_model, *head.modules(), *body.modules()}
        for name, module in model.named_modules():
            if module not in used:
                continue
            if qplug.is_intercepted(module):
                yield f"{name or 'the model'} has a hook or a patched forward"
            if hasattr(type(module), "adapter_layer_names"):
                yield f"{name} has an adapter; merge it before quantizing"
            if qplug.has_active_dropout(module):
                yield "dropout is on; call model.eval()"
        for name, module in _outside_linears(body, "model"):
            # A compressed table or stack of experts has a subclass of the class that it had.
            kind = getattr(type(module), "own_class", type(module))
            if not (kind.__module__ == self.module or kind in _STOCK_MODULES or kind.__name__ in GATES):
                yield f"{name} is a {type(module).__name__}"
        if not (isinstance(head, nn.Linear) or head is body):
            yield f"the head is a {type(head).__name__}"


def _other_windows(model: Any, described: LanguageModel) -> str | None:
    """transformers gives a cache the windows that its configuration names, whatever the attention does."""
    cache = DynamicCache(config=model.config.get_text_config(decoder=True))
    windows = [getattr(layer, "sliding_window", None) for layer in cache.layers]
    if windows != [layer.mixer.window for layer in described.layers]:
        return "its configuration gives its cache other windows than its attention has"
    return None


def _wrong_place(model: Any) -> str | None:
    like = like_of(next(each for each in model.get_decoder().modules() if isinstance(each, nn.Embedding)))
    if not like.is_cuda:
        return "the model is not on an NVIDIA GPU"
    if reason := gpu_obstacle(like.device):
        return reason
    if like.dtype not in KERNEL_DTYPES:
        return f"the model is in {like.dtype}; load it in bfloat16 or float16"
    norms = [module for module in model.get_decoder().modules() if "Norm" in type(module).__name__]
    if not all(is_vector_of(each, like.dtype, like.device) for norm in norms for each in norm.parameters()):
        return "its norms differ from its embedding in dtype or device, or 8 does not divide their width"
    return None


def _outside_linears(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    if not isinstance(module, nn.Linear):
        yield name, module
        for attribute, child in module.named_children():
            yield from _outside_linears(child, f"{name}.{attribute}")
