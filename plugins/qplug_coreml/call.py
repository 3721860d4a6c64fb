"""A workload's call in the only form that Core ML knows: named arrays in, named arrays out."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

import qplug


class FlatArguments:
    """A workload's arguments, taken apart.

    inputs: the tensors by name, each FP32 or INT32 and of rank 1 or more, as Core ML takes them.
    fixed: the names of the plain numbers, which become constants of the package.
    """

    def __init__(self, workload: qplug.Workload) -> None:
        leaves, self._structure = pytree.tree_flatten_with_path((workload.args, dict(workload.kwargs)))
        self._leaves = [leaf for _, leaf in leaves]
        positional = _positional_names(workload.model)
        names = _distinct(_argument_name(path, positional) for path, _ in leaves)
        named = dict(zip(names, self._leaves, strict=True))
        self.inputs = {name: _as_input(leaf) for name, leaf in named.items() if torch.is_tensor(leaf)}
        self.fixed = [name for name, leaf in named.items() if type(leaf) in (int, float)]
        if not self.inputs:
            raise qplug.QplugError("a Core ML model needs an input; pass at least one argument as a tensor")

    def assemble(self, inputs: Iterable[torch.Tensor]) -> Any:
        """`(args, kwargs)` with `inputs` in the places of the tensors."""
        given = iter(inputs)
        leaves = [_restore(next(given), leaf) if torch.is_tensor(leaf) else leaf for leaf in self._leaves]
        return pytree.tree_unflatten(leaves, self._structure)


class FlatCall(nn.Module):
    """Runs a private FP32 copy of the model on the CPU."""

    def __init__(self, workload: qplug.Workload) -> None:
        super().__init__()
        arguments = FlatArguments(workload)
        self.inputs, self._assemble = arguments.inputs, arguments.assemble
        self.model = _float_copy(workload.model)
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        args, kwargs = self._assemble(inputs)
        tensors = list(_named_tensors("output", self.model(*args, **kwargs)))
        if not tensors:
            raise qplug.QplugError("the model returns no tensor; return one, or a tuple or dict of them")
        names = _distinct((_identifier(name) for name, _ in tensors), self.inputs)
        # The product lets an input or a constant be an output too. coremltools would ignore a clone().
        return {name: _at_least_1d(leaf) * 1 for name, (_, leaf) in zip(names, tensors, strict=True)}


def _float_copy(model: nn.Module) -> nn.Module:
    """A copy that keeps ties, and shares the storage of the parameters that are FP32 on the CPU already."""
    copies: dict[int, Any] = {id(buffer): _on_cpu(buffer).clone() for buffer in model.buffers()}
    for parameter in model.parameters():
        copies[id(parameter)] = nn.Parameter(_on_cpu(parameter), requires_grad=False)
    return copy.deepcopy(model, copies)


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)


def _as_input(tensor: torch.Tensor) -> torch.Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else torch.int32
    # The copy keeps export from taking one tensor that is passed twice for one input.
    flat = tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    return _at_least_1d(flat)


def _at_least_1d(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.ndim else tensor.unsqueeze(0)


def _restore(flat: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    restored = flat if original.is_floating_point() else flat.to(original.dtype)
    return restored if original.ndim else restored.squeeze(0)


def _named_tensors(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    # Not pytree: it cannot give the keys of diffusers' outputs, nor look into a plain dataclass.
    if torch.is_tensor(value):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named_tensors(f"{name}_{key}", item)
    elif dataclasses.is_dataclass(value):
        yield from _named_tensors(name, {f.name: getattr(value, f.name) for f in dataclasses.fields(value)})


def _positional_names(model: nn.Module) -> dict[int, str]:
    parameters = inspect.signature(model.forward).parameters.values()
    return dict(enumerate(p.name for p in parameters if p.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD))


def _argument_name(path: Any, positional: dict[int, str]) -> str:
    """`path` leads into `(args, kwargs)`."""
    group, argument, *inner = path
    name = argument.key if group.idx else positional.get(argument.idx, f"input_{argument.idx}")
    return _identifier(name + pytree.keystr(tuple(inner)))


def _identifier(text: str) -> str:
    return "_".join(re.findall(r"\w+", text, re.ASCII))


def _distinct(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    distinct: list[str] = []
    for name in names:
        while name in distinct or name in taken:
            name += "_"
        distinct.append(name)
    return distinct
