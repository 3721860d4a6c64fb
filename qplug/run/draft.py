"""A draft shows in seconds which layers a variant would compress and how, with no data and no copy."""

from __future__ import annotations

import copy
from dataclasses import replace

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
from qplug.layers.label import label_of, make_layer, set_label
from qplug.records import Context, Skip, Statistics
from qplug.variants.recipe import Recipe

_ROWS = 16


def draft_of(model: nn.Module, variant: Recipe | str, context: Context) -> nn.Module:
    """Give a model that shares the float tensors, and whose compressed layers hold only their first rows.

    It cannot run. Its labels have the whole shapes.
    """
    draft = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    with opened(draft, tables=takes_embeddings(variant)):
        sites = find_layers(draft)
        for name, planned in plan_work(LayerFilter(draft, sites), variant, context, Summary()).items():
            _compress_first_rows(sites[name], planned, context.device)
    return draft


def asked_for(model: nn.Module, variant: Recipe | str, context: Context) -> dict[str, int]:
    """Give the float bytes of each layer that a variant is meant for, whether or not its backend takes it."""
    with opened(model, tables=takes_embeddings(variant)):
        sites = find_layers(model)
        work = plan_work(LayerFilter(model, sites), variant, context, Summary())
        sizes = {name: sites[name].module.get_parameter("weight").nbytes for name in work}
        # These are no layers, so only a variant that lists its layers does not ask for them.
        lists_layers = all(planned.resolved.core.include for planned in work.values())
        closed = {} if lists_layers else dict(model.named_parameters())
        return sizes | {
            name: each.nbytes for name, each in closed.items() if _is_stack_of_experts(name, each)
        }


def _is_stack_of_experts(name: str, parameter: torch.Tensor) -> bool:
    return parameter.ndim > 1 and "expert" in name and (parameter.ndim == 3 or not name.endswith(".weight"))


def outlines_of(draft: nn.Module) -> dict[str, Codes]:
    """Give each compressed layer's codes on the CPU, with its first row repeated over its whole shape."""
    return {
        name: _outline(codes_of(name, layer, label), label.shape[0])
        for name, layer, label in coded_layers(draft)
    }


def _outline(codes: Codes, rows: int) -> Codes:
    codes = codes.map_rows(lambda each: each[:1].to("cpu", copy=True).expand(rows, *each.shape[1:]))
    return codes if codes.input_scale is None else replace(codes, input_scale=codes.input_scale.cpu())


def _compress_first_rows(site: Site, planned: PlannedVariant, device: torch.device) -> None:
    whole, shape = site.module, weight_shape(site.module)
    if len(shape) == 2:
        layer = plain_layer(whole)
        bias = None if layer.bias is None else nn.Parameter(layer.bias[:_ROWS])
        site.put(make_layer(nn.Parameter(layer.weight[:_ROWS]), bias, {}))
    # Ranges decide whether a layer is smoothed. A Hessian would change only the values.
    ones = torch.ones(shape[1], device=device)
    ranges = Statistics(amax=ones, weight_amax=ones, mean=torch.zeros_like(ones))
    result = compress_layer(site, planned, ranges if planned.plan.statistics == ("amax",) else None, device)
    if isinstance(result, Skip):
        site.put(whole)
        return
    label = label_of(result)
    assert label is not None
    set_label(result, replace(label, shape=shape))
    site.put(result)
