"""Names a model's arguments and outputs, as a graph does."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree

import qplug


def argument_names(model: nn.Module, needed: int) -> list[str]:
    """Name the arguments that `forward` takes by position, of which a call gives `needed`."""
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    if len(names) < needed:
        raise qplug.UsageError(f"ONNX names its inputs; name each one in {type(model).__name__}.forward")
    return names


def named_arguments(model: nn.Module, batch: Any) -> dict[str, Any]:
    """A batch is a tensor, a tuple of arguments or a dict of them."""
    if isinstance(batch, Mapping):
        return dict(batch)
    arguments = batch if isinstance(batch, tuple | list) else (batch,)
    return dict(zip(argument_names(model, len(arguments)), arguments, strict=False))


def named_tensors(output: Any) -> dict[str, Tensor]:
    """Name the tensors in a model's output by their keys and places, as "logits" or "output.0"."""
    named = {}
    for path, leaf in _pytree.tree_leaves_with_path(output):
        if isinstance(leaf, Tensor):
            parts = [str(step).strip("[].'") for step in path]
            named[".".join(parts if isinstance(output, Mapping) else ["output", *parts])] = leaf
    return named
