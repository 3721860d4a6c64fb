"""Backends that exist for one test, and the plain modules that a stranger might write."""

import importlib.metadata
import itertools
import sys
import types

import torch
from torch import nn

import qplug

_serial = itertools.count()


def install_backend(monkeypatch, name, **hooks):
    """Make `name` an installed backend. Each keyword is a hook without the prefix `qplug_`."""
    module = types.ModuleType(f"fake_backend_{next(_serial)}")
    for hook, function in hooks.items():
        setattr(module, f"qplug_{hook}", qplug.hookimpl(function))
    install_plugin(monkeypatch, "qplug.backends", name, module)


def install_plugin(monkeypatch, group, name, plugin):
    """Give an object with hooks an entry point."""
    module = types.ModuleType(f"fake_plugin_{next(_serial)}")
    module.plugin = plugin
    monkeypatch.setitem(sys.modules, module.__name__, module)
    entry = importlib.metadata.EntryPoint(name, f"{module.__name__}:plugin", group)
    installed = [*importlib.metadata.entry_points(group=group), entry]
    real = importlib.metadata.entry_points

    def entry_points(**query):
        is_ours = query.get("group") == group
        return importlib.metadata.EntryPoints(installed).select(**query) if is_ours else real(**query)

    monkeypatch.setattr(importlib.metadata, "entry_points", entry_points)


def linear_only(kind):
    return lambda layer: kind(layer) if layer.weight.ndim == 2 else qplug.Skip("linear layers only")


class PlainInt8(nn.Module):
    """Knows nothing of qplug's base class. It is right, but has no `weight`, `bias` or `in_features`."""

    def __init__(self, layer):
        super().__init__()
        weight = layer.weight.detach().float()
        scale = weight.abs().amax(1, keepdim=True).clamp_min(1e-30) / 127
        self.register_buffer("codes", (weight / scale).round().to(torch.int8))
        # As integers, the scales' bits survive .half().
        self.register_buffer("scale_bits", scale.view(torch.int32))
        self.register_buffer("offset", None if layer.bias is None else layer.bias.detach().clone())

    def decoded(self):
        return self.codes * self.scale_bits.view(torch.float32)

    def forward(self, input):
        offset = None if self.offset is None else self.offset.float()
        output = nn.functional.linear(input.float(), self.decoded(), offset)
        return output if torch.is_autocast_enabled(input.device.type) else output.to(input.dtype)
