"""A draft shows in seconds which layers a variant would compress and how, with no data and no copy."""

from __future__ import annotations

import copy
import re
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from qplug.checkpoint.exporting import coded_layers, codes_of
from qplug.codes import Codes
from qplug.compress.filters import LayerFilter
from qplug.compress.holders import opened
from qplug.compress.planning import plan_work, takes_embeddings
from qplug.compress.replace import PlannedVariant, compress_layer
from qplug.compress.summary import Summary
from qplug.compress.walk import Site, find_layers, plain_layer, weight_shape
from qplug.export_format import ExportFormat
from qplug.layers.label import label_of, make_layer, set_label
from qplug.records import Context, Skip, Statistics
from qplug.variants.recipe import Recipe

DRAFT_ROWS = 16


def draft_of(model: nn.Module, variant: Recipe | str, context: Context) -> nn.Module:
    """Give a model that shares the float tensors, and whose compressed layers hold only their first rows.

    It cannot run. Its labels have the whole shapes.
    """
    draft = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    with opened(draft, tables=takes_embeddings(variant)):
        sites = find_layers(draft)
        made: dict[tuple[int, str, tuple[int, ...]], nn.Module | Skip] = {}
        for name, planned in plan_work(LayerFilter(draft, sites), variant, context, Summary()).items():
            site = sites[name]
            # Blocks are alike, as are their ten thousand experts. Only smoothing goes by a block's name.
            numbers = r"(?<=experts\.)\d+" if planned.plan.statistics == ("amax",) else r"\d+"
            kind = id(planned), re.sub(numbers, "", name), weight_shape(site.module)
            if kind not in made:
                made[kind] = _first_rows(site, planned, context.device)
            if not isinstance(layer := made[kind], Skip):
                site.put(_twin(layer))
    return draft


def asked_for(model: nn.Module, variant: Recipe | str, context: Context) -> dict[str, int]:
    """Give the float bytes of each layer that a variant is meant for, whether or not its backend takes it."""
    with opened(model, tables=takes_embeddings(variant)):
        sites = find_layers(model)
        work = plan_work(LayerFilter(model, sites), variant, context, Summary())
        sizes = {name: _float_bytes(sites[name].module) for name in work}
        # These are no layers, so only a variant that lists its layers does not ask for them.
        lists_layers = all(planned.resolved.core.include for planned in work.values())
        closed = {} if lists_layers else dict(model.named_parameters())
        return sizes | {
            name: each.nbytes for name, each in closed.items() if _is_stack_of_experts(name, each)
        }


def _float_bytes(layer: Any) -> int:
    """A layer that was read from another tool's codes shows its weight without decoding it."""
    return int(layer.weight.numel() * layer.weight.element_size())


def _is_stack_of_experts(name: str, parameter: torch.Tensor) -> bool:
    return parameter.ndim > 1 and "expert" in name and (parameter.ndim == 3 or not name.endswith(".weight"))


def outlines_of(draft: nn.Module, format: ExportFormat | None) -> dict[str, Codes]:
    """Give each compressed layer's codes on the CPU, with its first row repeated over its whole shape."""
    outlines, of_twins = {}, {}
    for name, layer, label in coded_layers(draft):
        if (key := id(layer._buffers)) not in of_twins:
            of_twins[key] = _outline(codes_of(name, layer, label, format), label.shape[0])
        outlines[name] = of_twins[key]
    return outlines


def _outline(codes: Codes, rows: int) -> Codes:
    codes = codes.map_rows(lambda each: each[:1].to("cpu", copy=True).expand(rows, *each.shape[1:]))
    return codes if codes.input_scale is None else replace(codes, input_scale=codes.input_scale.cpu())


def compress_stand_in(
    site: Site, planned: PlannedVariant, device: torch.device, weight: torch.Tensor | None
) -> nn.Module | Skip:
    """Compress a layer of this weight [rows, K] as if it stood at the site, or with `None` the layer itself.

    The model is left as it was.
    """
    whole = site.module
    if weight is not None:
        bias = None if whole._parameters.get("bias") is None else nn.Parameter(weight.new_zeros(len(weight)))
        site.put(make_layer(nn.Parameter(weight), bias, {}))
    # Ranges decide whether a layer is smoothed. A Hessian would change only the values.
    ones = torch.ones(weight_shape(whole)[1], device=device)
    ranges = Statistics(amax=ones, weight_amax=ones, mean=torch.zeros_like(ones))
    try:
        return compress_layer(site, planned, ranges if planned.plan.statistics == ("amax",) else None, device)
    finally:
        site.put(whole)


def _first_rows(site: Site, planned: PlannedVariant, device: torch.device) -> nn.Module | Skip:
    shape = weight_shape(site.module)
    weight = plain_layer(site.module).weight[:DRAFT_ROWS] if len(shape) == 2 else None
    result = compress_stand_in(site, planned, device, weight)
    if not isinstance(result, Skip) and (label := label_of(result)):
        set_label(result, replace(label, shape=shape))
    return result


def _twin(module: nn.Module) -> nn.Module:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin
