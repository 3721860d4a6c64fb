"""The layers that `protect` leaves: those whose error nothing later can absorb, or that all blocks share.

first: reads nothing but the model's arguments, or is the first convolution to run.
last: only the model's output reads it, or it is the last layer to run.
time embedding: the first two layers that read nothing but a time argument, and any named `*time_emb*`.
output head: `get_output_embeddings()` returns it.
router: stands beside a module named `experts`, and has a name that ends in `gate` or `router`.

The first and the last convolution to be declared are protected too, if following `forward` never meets them.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping

from torch import nn

from qplug.compress.dataflow import Dataflow, Origin, follow_forward
from qplug.compress.walk import Site, find_layers, names_of, weight_shape
from qplug.inputs.components import Components
from qplug.layers.holder import Holder

_TIME_ARGUMENT = re.compile(r"t|times?|time_?steps?(_\w+)?|sigmas?|noise_(level|label)s?")
# The embedding is a two-layer network. The modulations that read it are a quarter of some models.
_TIME_LAYERS = 2
_ROUTER = re.compile(r"(\w+_)?(gate|router)")


def protected_layers(
    model: nn.Module, sites: Mapping[str, Site], adapters: Collection[int]
) -> dict[str, str]:
    """The reason for each protected layer, by name. `adapters` are the ids of the modules to look past."""
    if isinstance(model, Components):
        return {
            f"{name}.{layer}": reason
            for name, part in model.items()
            for layer, reason in protected_layers(part, find_layers(part), adapters).items()
        }
    names = {site.module: name for name, site in sites.items() if id(site.module) not in adapters}
    flow = follow_forward(model, lambda module: module in names or _is_other_layer(module, adapters))
    convolutions = [layer for layer in names if len(weight_shape(layer)) == 4]
    in_blocks = _layers_in_blocks(model, names)
    # A linear layer is an end only beside a body: a plain perceptron or a bare stack of blocks is all body.
    ends = names.keys() - in_blocks | set(convolutions) if in_blocks or convolutions else set()
    unseen = [layer for layer in convolutions[:1] + convolutions[-1:] if layer not in flow.reads]
    # A branch that is never taken can hide an end from the data's flow, but not from the order of the calls.
    by_order = [layer for layer in flow.reads if isinstance(layer, nn.modules.conv._ConvNd)][:1] + list(
        flow.reads
    )[-1:]
    named_for_time = [sites[name].module for name in names_of(sites).matching("*time_emb*")]
    # Of several reasons the last is given.
    reasons = {
        "protected first or last layer": [*ends.intersection([*_ends(flow), *by_order]), *unseen],
        "protected time embedding": [*_time_embedding(flow), *named_for_time],
        "protected output head": list(output_heads(model)),
        "protected router": list(_routers(model)),
    }
    return {names[layer]: reason for reason, layers in reasons.items() for layer in layers if layer in names}


def _is_other_layer(module: nn.Module, adapters: Collection[int]) -> bool:
    """Such as an embedding or a 3-D convolution."""
    is_leaf = not module._modules and id(module) not in adapters
    return isinstance(module, Holder) or (is_leaf and any(each.ndim > 1 for each in module.parameters()))


def _ends(flow: Dataflow) -> set[Origin]:
    """The layers that read the model's arguments alone, and those that only its output reads."""
    first = {layer for layer, read in flow.reads.items() if read and all(isinstance(x, str) for x in read)}
    return first | set(flow.returned).difference(*(read - {layer} for layer, read in flow.reads.items()))


def _time_embedding(flow: Dataflow) -> set[nn.Module]:
    arguments = {origin for read in flow.reads.values() for origin in read if isinstance(origin, str)}
    time: set[Origin] = {name for name in arguments if _TIME_ARGUMENT.fullmatch(name)}
    layers: set[nn.Module] = set()
    # Where time is all that the layers read, it is the model's data.
    for _ in range(_TIME_LAYERS if time != arguments else 0):
        layers = {layer for layer, read in flow.reads.items() if read and read <= time | layers}
    return layers


def _layers_in_blocks(model: nn.Module, layers: Collection[nn.Module]) -> set[nn.Module]:
    """A block is a member of a list of modules that holds several layers."""
    lists = [
        each for each in model.modules() if isinstance(each, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    ]
    members = (
        [part for part in member.modules() if part in layers] for each in lists for member in each.children()
    )
    return {layer for inside in members if len(inside) > 1 for layer in inside}


def _routers(model: nn.Module) -> Iterator[nn.Module]:
    for block in (module for module in model.modules() if "experts" in module._modules):
        for name, child in block.named_children():
            if _ROUTER.fullmatch(name):
                yield from child.modules()


def output_heads(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        getter = getattr(type(module), "get_output_embeddings", None)
        try:
            head = getter and getter(module)
        except (AttributeError, NotImplementedError):
            continue
        if isinstance(head, nn.Module):
            yield from head.modules()
