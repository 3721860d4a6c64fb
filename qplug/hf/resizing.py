"""Lets `resize_token_embeddings` change a compressed table or head, which become float for that."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch import nn

from qplug.compress.walk import find_layers
from qplug.layers.label import compressed_layers, label_of, make_layer
from qplug.layers.table import ROWS, Table


def wrap_resize(base: Any) -> None:
    resize = base.resize_token_embeddings

    @functools.wraps(resize)
    def resize_token_embeddings(
        model: Any,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if layers := _token_layers(model):
            table = model.get_input_embeddings()
            size, step = new_num_tokens or table.num_embeddings, pad_to_multiple_of or 1
            if -(-size // step) * step == table.num_embeddings:
                return table
            _make_float(model, layers)
            warnings.warn(
                "the embedding table and the head are float after resizing, so that new tokens can be "
                "trained; call qplug.quantize to compress them again",
                stacklevel=2,
            )
        return resize(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)

    base.resize_token_embeddings = resize_token_embeddings


def _token_layers(model: Any) -> set[nn.Module]:
    """Find the compressed ones among the table and the head."""
    if not any(compressed_layers(model)):
        return set()
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    layers = (getattr(end, ROWS, end) for end in ends if end is not None)
    return {layer for layer in layers if label_of(layer)}


def _make_float(model: Any, layers: set[nn.Module]) -> None:
    for site in find_layers(model).values():
        if (layer := site.module) not in layers:
            continue
        own: Any = layer
        with torch.inference_mode(False):
            weight = nn.Parameter(own.weight.detach().clone())
        site.put(make_layer(weight, own.bias, {}).train(layer.training))
        tables = [parent for parent, _ in site.places if isinstance(parent, Table)]
        for table in dict.fromkeys(tables):
            table.close()
        if tables:
            _declare_ties(model, weight)


def _declare_ties(model: nn.Module, weight: nn.Parameter) -> None:
    """transformers was made to forget these when the table was opened."""
    parts: list[Any] = [part for part in model.modules() if hasattr(part, "all_tied_weights_keys")]
    for part in parts:
        modules = part.named_modules(remove_duplicate=False)
        sharing = {name: each for name, each in modules if each._parameters.get("weight") is weight}
        names = sorted(sharing, key=lambda name: not isinstance(sharing[name], nn.Embedding))
        ties = {f"{name}.weight": f"{names[0]}.weight" for name in names[1:]}
        part._tied_weights_keys = (part._tied_weights_keys or {}) | ties
        part.all_tied_weights_keys = part.all_tied_weights_keys | ties
