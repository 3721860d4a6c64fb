"""What the experts' kernels and their reference are told."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.runtime.params import ceil_div
from qplug_kernels.weight_only.layout import BAND
from qplug_kernels.weight_only.unpacking import Unpacking


@dataclass(frozen=True)
class Storage:
    """How a weight lies in memory. `kind` is a class of `bands.cuh`.

    `rotates` says that inputs are rotated before they are rounded, and `allows_wgmma` that Hopper's own
    instructions may multiply by it.
    """

    kind: str
    channels: int
    features: int
    row_bytes: int = 0
    unpacking: Unpacking | None = None
    rotates: bool = False
    allows_wgmma: bool = True

    @property
    def rounds_inputs(self) -> bool:
        return self.kind == "Int8Band"

    @property
    def is_fp8(self) -> bool:
        return self.kind.startswith("Fp8Band")

    @property
    def has_row_scales(self) -> bool:
        if self.unpacking:
            return self.unpacking.scaling.has_row_scales
        return self.kind in ("Int8Band", "Fp8Band<false>")

    @property
    def slot_bytes(self) -> int:
        """What a slice of one band takes in shared memory."""
        if self.unpacking:
            return self.unpacking.band_bytes()
        return 64 * BAND + 16 if self.is_fp8 else 128 * BAND

    @property
    def slices(self) -> int:
        """How many runs of 128 bytes a token has."""
        return ceil_div(self.features, 128 if self.rounds_inputs else 64)


class Matrix(NamedTuple):
    """One linear layer of one expert. `reference` computes it in plain torch, bias included.

    The tensors are the fields of `Weights` in `bands.cuh`.
    """

    storage: Storage
    reference: Callable[[Tensor], Tensor]
    codes: Tensor
    scales: Tensor | None = None
    row_scales: Tensor | None = None
    bias: Tensor | None = None
    input_scale: Tensor | None = None

    @classmethod
    def of_floats(cls, weight: Tensor, bias: Tensor | None) -> Matrix | None:
        """Take a weight [N, K] as it is, if either it or its transpose is contiguous."""
        channels, features = weight.shape
        if weight.is_contiguous():
            storage = Storage("FloatBand", channels, features, 2 * features)
        elif weight.T.is_contiguous():
            storage = Storage("TransposedBand", channels, features, 2 * channels)
        else:
            return None
        return cls(storage, functools.partial(functional.linear, weight=weight, bias=bias), weight, bias=bias)


class GivenPicks(NamedTuple):
    """The experts of each token as int64 and their weights as FP32, both contiguous [tokens, picks].

    An expert that does not exist adds nothing.
    """

    experts: Tensor
    weights: Tensor

    @property
    def per_token(self) -> int:
        return self.experts.shape[1]


@dataclass(frozen=True)
class RouterRule:
    """A token goes to the `top` experts with the highest logits, which their softmax weighs.

    normalizes: whether that softmax is over the picked experts alone.
    logit_scale: a positive factor on the logits.
    expert_scales: [experts], a factor on each one's weight, in the dtype of the logits.
    gain: a factor on every weight.
    """

    top: int
    normalizes: bool = True
    logit_scale: float = 1
    expert_scales: Tensor | None = None
    gain: float = 1


class ScoredPicks(NamedTuple):
    """A router's 16-bit `logits` [tokens, experts].

    With `shared_logits` [tokens, 1], each token also goes to one more expert, which their sigmoid weighs.
    """

    rule: RouterRule
    logits: Tensor
    shared_logits: Tensor | None = None

    @property
    def per_token(self) -> int:
        return self.rule.top + (self.shared_logits is not None)

    def blank(self) -> GivenPicks:
        """Room for these picks once they are chosen."""
        shape = (len(self.logits), self.per_token)
        return GivenPicks(
            *(self.logits.new_empty(shape, dtype=each) for each in (torch.int64, torch.float32))
        )


Picks = GivenPicks | ScoredPicks
