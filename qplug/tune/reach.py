"""Which layers some data passes through. It can say nothing about the others."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn


def reached_layers(model: nn.Module, names: Iterable[str], run: Callable[[], object]) -> list[str]:
    """Those of the model's layers that compute something during `run`, in the order given."""
    reached = dict.fromkeys(names, False)

    def note(name: str, _: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        # An expert that no token is routed to may still be called, with no rows.
        reached[name] |= output.numel() > 0

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for name in reached:
            # A table reads its layer and does not call it.
            parent = model.get_submodule(name.rpartition(".")[0])
            layer = parent if isinstance(parent, nn.Embedding) else model.get_submodule(name)
            hooks.enter_context(layer.register_forward_hook(functools.partial(note, name)))
        run()
    return [name for name in reached if reached[name]]
