"""Puts the stored codes and ONNX Runtime's operators in the place of a trace's placeholders."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

import qplug
from qplug_onnx.int8 import Int8Layer
from qplug_onnx.nodes import CONTRIB, Nodes
from qplug_onnx.rules import obstacle
from qplug_onnx.stored import StoredLayer
from qplug_onnx.tracing import DOMAIN, WEIGHT
from qplug_onnx.weight_only import WeightOnlyLayer


def lower(
    graph: ir.Graph, model: nn.Module, layers: Mapping[str, qplug.Codes], store: qplug.DiskStore
) -> None:
    placeholders = {node: node.attributes.get_string("layer") for node in graph if node.domain == DOMAIN}
    read = {name for node, name in placeholders.items() if node.op_type == WEIGHT}
    op = Nodes(graph, store)
    stored: dict[str, StoredLayer] = {}
    for node, name in placeholders.items():
        layer: Any = model.get_submodule(name)
        if name not in stored:
            if reason := obstacle(model, name, codes := layers[name]):
                raise qplug.FormatError(reason)
            kind = Int8Layer if codes.rounds_inputs else WeightOnlyLayer
            stored[name] = kind(op, name, codes, layer.weight.shape[1], name in read)
            graph.insert_before(node, op.take())
        (_lower_weight if node.op_type == WEIGHT else _lower_call)(op, node, stored[name], layer)
    if stored:
        graph.opset_imports[CONTRIB] = 1


def _lower_call(op: Nodes, node: ir.Node, stored: StoredLayer, layer: Any) -> None:
    (input,), bias = node.inputs, None if layer.bias is None else layer.bias.detach().float().cpu()
    if not isinstance(layer, nn.Conv2d):
        _replace(op, node, stored.product(op, input, bias))
        return
    assert isinstance(stored, Int8Layer)
    last, gain, shift = _batch_norm_after(node, layer.out_channels)
    _replace(
        op, last, stored.convolve(op, input, layer, gain, shift if bias is None else bias * gain + shift)
    )


def _batch_norm_after(node: ir.Node, channels: int) -> tuple[ir.Node, Tensor, Tensor]:
    """Give the norm that alone reads a convolution, or else the convolution, and the gain and the shift."""
    (output,) = node.outputs
    readers = output.consumers()
    if [each.op_type for each in readers] == ["BatchNormalization"] and not output.is_graph_output():
        constants = [each.const_value for each in readers[0].inputs[1:]]
        if None not in constants:
            weight, bias, mean, variance = (torch.tensor(each.numpy(), device="cpu") for each in constants)
            gain = weight * (variance + readers[0].attributes.get_float("epsilon", 1e-5)).rsqrt()
            return readers[0], gain, bias - mean * gain
    return node, torch.ones(channels, device="cpu"), torch.zeros(channels, device="cpu")


def _lower_weight(op: Nodes, node: ir.Node, stored: StoredLayer, layer: Any) -> None:
    """A look-up decodes its rows alone. For other readers ONNX Runtime decodes the weight as it loads."""
    (weight,) = node.outputs
    outputs, features, *kernel = layer.weight.shape
    for reader in () if kernel else weight.consumers():
        if reader.op_type == "Gather" and reader.attributes.get_int("axis", 0) == 0:
            indices = reader.inputs[1]
            rows = stored.decode(op, op.Reshape(indices, [-1]))
            _replace(op, reader, op.Reshape(rows, op.Concat(op.Shape(indices), [features], axis=0)))
    whole = op.Transpose(stored.decode(op, op.Range(0, outputs, 1)), perm=[0, 2, 1])
    _replace(op, node, op.Reshape(whole, [outputs, features, *kernel]))


def _replace(op: Nodes, node: ir.Node, value: ir.Value) -> None:
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], op.take(), node.outputs[:1], [value])
