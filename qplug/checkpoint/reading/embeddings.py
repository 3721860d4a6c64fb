"""Nearly every GGUF has a compressed table and head, which a format that keeps those float cannot take."""

from __future__ import annotations

import copy
import warnings
from typing import Any

from torch import nn

from qplug.compress.protection import output_heads
from qplug.compress.walk import Site, find_layers, plain_layer
from qplug.export_format import ExportFormat
from qplug.layers.label import label_of
from qplug.layers.table import Table


def with_held_embeddings(model: nn.Module, name: str, format: ExportFormat | None) -> nn.Module:
    """Give the model, or a copy in which the tables and heads that the format does not hold are decoded.

    The copy shares all other tensors. Only another tool's codes are decoded: they have no float original.
    """
    if format is None or any("embeddings" in options for options in format.defaults.values()):
        return model
    heads, backends = set(output_heads(model)), {variant.partition(":")[0] for variant in format.variants}

    def is_unheld(site: Site) -> bool:
        if (label := label_of(site.module)) is None or not label.is_read:
            return False
        return site.is_table or (site.module in heads and label.backend not in backends)

    if not (names := [site.name for site in find_layers(model).values() if is_unheld(site)]):
        return model
    twin = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    sites = find_layers(twin)
    for site in map(sites.__getitem__, names):
        site.put(plain_layer(site.module))
        for parent, _ in site.places:
            if isinstance(parent, Table):
                parent.close()
    # The ties of compressed tables were struck from transformers' lists.
    parts: list[Any] = [part for part in twin.modules() if hasattr(part, "all_tied_weights_keys")]
    for part in reversed(parts):
        if type(part)._tied_weights_keys:
            vars(part).pop("_tied_weights_keys", None)
        part.all_tied_weights_keys = part.get_expanded_tied_weights_keys(all_submodels=True)
    listed = " and ".join(map(repr, names))
    warnings.warn(f"{name} keeps embeddings float, so it has the decoded weights of {listed}", stacklevel=2)
    return twin
