"""Knows the kernels that the library `kernels` puts in place of a module's own code, and sets them aside.

From 5.25 on, transformers gives them to every model that it loads onto a GPU. Each computes what the module's
own code does, but only on one kind of device, and perhaps where torch can neither see it nor find a gradient.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch import nn


def has_hub_kernel(module: nn.Module) -> bool:
    """Return whether the module's `forward` is such a kernel."""
    forward = vars(module).get("forward")
    if not isinstance(forward, MethodType):
        return False
    loaded: list[Any] = getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)()
    return any(f"{forward.__module__}.".startswith(f"{each.module.__name__}.") for each in loaded)


def own_code_of(module: nn.Module) -> dict[str, Any]:
    """Give new values for those of the module's attributes that make it run such kernels."""
    settings, changes = vars(module), dict[str, Any]()
    if has_hub_kernel(module):
        changes["forward"] = MethodType(type(module).forward, module)
    # These stand in for functions that its `forward` calls, such as the rotary embedding.
    if any(map(has_hub_kernel, (functions := settings.get("_kernel_funcs", {})).values())):
        changes["_kernel_funcs"] = {name: type(each)() for name, each in functions.items()}
    # With this, `train()` and `eval()` would put them back.
    if settings.get("_use_kernels"):
        changes["_use_kernels"] = False
    return changes


@contextlib.contextmanager
def without_hub_kernels(model: nn.Module) -> Iterator[None]:
    """Let every module run its own code meanwhile, so that it can be traced, differentiated and moved."""
    with contextlib.ExitStack() as restoring:
        _set_aside(model, restoring)
        yield


def _set_aside(model: nn.Module, restoring: contextlib.ExitStack) -> None:
    """This is apart, so that no variable keeps the last module alive after it has been replaced."""
    for module in model.modules():
        if changes := own_code_of(module):
            restoring.callback(vars(module).update, {name: vars(module)[name] for name in changes})
            vars(module).update(changes)
