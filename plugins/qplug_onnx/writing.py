"""Writes the folder of an export."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common
from torch import nn

import qplug
from qplug_onnx.companion_files import write_companions
from qplug_onnx.examples import Example
from qplug_onnx.graph_files import GRAPH, MAX_INLINE_BYTES
from qplug_onnx.lowering import lower
from qplug_onnx.quicker import keep_norms_apart
from qplug_onnx.session import open_graph
from qplug_onnx.tracing import trace


def write(
    model: nn.Module,
    layers: Mapping[str, qplug.Codes],
    companions: Mapping[str, Any],
    example: Example,
    folder: Path,
) -> None:
    store = qplug.DiskStore(folder)
    traced = trace(model, layers, example, store)
    onnxscript.optimizer.optimize(traced)
    lower(traced.graph, model, layers, store)
    store.catch_up()
    keep_norms_apart(traced.graph)
    ir.passes.Sequential(
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedOpsetsPass(),
        # With these two, layers that read one input round it once.
        common.DeduplicateHashedInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        # The exporter's notes hold stack traces, with the user's paths.
        common.ClearMetadataAndDocStringPass(),
    )(traced)
    path = folder / GRAPH
    path.parent.mkdir()
    size = sum(value.const_value.nbytes for value in traced.graph.initializers.values())
    is_apart = size > MAX_INLINE_BYTES
    # optimum looks for external data under this name.
    ir.save(traced, path, external_data=f"{path.name}_data" if is_apart else None)
    _warn_of_fixed_axes(traced.graph, example)
    # A trace can hold operators or types that ONNX Runtime has no kernel for.
    open_graph(path, torch.device("cpu"), stays_mapped=is_apart).run(
        None, {name: tensor.numpy() for name, tensor in example.inputs.items()}
    )
    write_companions(model, companions, folder)


def _warn_of_fixed_axes(graph: ir.Graph, example: Example) -> None:
    """Sizes of images and of features are often fixed, but a batch's or a text's is a surprise."""
    for value in graph.inputs:
        counts_tokens = not example.inputs[value.name].is_floating_point()
        for place, axis in example.axes[value.name].items():
            if isinstance(size := value.shape[place], int) and (place == 0 or (place == 1 and counts_tokens)):
                warnings.warn(
                    f"the graph's {axis.name} is fixed at {size}, since the model's steps depend on it",
                    stacklevel=2,
                )
