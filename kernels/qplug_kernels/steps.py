"""The work around a layer that its runner may take on, as docs/contributing/writing-a-backend.md tells it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

# These are the members of `Gate` in `activations.cuh`, in lower case.
GATES = ("gelu", "gelu_tanh", "silu")


@dataclass(frozen=True)
class Steps:
    """`others` holds layers in a request to a layer, and their runners in a request to a runner."""

    norm: nn.Module | None = None
    activation: str | None = None
    others: Sequence[Any] = ()
    gate: str | None = None
    glu: str | None = None
    gain: bool = False
    codes: bool = False
    batch_norm: nn.BatchNorm2d | None = None
    relu: bool = False
    norm_offset: float = 0

    def ask(self, layer: Any, like: torch.Tensor) -> Callable[..., torch.Tensor] | None:
        """The function that a layer offers for these steps and for inputs like this one, if it offers any."""
        return layer.fused_runner(like, **vars(self)) if hasattr(layer, "fused_runner") else None


class FusingRunner:
    """Gives a runner the documented `fuse`, which declines any step that is not among its `known_steps`."""

    known_steps: ClassVar[frozenset[str]]

    def fuse(self, dtype: torch.dtype, **steps: Any) -> Callable[..., Any] | None:
        is_known = steps.keys() <= self.known_steps and steps.get("glu") in (None, *GATES)
        return self.fuse_steps(dtype, Steps(**steps)) if is_known else None

    def fuse_steps(self, dtype: torch.dtype, steps: Steps) -> Callable[..., Any] | None:
        raise NotImplementedError
