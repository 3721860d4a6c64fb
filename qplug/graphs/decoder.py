"""What a fusion plugin gives the decode loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Protocol

from torch import Tensor

# Runs a function once or twice to record it, and gives one that replays it into the same output.
Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]
# Takes float32 scores and exponential noise [batch, vocabulary], and `best` [batch, 1]. It gives the int64
# tokens [batch, 1] that its filters keep and whose probability over their noise is largest. It writes a
# positive number to `best`, or zero where a row's largest score is not finite. Rows of scores may lie apart.
Sampler = Callable[[Tensor, Tensor, Tensor], Tensor]


class Decoder(Protocol):
    """A language model with a cache of its own, for one batch at a time. No gradient is wanted.

    Logits are [batch, vocabulary] for each sequence's last token, and the next call may overwrite them.

    The loop also uses these members, if a decoder has them:

    - `resume(cache, tokens, padding, positions, max_length) -> None` stands in for `prefill` when the model
      itself has read the prompt into `cache`, a `DynamicCache`. It does so for images, sound,
      `inputs_embeds` and `prefill_chunk_size`. The next token's position is `positions[:, -1] + 1`. The
      tokens only count the slots, since those of images and embeddings do not say what the model read.
    - `fill_cache(cache, length) -> None` copies the state of the first `length` tokens into an empty
      `DynamicCache`, and replaces `keys_and_values`. The decoder may have been given one token more.
    - `is_recurrent: bool` says that the state cannot take back a step. Such a decoder has been given exactly
      `length` tokens when `fill_cache` is called.
    """

    def prefill(self, tokens: Tensor, padding: Tensor, positions: Tensor, max_length: int) -> Tensor:
        """Start anew from tokens and their positions [batch, length], of which `padding` [batch] lead."""

    def step(self, tokens: Tensor) -> Tensor:
        """Go on with the sequences so far, which are one token longer. It should not wait for the GPU."""

    def keys_and_values(self) -> Iterable[tuple[Tensor, Tensor]]:
        """Each layer's [batch, heads, slots, width]. The first slots are the tokens that it was given."""
