"""Puts trainable forms in the places of compressed layers, and writes what they learned back into those."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qplug.compress.replace import PlannedVariant
from qplug.compress.walk import Site, inherit
from qplug.errors import PluginError
from qplug.layers.label import label_of
from qplug.methods.distillation import Trainable
from qplug.records import Skip

# As a share of the layer's typical weight.
_BIAS_RATE = 2.5e-3

States = Mapping[nn.Module, Mapping[str, Tensor]]


@dataclass(frozen=True)
class CompressedSite:
    site: Site
    variant: PlannedVariant

    def trainable(self) -> Trainable | Skip:
        plugin = self.variant.resolved.plugin
        form = plugin.hook.qplug_make_trainable(layer=self.site.module, options=self.variant.plan.options)
        if not isinstance(form, Trainable | Skip | None):
            raise PluginError(
                f"qplug_make_trainable must return a qplug.Trainable, not {type(form).__name__}"
            )
        return Skip("the backend has no trainable form of them") if form is None else form


class StudentLayer(nn.Module):
    """Computes as a float layer does, with the weight of a trainable form and a trainable bias."""

    def __init__(self, layer: nn.Module, form: Trainable) -> None:
        super().__init__()
        label = label_of(layer)
        assert label is not None
        self.form, self._dtype = form, label.dtype
        plain = label.meta_layer()
        self._product = plain._conv_forward if isinstance(plain, nn.Conv2d) else nn.functional.linear
        self.rates = {form.get_parameter(name): rate for name, rate in form.rates.items()}
        # A replacement that holds its bias in some other way keeps it as it is.
        self.trains_bias = "bias" in layer.state_dict()
        bias = getattr(layer, "bias", None)
        self._bias: Tensor | None = None if bias is None else bias.detach()
        if self._bias is not None:
            self._bias_unit: Tensor = form().detach().square().mean().sqrt()
            self.bias_shift = nn.Parameter(
                torch.zeros_like(self._bias, dtype=torch.float32), self.trains_bias
            )
            self.rates[self.bias_shift] = _BIAS_RATE
        inherit(self, layer)

    @property
    def weight(self) -> Tensor:
        with torch._C._DisableAutocast():
            weight: Tensor = self.form()
        return weight.to(self._dtype)

    @property
    def bias(self) -> Tensor | None:
        if self._bias is None:
            return None
        return (self._bias + self.bias_shift * self._bias_unit).to(self._bias.dtype)

    def forward(self, input: Tensor) -> Tensor:
        return self._product(input, self.weight, self.bias)

    @torch.no_grad()
    def tensors(self) -> dict[str, Any]:
        return {**self.form.tensors(), **({"bias": self.bias} if self.trains_bias else {})}


@contextlib.contextmanager
def students_in_place(
    layers: Mapping[str, CompressedSite], left: dict[str, str]
) -> Iterator[list[StudentLayer]]:
    """Unless the training inside raises, the compressed layers get its results as they come back.

    A layer that has no trainable form goes into `left`, with the reason.
    """
    students: list[tuple[Site, nn.Module, StudentLayer]] = []
    try:
        for name, layer in layers.items():
            with torch.no_grad():
                form = layer.trainable()
                if isinstance(form, Skip):
                    left[name] = form.reason
                    continue
                student = StudentLayer(layer.site.module, form)
            students.append((layer.site, layer.site.module, student))
            layer.site.put(student)
        yield [student for *_, student in students]
    finally:
        for site, module, _ in students:
            site.put(module)
    for _, module, student in students:
        restore({module: module.state_dict() | student.tensors()})


def states_of(layers: Iterable[CompressedSite]) -> States:
    """No copies are needed, since training gives a layer new tensors and never writes into its old ones."""
    return {layer.site.module: layer.site.module.state_dict() for layer in layers}


def restore(states: States) -> None:
    for module, state in states.items():
        module.load_state_dict(state, assign=True)
