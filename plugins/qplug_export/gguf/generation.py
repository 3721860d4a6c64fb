"""A model's settings for generating text, which llama.cpp takes as its defaults."""

from __future__ import annotations

from typing import Any

import gguf
import torch

import qplug

# llama.cpp ends a text at the token of each of these keys. Only the last two have a use in prompts.
_ENDING_KEYS = tuple(
    getattr(gguf.Keys.Tokenizer, f"{role}_ID") for role in ("EOT", "EOM", "FIM_PAD", "FIM_REP", "FIM_SEP")
)
# It also ends a text at these, with no key.
KNOWN_ENDINGS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>")
# What transformers samples with where a setting is absent. llama.cpp's own values are others.
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
# transformers applies the temperature before it cuts tokens off, and llama.cpp would do so after.
_SAMPLERS = "penalties;dry;temperature;top_n_sigma;top_k;top_p;min_p;typ_p;xtc"


def add_endings(writer: Any, tokenizer: Any, model: Any) -> None:
    """A chat model may end its turn with other tokens than the tokenizer's."""
    given = model.generation_config.eos_token_id
    numbers = [tokenizer.eos_token_id, *torch.tensor([] if given is None else given).flatten().tolist()]
    endings = [
        each for each in dict.fromkeys(numbers) if each in range(model.config.get_text_config().vocab_size)
    ]
    if not endings:
        raise qplug.UsageError(
            "the model has no end token, so llama.cpp would stop at an ordinary one; "
            "set eos_token_id in its generation config"
        )
    writer.add_eos_token_id(endings.pop(0))
    unknown = [each for each in endings if tokenizer.convert_ids_to_tokens(each) not in KNOWN_ENDINGS]
    if len(unknown) > len(_ENDING_KEYS):
        raise qplug.UsageError(
            f"llama.cpp can stop at {len(_ENDING_KEYS) + 1} of this model's {len(unknown) + 1} end tokens; "
            "list fewer under eos_token_id in its generation config"
        )
    for key, number in zip(_ENDING_KEYS, unknown, strict=False):
        writer.add_uint32(key, number)


def add_sampling(writer: Any, model: Any) -> None:
    """A model that has no settings of its own leaves them to llama.cpp."""
    settings = model.generation_config
    given = {name: value for name in _SAMPLING if (value := getattr(settings, name)) is not None}
    if settings.do_sample is False:
        writer.add_sampling_temp(0.0)
    elif settings.do_sample or given:
        values = _SAMPLING | given
        writer.add_sampling_sequence(_SAMPLERS)
        writer.add_sampling_temp(values["temperature"])
        writer.add_sampling_top_k(int(values["top_k"]))
        writer.add_sampling_top_p(values["top_p"])
        writer.add_sampling_min_p(values["min_p"])
    if settings.repetition_penalty not in (None, 1):
        writer.add_sampling_penalty_repeat(settings.repetition_penalty)
        # transformers looks at the whole text, and llama.cpp would look at its last 64 tokens.
        writer.add_sampling_penalty_last_n(model.config.get_text_config().max_position_embeddings)
