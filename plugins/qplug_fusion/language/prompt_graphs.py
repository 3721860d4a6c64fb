"""Replays short prompts, whose launches would take the host several times as long as they take the GPU."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

import qplug

# A batch is padded to a multiple of about this many tokens, so that few graphs serve every length.
_TOKEN_STEP = 64
# With more, the GPU is the slower of the two, and each graph would keep large activations.
_MAX_TOKENS = 1024


def replayed_length(tokens: Tensor) -> int | None:
    """Give the length to which prompts [batch, length] are padded for a graph, or `None` if none pays."""
    size, length = tokens.shape
    length += -length % max(_TOKEN_STEP // size, 1)
    return length if _has_graphs(tokens) and size * length <= _MAX_TOKENS else None


def _has_graphs(tokens: Tensor) -> bool:
    return tokens.is_cuda


class PromptGraphs:
    """Has a graph of `read`, which maps tokens [batch, length] to logits, for each length that it has met."""

    def __init__(self, read: Callable[[Tensor], Tensor], capture: qplug.Capture) -> None:
        self._read, self._capture = read, capture
        self._graphs: dict[int, tuple[Tensor, Callable[[], Tensor]]] | None = {}

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._graphs is None:
            return self._read(tokens)
        if (length := tokens.shape[1]) not in self._graphs:
            given = tokens.clone()
            try:
                self._graphs[length] = given, self._capture(lambda: self._read(given))
            except (qplug.QplugError, torch.OutOfMemoryError) as error:
                # The steps can still be replayed, and they are most of a call.
                self._graphs, cause = None, str(error).split(". ")[0]
            if self._graphs is None:
                logits = self._read(tokens)
                warnings.warn(f"qplug.graphed reads prompts without a graph: {cause}", stacklevel=1)
                return logits
        given, replay = self._graphs[length]
        given.copy_(tokens)
        return replay()
