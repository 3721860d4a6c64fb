"""A runner for a layer whose input needs a step in torch that its kernels lack."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from qplug.layers.runner_cache import Runner


class PreparingRunner:
    """Stands for `runner`, which gets each input after `prepare`. Reports show `note` after its name.

    It cannot be fused, since a fused step would read the input as it lies.
    """

    def __init__(self, runner: Runner, prepare: Callable[[Tensor], Tensor], note: str) -> None:
        self._runner, self._prepare = runner, prepare
        self.implementation = f"{runner.implementation}, {note}"

    def __call__(self, input: Tensor) -> Tensor:
        return self._runner(self._prepare(input))

    def __getattr__(self, name: str) -> Any:
        if name == "fuse" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._runner, name)
