"""Chooses the operations that stay in FP32, where coremltools would lower all of them to FP16.

Those are the norms, and whatever the model itself casts up, such as the angles of a timestep embedding. The
casts are found by capturing the model a second time, in FP16. If that fails, only the norms are kept.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from coremltools.converters.mil.mil.scope import ScopeSource
from torch import fx, nn

from qplug_coreml.call import FlatCall

aten = torch.ops.aten

# torch computes these in FP32 whatever the input's type. In FP16 a square overflows from 256 on.
_WHOLE_NORMS = {aten.layer_norm, aten.native_layer_norm, aten.group_norm, aten.native_group_norm}
_SPREADS = {aten.var, aten.std, aten.norm, aten.linalg_norm, aten.linalg_vector_norm}
# coremltools copies a node's debug handle to every operation that it makes from it, through all its passes.
_FP32_HANDLE = 32


def half_copy(call: FlatCall) -> FlatCall:
    """`call` after `.half()`, to be traced only: its tensors hold no values."""
    copies: dict[int, Any] = {}
    for tensor in itertools.chain(call.parameters(), call.buffers(), call.inputs.values()):
        if tensor.is_floating_point():
            empty = torch.empty_like(tensor, dtype=torch.float16)
            copies[id(tensor)] = nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty
    half = copy.deepcopy(call, copies)
    for module in half.modules():
        # A model written for FP32 may hand a layer FP32 values, such as the sines of a timestep.
        if isinstance(module, nn.Linear | nn.modules.conv._ConvNd):
            module.register_forward_pre_hook(lambda _, args: (*(x.half() for x in args[:1]), *args[1:]))
    return half


def upcast_nodes(graph: fx.Graph, half_graph: fx.Graph) -> set[fx.Node]:
    """The nodes that the FP16 model still runs in FP32. The FP32 graph cannot tell, as it has no casts."""
    wide = {_origin(node) for node in _calls(half_graph) if any(map(_is_fp32, (node, *node.all_input_nodes)))}
    return {node for node in _calls(graph) if _origin(node) in wide}


def norm_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Whole norms, and those that are spelled out: from the squares to where their statistic is applied."""
    nodes: set[fx.Node] = set()
    statistics: set[fx.Node] = set()
    for node in _calls(graph):
        operation = getattr(node.target, "overloadpacket", None)
        if operation in _WHOLE_NORMS:
            nodes.add(node)
        elif operation in _SPREADS:
            statistics.add(node)
        elif operation in (aten.mean, aten.sum) and _is_square(node.all_input_nodes[0]):
            nodes.add(node.all_input_nodes[0])
            statistics.add(node)
        elif sources := statistics.intersection(node.all_input_nodes):
            is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
            if getattr(node.target, "is_view", False) or (
                is_pointwise and _size(node) in map(_size, sources)
            ):
                statistics.add(node)
            elif is_pointwise:
                nodes.add(node)
    return nodes | statistics


def keep_in_fp32(nodes: Iterable[fx.Node]) -> None:
    for node in nodes:
        node.meta["debug_handle"] = _FP32_HANDLE


def may_be_fp16(operation: Any) -> bool:
    """Whether an operation of coremltools' graph comes from no node that was to stay in FP32."""
    return _FP32_HANDLE not in operation.scopes[ScopeSource.EXIR_DEBUG_HANDLE]


def _calls(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def _origin(node: fx.Node) -> Hashable:
    """What a node shares with its like in the other graph. Names and positions shift with each cast."""
    modules = tuple(path for path, _ in node.meta.get("nn_module_stack", {}).values())
    return modules, node.meta.get("stack_trace"), node.target, _size(node)


def _is_fp32(node: fx.Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) == torch.float32


def _size(node: fx.Node) -> int | None:
    value = node.meta.get("val")
    return value.numel() if isinstance(value, torch.Tensor) else None


def _is_square(node: fx.Node) -> bool:
    if node.target == aten.mul.Tensor:
        return node.args[0] is node.args[1]
    return node.target == aten.square.default or (node.target, *node.args[1:]) == (aten.pow.Tensor_Scalar, 2)
