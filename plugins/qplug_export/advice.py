"""Finds the variants that a format holds of a model, for the plan and for the advice in a refusal."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import qplug
from qplug_export.refusal import SAVE_INSTEAD
from qplug_export.skeleton import linear_layers

# With more of the weights left float, another backend serves better than a list of exclusions.
MAX_FLOAT_SHARE = 0.5
_BUILT_IN = ("bnb", "bsr", "dense", "fp8", "int4", "sparse", "spqr")


@dataclass(frozen=True)
class Rules:
    """What a format asks of a variant.

    options: gives the options that it needs, from the model, the backend, its options and the core's. The
        backend's options are `None` for the defaults.
    unfit: names the layers of a skeleton that it cannot hold in a backend, whatever the options.
    also: the backends that it holds besides `backends`, and that no refusal advises.
    unheld: further backends that it refuses by name, since the one row of a draft's codes would pass.
    """

    format: str
    backends: tuple[str, ...]
    options: Callable[[Any, str, Any, Mapping[str, str]], dict[str, str]]
    unfit: Callable[[Any, str], Collection[str]]
    also: tuple[str, ...] = ()
    unheld: tuple[str, ...] = ()

    def plan(self, model: Any, backend: str, options: Any, core: Mapping[str, str]) -> dict[str, str]:
        """Leaving layers float can cost much of the saving, so only a refused model is told to."""
        if backend == "float":
            return {}
        was_refused = any(hasattr(module, "export_codes") for module in model.modules())
        # Other people's backends get a try, since they may offer codes that the format holds.
        if backend not in self.backends + self.also and (was_refused or backend in _BUILT_IN + self.unheld):
            raise qplug.UsageError(f"{self.format} has no scheme for {backend}; {self._alternatives(model)}")
        if not was_refused:
            return self.options(model, backend, options, core)
        if (needed := self._working_options(model, backend, options, core)) is None:
            raise qplug.UsageError(self._alternatives(model))
        return needed

    def variants(self, model: Any) -> list[str]:
        """Spell each backend that the format holds of this model, with the options that it needs."""
        plans = {backend: self._working_options(model, backend, None, {}) for backend in self.backends}
        return [
            ":".join([backend, *map("=".join, options.items())])
            for backend, options in plans.items()
            if options is not None
        ]

    def _alternatives(self, model: Any) -> str:
        variants = self.variants(model)
        return f"quantize as {' or '.join(variants)}" if variants else SAVE_INSTEAD

    def _working_options(
        self, model: Any, backend: str, options: Any, core: Mapping[str, str]
    ) -> dict[str, str] | None:
        skeleton, needed = qplug.skeleton_of(model), self.options(model, backend, options, core)
        head = skeleton.get_output_embeddings() if hasattr(skeleton, "get_output_embeddings") else None
        layers = {name: layer for name, layer in linear_layers(skeleton).items() if layer is not head}
        unfit = [name for name in self.unfit(skeleton, backend) if name in layers]
        total = sum(layer.weight.numel() for layer in layers.values())
        if sum(layers[name].weight.numel() for name in unfit) > MAX_FLOAT_SHARE * total:
            return None
        if unfit:
            earlier = needed.get("exclude", core.get("exclude"))
            needed["exclude"] = joined(earlier, *globs_for(dict.fromkeys(unfit, ""), skeleton))
        return needed


def joined(earlier: str | None, *globs: str) -> str:
    """Add to the globs of an option."""
    return "+".join(dict.fromkeys([*(earlier.split("+") if earlier else ()), *globs]))


def globs_for(reasons: Mapping[str, str], model: Any) -> dict[str, str]:
    """Cover the named layers and no others with a few globs. Each keeps the reason of its first layer."""
    others = [name for name in linear_layers(model) if name not in reasons]
    globs: dict[str, str] = {}
    for name, reason in reasons.items():
        if not any(fnmatchcase(name, glob) for glob in globs):
            parts = re.sub(r"(?<=\.)\d+(?=\.)", "*", name).split(".")
            wider = (".".join(["*", *parts[start:]]) for start in range(len(parts) - 1, 0, -1))
            fitting = (glob for glob in wider if not any(fnmatchcase(other, glob) for other in others))
            globs[next(fitting, name)] = reason
    return globs
