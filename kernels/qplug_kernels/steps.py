"""The work around a layer that its runner may take on.

A runner's `fuse(dtype, **steps)` gets only the steps that are wanted. It returns a function of
`(input, addend=None)`, or `None` to decline, as it must for a step that it does not know. The input is FP16
or BF16. The addend is laid out like the output, or is [B, N] for a convolution.
"""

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
    """Lists the steps that a runner may be asked for.

    norm, activation: a LayerNorm, RMSNorm or GroupNorm to apply first, and "silu" after a convolution's norm.
    norm_offset: a number to add to an RMSNorm's weight, as Gemma adds 1.
    others: more linear layers that read the same input, or their runners in a request to a runner. Without
        `glu`, each gets an output.
    gate: "gelu" gives `values * gelu(gates)` of the output's two halves.
    glu: "silu", "gelu" or "gelu_tanh" of this output times that of the one layer in `others`, or else of its
        first half times its second.
    gain: the function takes a third argument, [batch, N], to multiply by before adding.
    codes: the function takes INT8 codes and scales, rounded as its `input_scale` and `rotated` say.
    batch_norm, relu: a BatchNorm after a convolution, and a ReLU after the addend.
    """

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
