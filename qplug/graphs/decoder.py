"""What a fusion plugin gives the decode loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Protocol

from torch import Tensor

# Runs a function once or twice to record it, and gives one that replays it into the same output.
Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]


class Decoder(Protocol):
    """A language model with a cache of its own, for one batch at a time. No gradient is wanted.

    Logits are [batch, vocabulary] for each sequence's last token, and the next call may overwrite them.
    """

    def prefill(self, tokens: Tensor, padding: Tensor, positions: Tensor, max_length: int) -> Tensor:
        """Start anew from tokens and their positions [batch, length], of which `padding` [batch] lead."""

    def step(self, tokens: Tensor) -> Tensor:
        """Go on with the sequences so far, which are one token longer. It should not wait for the GPU."""

    def keys_and_values(self) -> Iterable[tuple[Tensor, Tensor]]:
        """Each layer's [batch, heads, slots, width]. The first slots are the tokens that it was given."""
