"""Records ONNX nodes in a few words."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor
from torch import Tensor

import qplug

CONTRIB = "com.microsoft"


class Nodes:
    """`op.Add(x, 1.0)` records a node in `op.recorded`, and gives its output.

    Tensors among the inputs become constants, and so do numbers, as FP32 or int64. `store` keeps them.
    """

    def __init__(
        self, graph: ir.Graph, store: qplug.DiskStore, numbers: itertools.count[int] | None = None
    ) -> None:
        self.recorded: list[ir.Node] = []
        self._graph, self._store, self._numbers = graph, store, numbers or itertools.count()
        self._shapes: dict[str, ir.Value] = {}

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        def record(*inputs: Any, domain: str = "", outputs: int = 1, **attributes: Any) -> Any:
            values = [each if each is None else self.value(each) for each in inputs]
            results = [self.blank() for _ in range(outputs)]
            self.recorded.append(ir.node(kind, values, attributes, domain=domain, outputs=results))
            return results[0] if outputs == 1 else results

        return record

    def value(self, given: ir.Value | Tensor | float | Sequence[int], name: str | None = None) -> ir.Value:
        if isinstance(given, ir.Value):
            return given
        tensor = TorchTensor(self._store.keep(torch.as_tensor(given, device="cpu").detach().contiguous()))
        value = self.blank(tensor.dtype, name)
        value.const_value, value.shape = tensor, tensor.shape
        self._graph.register_initializer(value)
        return value

    def blank(self, dtype: ir.DataType | None = None, name: str | None = None) -> ir.Value:
        type = None if dtype is None else ir.TensorType(dtype)
        return ir.Value(name=name or f"q{next(self._numbers)}", type=type)

    def shape_of(self, value: ir.Value, known: ir.Shape) -> ir.Value:
        """Give a value's shape, from the first one recorded whose axes have the same names."""
        key = value.name if known.has_unknown_dim() else str(known)
        if key not in self._shapes:
            self._shapes[key] = self.Shape(value)
        return self._shapes[key]

    def subgraph(self, body: Callable[..., ir.Value], inputs: int = 0) -> ir.Graph:
        """Record `body(op, *inputs)` apart. Its inputs and its output are FP32."""
        inner = Nodes(self._graph, self._store, self._numbers)
        arguments = [inner.blank(ir.DataType.FLOAT) for _ in range(inputs)]
        output = body(inner, *arguments)
        output.dtype = ir.DataType.FLOAT
        return ir.Graph(arguments, [output], nodes=inner.recorded, name=f"{output.name}_body")

    def take(self) -> list[ir.Node]:
        """Give the nodes recorded so far, and forget them."""
        taken, self.recorded = self.recorded, []
        return taken
