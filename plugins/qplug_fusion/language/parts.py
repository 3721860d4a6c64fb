"""What a decoder is made of, and what its loop asks of each part."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from qplug_fusion.language.batch import Batch
    from qplug_fusion.language.projections import Reading


class Unsupported(Exception):
    """The decoder would get this model wrong. The text says why."""


class Residual(NamedTuple):
    """`settled + pending`, each [batch, tokens, features]. The addition waits for the next norm's kernel."""

    settled: Tensor
    pending: Tensor | None = None


class State(Protocol):
    """What one layer remembers of one batch."""

    def grow(self) -> None:
        """Make room for the batch's new capacity."""

    def keys_and_values(self) -> tuple[Tensor, Tensor]:
        """Both are [batch, heads, slots, width]."""


class Mixer(Protocol):
    """The half of a layer in which tokens meet. A prompt starts its state anew, and a step goes on."""

    def new_state(self, batch: Batch) -> State: ...

    def __call__(self, residual: Residual, state: Any, is_prompt: bool) -> Residual: ...


class FeedForward(Protocol):
    """The half of a layer that takes each token alone."""

    def __call__(self, residual: Residual) -> Residual: ...


class Layer(NamedTuple):
    mixer: Mixer
    feed_forward: FeedForward


@dataclass(frozen=True)
class LanguageModel:
    """A model as its family describes it.

    rotary: the module that gives the cosines and sines of positions.
    head: the last norm and the output layer.
    logit_cap: the bound that a tanh puts on the logits, if any.
    restarts_long: whether the cache is filled anew when the rotary embedding turns to its long frequencies.
    """

    embedding: nn.Embedding
    rotary: nn.Module
    layers: list[Layer]
    head: Reading
    logit_cap: float | None = None
    restarts_long: bool = False

    @property
    def like(self) -> Tensor:
        return like_of(self.embedding)


def like_of(layer: nn.Linear | nn.Embedding) -> Tensor:
    """An empty tensor like the layer's activations, made without decoding a compressed weight."""
    weight = layer.weight
    return torch.empty(0, dtype=weight.dtype, device=weight.device)
