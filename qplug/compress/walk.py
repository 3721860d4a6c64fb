"""Finds a model's layers, shows them to backends as plain ones, and puts replacements in their places."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from qplug.errors import UsageError
from qplug.layers.label import geometry_of, label_of, make_layer
from qplug.layers.table import Table
from qplug.variants.globs import LayerNames

PlainLayer = nn.Linear | nn.Conv2d

# A model plugin that decoded a layer from a compressed file may offer the file's own tensors in this
# attribute, as {backend: function that reads them}. That backend then loads them, and rounds nothing again.
_STORED_TENSORS = "qplug_stored"

_HOOK_TABLES = (
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks", "_forward_hooks_with_kwargs"),
    *("_forward_hooks_always_called", "_backward_pre_hooks", "_backward_hooks"),
)


@dataclass
class Site:
    """One layer and every place where the model uses it. The model's root has no place.

    A site holds the parents and not the layer, so that a replaced layer's memory is freed at once.
    """

    model: nn.Module
    names: list[str] = field(default_factory=list)
    places: list[tuple[nn.Module, str]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def module(self) -> nn.Module:
        """What stands there now."""
        return self.model.get_submodule(self.name)

    @property
    def is_table(self) -> bool:
        """Whether an embedding table looks tokens up in it. It may be the tied head as well."""
        return any(isinstance(parent, Table) for parent, _ in self.places)

    def stored_tensors(self, backend: str) -> Callable[[], Mapping[str, Tensor]] | None:
        readers: Mapping[str, Callable[[], Mapping[str, Tensor]]] = getattr(self.module, _STORED_TENSORS, {})
        return readers.get(backend)

    def put(self, module: nn.Module) -> None:
        """Put `module` in all of the layer's places, as it is. Also serves to put the original back."""
        for parent, attribute in self.places:
            parent.register_module(attribute, module)


def require_module(model: object) -> None:
    if isinstance(model, nn.Module):
        return
    parts = getattr(model, "components", {})
    denoiser = next((name for name in ("unet", "transformer") if name in parts), None)
    hint = f"; for a pipeline pass pipeline.{denoiser}" if denoiser else ""
    raise UsageError(f"the model must be a torch.nn.Module, not {type(model).__name__}{hint}")


def find_layers(model: nn.Module) -> dict[str, Site]:
    """Each linear layer and 2-D convolution once, compressed ones too, by its first name, in order."""
    sites: dict[int, Site] = {}

    def visit(module: nn.Module, name: str, place: tuple[nn.Module, str] | None) -> None:
        compressed = label_of(module) is not None
        if compressed or isinstance(module, nn.Linear | nn.Conv2d) or is_conv1d(module):
            site = sites.setdefault(id(module), Site(model))
            site.names.append(name)
            site.places += [place] if place else []
        if not compressed:
            # named_children() would leave out the second use of a module.
            for attribute, child in module._modules.items():
                if child is not None:
                    visit(child, f"{name}.{attribute}" if name else attribute, (module, attribute))

    visit(model, "", None)
    return {site.name: site for site in sites.values()}


def names_of(sites: Mapping[str, Site]) -> LayerNames:
    return LayerNames({name: site.names for name, site in sites.items()})


def conv1d_class() -> type[nn.Module] | None:
    """GPT-2's `Conv1D`, a linear layer with a transposed weight. `None` if no model can contain one yet."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def is_conv1d(module: nn.Module) -> bool:
    kind = conv1d_class()
    return kind is not None and isinstance(module, kind)


def weight_shape(module: nn.Module) -> tuple[int, ...]:
    """[N, K] or [N, C, R, S], for any module that `find_layers` finds."""
    if (label := label_of(module)) is not None:
        return label.shape
    if isinstance(module, nn.Linear):
        return module.out_features, module.in_features
    if isinstance(module, nn.Conv2d):
        return module.out_channels, module.in_channels // module.groups, *module.kernel_size
    return tuple(reversed(module.get_parameter("weight").shape))


def plain_layer(module: nn.Module) -> PlainLayer:
    """An exact `nn.Linear` or `nn.Conv2d` with no hooks. It shares the weight unless it must transpose it.

    A compressed layer is decoded.
    """
    source: Any = module
    weight = module.get_parameter("weight") if label_of(module) is None else source.weight.clone()
    bias = module._parameters.get("bias")
    values = weight.detach().T if is_conv1d(module) else weight.detach()
    values = values.contiguous() if values.ndim == 2 else values
    own_bias = None if bias is None else nn.Parameter(bias.detach(), bias.requires_grad)
    layer = make_layer(nn.Parameter(values, weight.requires_grad), own_bias, geometry_of(module))
    return layer.train(module.training)


def inherit(replacement: nn.Module, original: nn.Module) -> None:
    """Give a replacement the original's mode, its hooks, and the attributes that a parent may read."""
    replacement.train(original.training)
    for table in _HOOK_TABLES:
        own = vars(replacement)[table]
        # The very same table, because the handle that removes a hook refers to it.
        if inherited := vars(original)[table]:
            inherited.update(own)
            vars(replacement)[table] = inherited
    if original._backward_hooks:
        replacement._is_full_backward_hook = original._is_full_backward_hook
    # A compressed layer's attributes describe its own codes.
    for attribute, value in (vars(original) if label_of(original) is None else {}).items():
        if attribute != _STORED_TENSORS and not hasattr(replacement, attribute):
            vars(replacement)[attribute] = value
