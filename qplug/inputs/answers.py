"""Gets a model's answers to a batch: the scores of its classes, or the texts that it generates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qplug.inputs.batches import model_device, move_tensors, run_batch
from qplug.records import Examples

SHORT_ANSWER = 64
_MAX_NEW_TOKENS = 256
# transformers' own limit for a model that states none, which would cut most answers short.
_UNSTATED_LENGTH = 20
# Whisper's decoder starts from this many tokens, and the others from fewer.
_START_TOKENS = 4
_NO_SCORE, _YES_SCORE = "0", "1"


def class_names(config: Any) -> dict[int, str]:
    """Return the names of a classifier's classes. A single score, as a reranker gives, means no or yes."""
    names = dict(config.id2label)
    return names if len(names) > 1 else {0: _NO_SCORE, 1: _YES_SCORE}


def class_examples(config: Any, inputs: Sequence[str], targets: Sequence[int | None] = ()) -> Examples:
    """Describe the rows of a transformers classifier with this configuration."""
    known = targets if any(target is not None for target in targets) else ()
    return Examples("class", inputs, _class_scores, known, class_names=class_names(config))


def _class_scores(model: nn.Module, batch: Any) -> list[Tensor]:
    logits = run_batch(model, batch)["logits"].float().cpu()
    # The softmax of 0 and a score is the sigmoid of that score.
    return list(logits if logits.shape[-1] > 1 else torch.nn.functional.pad(logits, (1, 0)))


def single_scores(model: nn.Module, batch: Any) -> list[Tensor]:
    """Return a regressor's one number [] for each row."""
    return list(run_batch(model, batch)["logits"][:, 0].float().cpu())


def generate_tokens(model: Any, batch: Mapping[str, Any], most: int | None = None, **options: Any) -> Any:
    """Call an encoder-decoder's `generate` with its own settings, such as beams, but without sampling."""
    inputs = {name: each for name, each in batch.items() if name not in ("decoder_input_ids", "use_cache")}
    settings = {"max_new_tokens": most_new_tokens(model, most), "do_sample": False, "disable_compile": True}
    return model.generate(**move_tensors(inputs, model_device(model)), **settings, **options)


def generate_texts(
    tokenizer: Any, model: nn.Module, batch: Mapping[str, Any], most: int | None = None
) -> list[str]:
    """Return what an encoder-decoder writes for each row of a batch.

    `most` is more tokens than a sound answer has. One row that repeats itself would hold up its whole batch.
    """
    tokens = generate_tokens(model, batch, most, return_dict_in_generate=False)
    return [text.strip() for text in tokenizer.batch_decode(tokens, skip_special_tokens=True)]


def with_generated_tokens(model: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """Return the call in which the decoder reads what the model itself writes, as it does in use."""
    tokens = generate_tokens(model, batch, SHORT_ANSWER, return_dict_in_generate=True).sequences
    ends = torch.tensor(model.generation_config.eos_token_id or [], device=tokens.device)
    # Some decoders start from the token that also ends a text.
    has_ended = torch.isin(tokens[:, 1:], ends).cumsum(1) > 0
    mask = torch.nn.functional.pad(~has_ended[:, :-1], (1, 0), value=True).long()
    masks = {} if mask.all() else {"decoder_attention_mask": mask}
    return {**batch, "decoder_input_ids": tokens[:, :-1], **masks}


def most_new_tokens(model: Any, asked: int | None = None) -> int:
    """Return how long an answer may be, within the model's own limit and its decoder's positions."""
    own, decoder = model.generation_config, model.config.get_text_config(decoder=True)
    limits = [_MAX_NEW_TOKENS, asked, own.max_new_tokens]
    if (own.max_length or 0) > _UNSTATED_LENGTH:
        limits.append(own.max_length - 1)
    for name in ("max_target_positions", "max_position_embeddings"):
        if (positions := getattr(decoder, name, None) or 0) > _START_TOKENS:
            limits.append(positions - _START_TOKENS)
    return int(min(filter(None, limits)))
