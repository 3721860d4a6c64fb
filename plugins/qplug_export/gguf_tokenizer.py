"""A tokenizer and its chat template, as llama.cpp reads them.

llama.cpp has its own code for each way to split text into words, and a file only names one. A wrong name
would give other tokens and no error, so a tokenizer that matches none exactly is refused.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

import gguf
import torch

import qplug

_GPT2 = "GPT-2's own"
_ENDING = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPLITTERS = {
    (_GPT2,): "gpt-2",
    ("single digits", _GPT2): "smollm",
    (_WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _ENDING,): "llama-bpe",
    (_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _ENDING,): "qwen2",
    (f"{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _ENDING,): "tekken",
}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_NEVER_MERGED = -1e9


def add_tokenizer(writer: Any, tokenizer: Any, model: Any) -> None:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise qplug.UsageError(
            'gguf needs a tokenizer with a tokenizer.json; pass companions={"tokenizer": tokenizer}'
        )
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    if rules["model"]["type"] != "BPE":
        raise _unknown(f"a {rules['model']['type']} tokenizer")
    known = {number: token for token, number in tokenizer.get_vocab().items()}
    if max(known) >= model.config.vocab_size:
        raise qplug.UsageError("the tokenizer has more tokens than the model; pass the model's own")
    tokens = [known.get(number, f"[PAD{number}]") for number in range(model.config.vocab_size)]
    is_sentencepiece = rules["model"]["byte_fallback"]
    (_add_sentencepiece if is_sentencepiece else _add_byte_level)(writer, rules, tokens)
    writer.add_token_list(tokens)
    added = {token["id"]: token["special"] for token in rules["added_tokens"]}
    types = [
        _token_type(known.get(number), added.get(number), is_sentencepiece) for number in range(len(tokens))
    ]
    writer.add_token_types(types)
    _add_special_tokens(writer, tokenizer, model)
    if template := tokenizer.chat_template:
        named = isinstance(template, dict) and [{"name": k, "template": v} for k, v in template.items()]
        writer.add_chat_template(named or template)


def _add_byte_level(writer: Any, rules: dict[str, Any], tokens: list[str]) -> None:
    splitter = _SPLITTERS.get(tuple(_splits(_steps(rules["pre_tokenizer"]))))
    # Qwen's tokenizers compose accents, as nearly all text has them already.
    if splitter is None or any(step["type"] != "NFC" for step in _steps(rules["normalizer"])):
        raise _unknown("this tokenizer's way to split text")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_merges([" ".join(pair) for pair in rules["model"]["merges"]])


def _add_sentencepiece(writer: Any, rules: dict[str, Any], tokens: list[str]) -> None:
    steps = [*_steps(rules["normalizer"]), *_steps(rules["pre_tokenizer"])]
    if not steps or not all(_SPACE in step.values() and not step.get("split") for step in steps):
        raise _unknown("this tokenizer's way to split text")
    # llama.cpp makes the merge whose result has the highest score, and BPE the one that is listed first.
    merges = reversed(list(enumerate(rules["model"]["merges"])))
    scores = {"".join(pair): -float(rank) for rank, pair in merges}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([scores.get(token, _NEVER_MERGED) for token in tokens])
    prefixes = (step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)
    writer.add_add_space_prefix(any(prefixes))


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage is None:
        return []
    steps: list[dict[str, Any]] = stage.get("pretokenizers", stage.get("normalizers", [stage]))
    return steps


def _splits(steps: list[dict[str, Any]]) -> Iterator[str]:
    for step in steps:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            yield from [_GPT2] if step["use_regex"] else []
        elif step["type"] == "Digits" and step["individual_digits"]:
            yield "single digits"
        else:
            yield step.get("pattern", {}).get("Regex", step["type"])


def _token_type(token: str | None, is_special: bool | None, has_bytes: bool) -> Any:
    """`is_special` is `None` for a token of the vocabulary proper."""
    if token is None:
        return gguf.TokenType.UNUSED
    if is_special is not None:
        return gguf.TokenType.CONTROL if is_special else gguf.TokenType.USER_DEFINED
    return gguf.TokenType.BYTE if has_bytes and re.fullmatch(r"<0x\w\w>", token) else gguf.TokenType.NORMAL


def _add_special_tokens(writer: Any, tokenizer: Any, model: Any) -> None:
    for role in ("bos", "eos", "unk", "pad"):
        if (number := getattr(tokenizer, f"{role}_token_id")) is not None:
            getattr(writer, f"add_{role}_token_id")(number)
    # A chat model may end its turn with another token than the tokenizer's.
    endings = torch.tensor(model.generation_config.eos_token_id or []).flatten().tolist()
    if others := [number for number in endings if number != tokenizer.eos_token_id]:
        writer.add_eot_token_id(others[-1])
    encoded = tokenizer.encode("a")
    writer.add_add_bos_token(encoded[0] == tokenizer.bos_token_id)
    writer.add_add_eos_token(encoded[-1] == tokenizer.eos_token_id)


def _unknown(what: str) -> qplug.UsageError:
    return qplug.UsageError(f"qplug knows no match in llama.cpp for {what}; export as compressed-tensors")
