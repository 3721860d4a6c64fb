"""Traces a model into an FP32 graph, in which placeholders stand for the compressed layers."""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
import logging
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

import qplug
from qplug_onnx.calls import named_tensors
from qplug_onnx.examples import Axis, Example
from qplug_onnx.quicker import attention

# The first in which QuantizeLinear takes a scale for each row of a tensor of any rank.
OPSET = 21
DOMAIN = "qplug"
# A `Layer` maps an input to the layer's output, and a `Weight` is its float weight. Both name their `layer`.
LAYER, WEIGHT = "Layer", "Weight"
# With fewer channels, gathering a convolution's patches costs more than integer products save.
_MIN_CHANNELS = 16


def trace(model: nn.Module, layers: Collection[str], example: Example, store: qplug.DiskStore) -> ir.Model:
    """Give the graph, whose outputs are named as the model's. Raises `UsageError` if there is none."""
    outputs: list[str] = []
    call = _Call(_float_copy(model, layers, store), example, outputs.extend).eval()
    inputs = tuple(example.inputs.values())
    wishes = tuple(dict.fromkeys(example.axes[name], Dim.AUTO) for name in example.inputs)
    try:
        with _quiet():
            program = torch.export.export(call, inputs, dynamic_shapes=(wishes,), strict=False)
            shapes = _input_shapes(program, example)
            traced = torch.onnx.export(
                program,
                input_names=list(example.inputs),
                output_names=outputs,
                opset_version=OPSET,
                custom_translation_table={torch.ops.aten.scaled_dot_product_attention.default: attention},
                optimize=False,
                verbose=False,
            )
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise qplug.UsageError(
            f"torch cannot trace {type(model).__name__} for ONNX: {cause}; qplug.save still holds it"
        ) from error
    assert traced is not None
    for value, shape in zip(traced.model.graph.inputs, shapes, strict=True):
        _declare(traced.model.graph, value, shape)
    return traced.model


class _Call(nn.Module):
    """Takes and gives plain tensors. `report` gets the names of the outputs."""

    def __init__(self, model: nn.Module, example: Example, report: Callable[[Iterable[str]], None]) -> None:
        super().__init__()
        self.model, self.example, self.report = model, example, report

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        arguments = dict(zip(self.example.inputs, inputs, strict=True))
        sizes: dict[Axis, int] = {}
        for name, tensor in arguments.items():
            for place, axis in self.example.axes[name].items():
                torch._check(tensor.shape[place] == sizes.setdefault(axis, tensor.shape[place]))
        outputs = named_tensors(self.model(**arguments, **self.example.settings))
        self.report(outputs)
        return tuple(outputs.values())


class _StandIn(nn.Module):
    def __init__(self, layer: Any, name: str) -> None:
        nn.Module.__init__(self)
        self._name, self._shape = name, tuple(layer.weight.shape)
        # These are its geometry, and the hooks that may change what it takes and gives.
        kept = (key for key in vars(layer) if key in layer.__constants__ or key.startswith("_forward_"))
        vars(self).update({key: vars(layer)[key] for key in kept})
        self.bias = None if layer.bias is None else _as_float(layer.bias)

    @property
    def weight(self) -> Tensor:
        return self._placeholder(WEIGHT, [], self._shape)

    def _placeholder(self, kind: str, inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        return torch.onnx.ops.symbolic(
            f"{DOMAIN}::{kind}", inputs, {"layer": self._name}, dtype=torch.float32, shape=shape, version=1
        )


class _Linear(_StandIn, nn.Linear):  # type: ignore[misc, override]
    def forward(self, input: Tensor) -> Tensor:
        torch._check(input.shape[-1] == self.in_features)
        return self._placeholder(LAYER, [input], (*input.shape[:-1], self.out_features))


class _Conv2d(_StandIn, nn.Conv2d):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        floats = nn.functional.conv2d(input, self.weight, self.bias, self.stride, self.padding, self.dilation)
        return floats if self.in_channels < _MIN_CHANNELS else self._placeholder(LAYER, [input], floats.shape)


def _float_copy(model: nn.Module, layers: Collection[str], store: qplug.DiskStore) -> nn.Module:
    """Copy the modules. Tensors that are FP32 on the CPU already are shared, and the others go to `store`."""
    copies: dict[int, Any] = {}
    for name in layers:
        layer = model.get_submodule(name)
        copies[id(layer)] = (_Conv2d if isinstance(layer, nn.Conv2d) else _Linear)(layer, name)
    for module in model.modules():
        if id(module) not in copies:
            own = itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False))
            copies |= {id(tensor): store.keep(_as_float(tensor)) for tensor in own}
    store.catch_up()
    with qplug.without_hub_kernels(model):
        return copy.deepcopy(model, copies)


def _as_float(tensor: Tensor) -> Tensor:
    plain = tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)
    return nn.Parameter(plain, requires_grad=False) if isinstance(tensor, nn.Parameter) else plain


def _input_shapes(program: ExportedProgram, example: Example) -> list[list[int | str]]:
    """Name the axes that are truly free. A trace follows one branch, and ONNX forgets the conditions."""
    nodes = {node.name: node for node in program.graph.nodes}
    fakes = [nodes[name].meta["val"] for name in program.graph_signature.user_inputs]
    symbols = [
        {place: size.node._expr for place, size in enumerate(fake.shape) if isinstance(size, torch.SymInt)}
        for fake in fakes
    ]
    environment = fakes[0].fake_mode.shape_env
    guards = [guard.expr for guard in environment.guards]
    sizes = dict(environment.backed_var_to_val)
    axes = {
        symbol: example.axes[name][place]
        for name, own in zip(example.inputs, symbols, strict=True)
        for place, symbol in own.items()
    }

    def is_free(symbol: Any) -> bool:
        # Axes that must be equal, as those of tokens and their mask, change together.
        root = environment.replace(symbol)
        group = [each for each in axes if environment.replace(each) == root]
        trials = (sizes | dict.fromkeys(group, size) for size in axes[symbol].sizes)
        return not root.is_number and all(guard.xreplace(trial) for trial in trials for guard in guards)

    names: dict[Any, str] = {}
    for symbol, axis in axes.items():
        if (root := environment.replace(symbol)) not in names and is_free(symbol):
            names[root] = axis.name + (f"_{len(names)}" if axis.name in names.values() else "")
    return [
        [
            names.get(environment.replace(own[place]), size) if place in own else size
            for place, size in enumerate(tensor.shape)
        ]
        for tensor, own in zip(example.inputs.values(), symbols, strict=True)
    ]


def _declare(graph: ir.Graph, value: ir.Value, shape: Sequence[int | str]) -> None:
    """Give an input's axes their names or sizes, in the whole graph."""
    changes = {old: new for old, new in zip(value.shape, shape, strict=True) if not isinstance(old, int)}
    for each in itertools.chain(graph.inputs, *(node.outputs for node in graph.all_nodes())):
        if each.shape is not None:
            each.shape = ir.Shape([changes.get(size, size) for size in each.shape])


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """torch warns of its own internals, and prints a whole graph when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
