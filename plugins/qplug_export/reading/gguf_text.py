"""Builds the tokenizer and the settings for generating that llama.cpp would take from a GGUF file's keys."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import qplug
from qplug_export.gguf.generation import KNOWN_ENDINGS
from qplug_export.gguf.tokenizer import GPT2, SINGLE_DIGITS, SPACE, SPLITTERS

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
# llama.cpp has further names for the same ways to split text.
_ALIASES = {
    **dict.fromkeys(("phi-2", "mpt", "olmo"), "gpt-2"),
    **dict.fromkeys(("starcoder", "refact", "command-r", "codeshell", "exaone"), "smollm"),
    **dict.fromkeys(("llama3", "llama-v3", "falcon3", "pixtral"), "llama-bpe"),
    **dict.fromkeys(("smaug-bpe", "glm4", "chatglm-bpe"), "dbrx"),
    **dict.fromkeys(("deepseek-r1-qwen", "stablelm2"), "qwen2"),
    "llama4": "gpt-4o",
}
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def tokenizer(metadata: Mapping[str, Any], path: Path) -> Any:
    """Raises `CheckpointError` for a vocabulary or a way to split that has no exact match here."""
    keys = {key.removeprefix(_KEY): value for key, value in metadata.items() if key.startswith(_KEY)}
    kind, tokens = keys.get("model"), keys.get("tokens")
    if kind not in ("gpt2", "llama", "gemma4") or not tokens:
        raise qplug.CheckpointError(f"qplug cannot build the tokenizer {kind!r} of {path}")
    types = keys.get("token_type") or [TokenType.NORMAL] * len(tokens)
    # The last rows may only pad the table.
    count = max(number for number, each in enumerate(types) if each != TokenType.UNUSED) + 1
    vocabulary = {token: number for number, token in enumerate(tokens[:count])}
    names = {
        role: tokens[at]
        for role, key in _ROLES.items()
        if (at := keys.get(f"{key}_token_id")) in range(count)
    }
    built = (
        _byte_level(keys, vocabulary, path) if kind == "gpt2" else _pieces(keys, vocabulary, names.get("unk"))
    )
    added = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
    built.add_tokens(
        [
            AddedToken(token, special=each != TokenType.USER_DEFINED, normalized=False)
            for token, each in zip(tokens, types, strict=True)
            if each in added
        ]
    )
    # Without a key, llama.cpp starts a text with its token in the families that skip merges or mark spaces.
    usual = {"bos": kind != "gpt2" or built.model.ignore_merges, "eos": False}
    frame = {
        role: names[role] for role in usual if keys.get(f"add_{role}_token", usual[role]) and role in names
    }
    text = ["bos"] * ("bos" in frame) + ["$A"] + ["eos"] * ("eos" in frame)
    special = [{"id": role, "ids": [vocabulary[token]], "tokens": [token]} for role, token in frame.items()]
    built.post_processor = processors.TemplateProcessing(single=text, special_tokens=special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=built,
        chat_template=_templates(metadata),
        **{f"{role}_token": token for role, token in names.items()},
    )


def _byte_level(keys: Mapping[str, Any], vocabulary: dict[str, int], path: Path) -> Tokenizer:
    name = _ALIASES.get(keys.get("pre", ""), keys.get("pre"))
    if (splits := next((each for each, names in SPLITTERS.items() if name in names), None)) is None:
        raise qplug.CheckpointError(f"qplug does not know {name!r}, the way in which {path} splits text")
    built = Tokenizer(
        models.BPE(vocabulary, _listed_merges(keys), ignore_merges=SPLITTERS[splits][str(name)])
    )
    steps = [
        pre_tokenizers.Digits(individual_digits=True)
        if each == SINGLE_DIGITS
        else pre_tokenizers.Split(Regex(each), "isolated")
        for each in splits
        if each != GPT2
    ]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=GPT2 in splits)
    built.pre_tokenizer, built.decoder = pre_tokenizers.Sequence([*steps, last]), decoders.ByteLevel()
    return built


def _pieces(keys: Mapping[str, Any], vocabulary: dict[str, int], unknown: str | None) -> Tokenizer:
    """SentencePiece marks spaces, and spells with bytes what it has no piece for."""
    is_scored = keys["model"] == "llama"
    merges = _scored_merges(vocabulary, keys.get("scores")) if is_scored else _listed_merges(keys)
    built = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    has_prefix = is_scored and keys.get("add_space_prefix", True)
    built.normalizer = normalizers.Sequence(
        [normalizers.Prepend(SPACE)] * has_prefix + [normalizers.Replace(" ", SPACE)]
    )
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    built.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * has_prefix)
    return built


def _listed_merges(keys: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The first piece may itself start with a space."""
    return [(each[: (at := each.index(" ", 1))], each[at + 1 :]) for each in keys.get("merges", ())]


def _scored_merges(vocabulary: Mapping[str, int], scores: Sequence[float] | None) -> list[tuple[str, str]]:
    """llama.cpp joins any two pieces that make a token, and first those whose token has the highest score."""
    ranked = sorted(vocabulary, key=lambda token: -scores[vocabulary[token]] if scores else 0)
    pairs = ((token[:at], token[at:]) for token in ranked for at in range(len(token) - 1, 0, -1))
    return [(left, right) for left, right in pairs if left in vocabulary and right in vocabulary]


def _templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    named = {name: metadata[f"{_TEMPLATE}.{name}"] for name in metadata.get(f"{_TEMPLATE}s", ())}
    default: str | None = metadata.get(_TEMPLATE)
    return named | ({"default": default} if default else {}) if named else default


def generation_config(metadata: Mapping[str, Any]) -> Any:
    tokens = metadata.get(f"{_KEY}tokens", [])
    endings = [
        metadata.get(f"{_KEY}{role}_token_id")
        for role in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
    ]
    # In gpt-oss's chats "<|end|>" closes one channel of an answer, and "<|return|>" or "<|call|>" the whole.
    known = (
        ("<|return|>", "<|call|>") if "<|return|>" in tokens else (*KNOWN_ENDINGS, "<end_of_turn>", "<turn|>")
    )
    endings += [tokens.index(each) for each in known if each in tokens]
    sampling = {
        name: metadata[key]
        for name, own in _SAMPLING.items()
        if (key := f"general.sampling.{own}") in metadata
    }
    return transformers.GenerationConfig(
        bos_token_id=metadata.get(f"{_KEY}bos_token_id"),
        eos_token_id=[each for each in dict.fromkeys(endings) if each is not None] or None,
        pad_token_id=metadata.get(f"{_KEY}padding_token_id"),
        repetition_penalty=metadata.get("general.sampling.penalty_repeat"),
        **(sampling | {"do_sample": True} if sampling and sampling.get("temperature", 1) > 0 else {}),
    )
