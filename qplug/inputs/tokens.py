"""Cuts text into windows of tokens."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qplug.errors import UsageError
from qplug.inputs.files import SAME_DATA, TextSource

# Separate texts share boilerplate now and then, but not a tenth of their passages of this many tokens.
_PASSAGE = 48
_MAX_SHARED = 0.1
# Encoded beyond the last wanted token, so that where the reading stops changes none.
_SPARE_TOKENS = 64
_MAX_CHARACTERS_A_TOKEN = 256


@dataclass(frozen=True)
class Windows:
    """How a model's text is cut: `length` tokens in all, between the special tokens that it expects."""

    tokenizer: Any
    length: int
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()

    @classmethod
    def with_special_tokens(cls, tokenizer: Any, length: int) -> Windows:
        probe = tokenizer("a", return_special_tokens_mask=True)
        ids, special = probe["input_ids"], probe["special_tokens_mask"]
        start, end = special.index(0), len(special) - special[::-1].index(0)
        windows = cls(tokenizer, length, tuple(ids[:start]), tuple(ids[end:]))
        if windows.text_length < 1:
            raise UsageError(f"--seq-len {length} leaves no room beside this model's special tokens")
        return windows

    @property
    def text_length(self) -> int:
        return self.length - len(self.prefix) - len(self.suffix)

    def read(self, source: TextSource, count: int | None, default: int, flag: str) -> Tensor:
        """The source's first windows, [count, length]. Without a `count`, all of them up to `default`."""
        tokens = self._first_tokens(source, (count or default) * self.text_length)
        available, needed = len(tokens) // self.text_length, count or 1
        if available < needed:
            fix = f"lower {flag} to {available}" if available else "lower --seq-len"
            raise UsageError(
                f"{source.name} has {len(tokens):,} tokens, but {needed * self.text_length:,} are needed for "
                f"{needed} x {self.length}; add text or {fix}"
            )
        return self._cut(tokens, available)

    def repeat(self, text: str, count: int) -> Tensor:
        """[count, length], filled with `text` over and over."""
        return self.fill(self._encode(text), count)

    def fill(self, tokens: list[int], count: int) -> Tensor:
        """[count, length], filled with `tokens` over and over."""
        return self._cut(list(itertools.islice(itertools.cycle(tokens), count * self.text_length)), count)

    def refuse_overlap(self, evaluation: Tensor, calibration: Tensor, *, chats: bool) -> None:
        """Catches a copy in another encoding or format, and an excerpt."""
        size = min(_PASSAGE, min(len(evaluation), len(calibration)) * self.text_length)
        ours, theirs = (self._passages(windows, size) for windows in (evaluation, calibration))
        # Separate chats share their template and their system prompt, which recur on one side too.
        recurring = {each for side in (ours, theirs) for each, times in side.items() if chats and times > 1}
        first, second = ours.keys() - recurring, theirs.keys() - recurring
        if len(first & second) > _MAX_SHARED * min(len(first), len(second)):
            raise UsageError(SAME_DATA)

    def _passages(self, windows: Tensor, size: int) -> Counter[int]:
        tokens = windows.flatten().tolist()
        return Counter(hash(tuple(tokens[start : start + size])) for start in range(len(tokens) - size + 1))

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _first_tokens(self, source: TextSource, wanted: int) -> list[int]:
        """Reads and encodes no more of a huge file than it must."""
        enough = wanted + _SPARE_TOKENS
        for text in source.beginnings(8 * enough, _MAX_CHARACTERS_A_TOKEN * enough, self.tokenizer):
            if len(tokens := self._encode(text)) >= enough:
                break
        return tokens[:wanted]

    def _cut(self, tokens: list[int], count: int) -> Tensor:
        starts = range(0, count * self.text_length, self.text_length)
        return torch.tensor(
            [[*self.prefix, *tokens[at : at + self.text_length], *self.suffix] for at in starts]
        )
