"""What a decoder is made of, and what its loop asks of each part."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from qplug_kernels.decoder.terms import Pending

if TYPE_CHECKING:
    from qplug_fusion.language.batch import Batch
    from qplug_fusion.language.projections import Reading


class Unsupported(Exception):
    """The decoder would get this model wrong. The text says why."""


class Residual(NamedTuple):
    """The residual [batch, tokens, features], and what waits for the next norm's kernel to add it."""

    settled: Tensor
    pending: Pending | None = None

    def last_token(self) -> Residual:
        settled, *addends = (
            each[:, -1:].contiguous()
            for each in (self.settled, *(self.pending.addends if self.pending else ()))
        )
        return Residual(settled, self.pending and replace(self.pending, addends=tuple(addends)))


class State(Protocol):
    """What one layer remembers of one batch. One that `is_recurrent` cannot take a step back."""

    is_recurrent: bool

    def grow(self) -> None:
        """Make room for the batch's new capacity."""

    def copy_to(self, cache: Any, index: int, length: int) -> None:
        """Fill this layer of an empty cache of transformers with what the first `length` tokens left."""

    def copy_from(self, layer: Any, length: int) -> None:
        """Take over a layer of such a cache, which `length` tokens have filled."""


class Mixer(Protocol):
    """The half of a layer in which tokens meet. A prompt starts its state anew, and a step goes on.

    A token in the batch's padding must leave no trace that a later token sees.
    """

    @property
    def window(self) -> int | None:
        """The most tokens that one sees, its own included, if there is a limit."""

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
    angles: asks `rotary`, given a tensor like the activations, the positions and perhaps a kind of layer.
    logit_cap: the bound that a tanh puts on the logits, if any.
    restarts_long: whether the cache is filled anew when the rotary embedding turns to its long frequencies.
    """

    embedding: nn.Embedding
    rotary: nn.Module
    layers: list[Layer]
    head: Reading
    angles: Callable[..., Sequence[Tensor]] = operator.call
    embedding_scale: float = 1
    logit_divisor: float = 1
    logit_cap: float | None = None
    restarts_long: bool = False

    @property
    def like(self) -> Tensor:
        return like_of(self.embedding)


def like_of(layer: nn.Linear | nn.Embedding) -> Tensor:
    """An empty tensor like the layer's activations, made without decoding a compressed weight."""
    weight = layer.weight
    return torch.empty(0, dtype=weight.dtype, device=weight.device)
