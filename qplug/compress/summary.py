"""What `qplug.quantize` did."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from qplug.errors import QplugError
from qplug.layers.experts import Experts, stack_of
from qplug.layers.label import compressed_layers
from qplug.measure.metrics import percent, size
from qplug.results import LayerCounts


@dataclass(frozen=True)
class Recovered:
    """The loss on held-out inputs before and after training. The model has the better of the two."""

    steps: int
    by_block: bool
    source: str
    loss: str
    before: float
    after: float

    @property
    def kept(self) -> bool:
        return self.after < self.before

    def __str__(self) -> str:
        return (
            f"recovered for {self.steps} steps{' a block' if self.by_block else ''} on {self.source}: "
            f"the held-out {self.loss} went from {self.before:.3g} to {self.after:.3g}, "
            f"so the {'trained' if self.kept else 'untrained'} weights were kept"
        )


@dataclass
class Summary:
    """The names of the layers that were compressed, and the reason for each one that was not.

    coverage: the share of the float model's parameter bytes that is compressed.
    left_bytes: all other parameter bytes by reason, the largest first.
    original_bytes: what the model stored before the call.
    recovered: what came of `recover=STEPS`, which is also among the notes.
    """

    quantized: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    calibration_source: str | None = None
    _model: weakref.ref[nn.Module] | None = field(default=None, repr=False, compare=False)
    coverage: float = 0.0
    left_bytes: dict[str, int] = field(default_factory=dict)
    original_bytes: int | None = None
    recovered: Recovered | None = None

    @property
    def implementation(self) -> str | None:
        """What the model's compressed layers run where they are now. Asking prepares them to run."""
        model = None if self._model is None else self._model()
        return None if model is None else implementation_of(model)

    def counts(self) -> LayerCounts:
        return LayerCounts(len(self.quantized), dict(Counter(self.skipped.values()).most_common()))

    def __str__(self) -> str:
        lines = [f"quantized {len(self.quantized)} of {len(self.quantized) + len(self.skipped)} layers"]
        lines += [f"skipped {count}: {reason}" for reason, count in self.counts().skipped.items()]
        lines += [f"coverage: {percent(self.coverage)} of the parameters' bytes"]
        lines += [f"left {size(count)}: {reason}" for reason, count in self.left_bytes.items()]
        lines += [f"note: {note}" for note in self.notes]
        lines += [f"warning: {warning}" for warning in self.warnings]
        return "\n".join(lines)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": None}


class QuantizeError(QplugError, RuntimeError):
    """`qplug.quantize` stopped partway. The model still runs, and `summary` lists what was converted."""

    def __init__(self, message: str, summary: Summary | None = None) -> None:
        super().__init__(message)
        self.summary = summary or Summary()


def layer_notes(model: nn.Module, compressed: Iterable[str]) -> tuple[str, ...]:
    """Count the layers with each `qplug_note`, and say so if any is an expert's with no grouped product."""
    layers = {name: model.get_submodule(name) for name in compressed}
    modules = {module for layer in layers.values() for module in layer.modules()}
    counts = Counter(note for module in modules if (note := getattr(module, "qplug_note", None)))
    notes = [f"{count} of the layers {note}" for note, count in sorted(counts.items())]
    if any(
        isinstance(model.get_submodule(stack_of(name)), Experts)
        and not getattr(layer, "experts_runner", None)
        for name, layer in layers.items()
    ):
        notes.append("compressed experts run one after another, with no grouped kernel")
    return tuple(notes)


def implementation_of(model: nn.Module) -> str | None:
    """The implementations of a model's compressed layers, joined by `+`, with the commonest first.

    A layer that names none counts under its backend's name. What other modules name comes last.
    """
    layers = {module: label.backend for _, module, label in compressed_layers(model)}
    names = Counter(
        str(getattr(module, "qplug_implementation", backend)) for module, backend in layers.items()
    )
    others = Counter(
        name
        for module in model.modules()
        if module not in layers
        for name in getattr(module, "qplug_implementation", "").split("+")
    )
    return "+".join(name for name, _ in (*names.most_common(), *others.most_common()) if name) or None
