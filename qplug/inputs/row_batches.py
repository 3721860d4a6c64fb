"""Turns texts into a transformers model's calls, each row by itself, padded and masked."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qplug.inputs.text_files import Warn

_BATCH_ROWS = 32
_BATCH_TOKENS = 2048
_MAX_CHARACTERS_A_TOKEN = 256


def text_call(model: Any, features: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the arguments for features [batch, length]. A decoder gets the encoder's tokens, shifted."""
    accepted = inspect.signature(model.forward).parameters
    call: dict[str, Any] = {
        name: each.to(model.device)
        for name, each in features.items()
        if name in ("input_ids", "attention_mask", *accepted)
    }
    if "decoder_input_ids" in accepted:
        start = getattr(model.config, "decoder_start_token_id", None) or 0
        call["decoder_input_ids"] = torch.nn.functional.pad(call["input_ids"][:, :-1], (1, 0), value=start)
    if "use_cache" in accepted:
        call["use_cache"] = False
    return call


@dataclass(frozen=True)
class Batched:
    """Holds the calls for some rows. `order` has the index of each row as it comes in them."""

    calls: list[dict[str, Any]]
    order: list[int]

    def arranged(self, values: Sequence[Any]) -> list[Any]:
        """Put one value for each row into the order of the calls."""
        return [values[index] for index in self.order]


class RowBatcher:
    """Batches rows of like length together, so that little time goes to padding."""

    def __init__(self, model: Any, tokenizer: Any, longest: int) -> None:
        # A tokenizer keeps the truncation of its last call, and would be saved with it.
        self._model, self._tokenizer, self.longest = model, copy.deepcopy(tokenizer), longest
        # Padding on the left would shift the positions of a model that counts them from the start.
        self._tokenizer.padding_side = "right"
        # A decoder that classifies finds the end of a row by the padding token of its configuration.
        pads = tokenizer.pad_token_id is not None and getattr(model.config, "pad_token_id", 0) is not None
        self._most_rows = _BATCH_ROWS if pads else 1

    def batch(self, rows: Sequence[Sequence[str]], warn: Warn = lambda text: None) -> Batched:
        """Each row is one text, or a pair of texts."""
        encoded = [self._encode(row) for row in rows]
        lengths = [len(each["input_ids"]) for each in encoded]
        if full := lengths.count(self.longest):
            warn(f"{full} of its texts reach the limit of {self.longest} tokens, where they are cut")
        groups: list[list[int]] = []
        for index in sorted(range(len(rows)), key=lengths.__getitem__):
            if not groups or len(groups[-1]) >= min(self._most_rows, _BATCH_TOKENS // max(lengths[index], 1)):
                groups.append([])
            groups[-1].append(index)
        padded = (
            self._tokenizer.pad(
                [encoded[index] for index in group], padding=len(group) > 1, return_tensors="pt"
            )
            for group in groups
        )
        return Batched(
            [text_call(self._model, each) for each in padded], [i for group in groups for i in group]
        )

    def _encode(self, row: Sequence[str]) -> Any:
        texts = [text[: _MAX_CHARACTERS_A_TOKEN * self.longest] for text in row]
        return self._tokenizer(*texts, truncation=True, max_length=self.longest, return_attention_mask=True)
