"""A tokenizer and its chat template, as llama.cpp reads them.

llama.cpp has its own code for each way to split text into words, and a file only names one. A wrong name
would give other tokens and no error, so a tokenizer that matches none exactly is refused. Where the two
differ only in spaces beside special tokens or in accents, which no key can mend, the export warns.
"""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import Any

import gguf
from tokenizers import Tokenizer, decoders

import qplug
from qplug_export.gguf.refusal import unheld

GPT2, SINGLE_DIGITS = "GPT-2's own", "single digits"
_ENDING = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _SUFFIX + r"|[^\r\n\p{L}\p{N}]?\p{L}+|"
_UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# Each way to split has its names, and each name says whether a word of the vocabulary skips the merges.
SPLITTERS: dict[tuple[str, ...], dict[str, bool]] = {
    (GPT2,): {"gpt-2": False},
    (SINGLE_DIGITS, GPT2): {"smollm": False},
    (_WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _ENDING,): {"llama-bpe": True, "dbrx": False},
    (_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _ENDING,): {"qwen2": False},
    (f"{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _ENDING,): {
        "tekken": True
    },
    (_SUFFIX + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _ENDING,): {
        "qwen35": False
    },
    (
        f"{_UPPER}*{_LOWER}+{_SUFFIX}?|{_UPPER}+{_LOWER}*{_SUFFIX}?|"
        + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
        + _ENDING,
    ): {"gpt-4o": False},
    (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        + r"| ?[\p{P}\p{S}]+[\r\n]*"
        + _ENDING,
    ): {"deepseek-v3": False},
}
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_NEVER_MERGED = -1e9


class _NoMatchError(Exception):
    """It names what llama.cpp has no match for."""


def add_tokenizer(writer: Any, tokenizer: Any, model: Any, visible: Collection[str]) -> None:
    """llama.cpp prints the special tokens that are `visible`."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise qplug.UsageError(
            'gguf needs a tokenizer with a tokenizer.json; pass companions={"tokenizer": tokenizer}'
        )
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    try:
        _add_vocabulary(writer, rules, tokenizer, model.config.get_text_config().vocab_size, visible)
        _add_special_tokens(writer, tokenizer)
    except _NoMatchError as feature:
        raise unheld(model, f"qplug knows no match in llama.cpp for {feature}") from None
    if differences := "; ".join(_differences(rules)):
        message = f"llama.cpp gives other tokens than this tokenizer for some texts: {differences}"
        warnings.warn(message, stacklevel=1)


def _add_vocabulary(
    writer: Any, rules: dict[str, Any], tokenizer: Any, size: int, visible: Collection[str]
) -> None:
    if rules["model"]["type"] != "BPE":
        raise _NoMatchError(f"a {rules['model']['type']} tokenizer")
    for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if rules["model"][setting]:
            raise _NoMatchError(f"this tokenizer's {setting}")
    if whole := [token["content"] for token in rules["added_tokens"] if token["single_word"]]:
        raise _NoMatchError(f"the token {whole[0]!r}, which counts only as a whole word")
    known = {number: token for token, number in tokenizer.get_vocab().items()}
    special = {token["id"] for token in rules["added_tokens"] if token["special"]}
    # Gemma 3's text models share a tokenizer with those that have a further row for the image's token.
    if max(known.keys() - special) >= size:
        raise qplug.UsageError("the tokenizer has more tokens than the model; pass the model's own")
    tokens = [known.get(number, f"[PAD{number}]") for number in range(size)]
    is_sentencepiece = rules["model"]["byte_fallback"]
    (_add_sentencepiece if is_sentencepiece else _add_byte_level)(writer, rules, tokens)
    writer.add_token_list(tokens)
    added = {
        token["id"]: token["special"] and token["content"] not in visible for token in rules["added_tokens"]
    }
    types = [
        _token_type(known.get(number), added.get(number), is_sentencepiece) for number in range(len(tokens))
    ]
    writer.add_token_types(types)


def _add_byte_level(writer: Any, rules: dict[str, Any], tokens: list[str]) -> None:
    steps = _steps(rules["pre_tokenizer"])
    names = SPLITTERS.get(tuple(_splits(steps)), {}) if steps and steps[-1]["type"] == "ByteLevel" else {}
    if not names or any(step["type"] != "NFC" for step in _steps(rules["normalizer"])):
        raise _NoMatchError("this tokenizer's way to split text")
    name, skips_merges = next(iter(names)), rules["model"]["ignore_merges"]
    if names[name] != skips_merges and (word := _word_that_no_merge_makes(rules)):
        name = next((each for each in names if names[each] == skips_merges), "")
        if not name:
            raise _NoMatchError(f"the way that this tokenizer takes {word!r}, which none of its merges makes")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges([" ".join(pair) for pair in rules["model"]["merges"]])


def _add_sentencepiece(writer: Any, rules: dict[str, Any], tokens: list[str]) -> None:
    steps = [*_steps(rules["normalizer"]), *_steps(rules["pre_tokenizer"])]
    # Gemma splits at spaces after it has replaced them all.
    if steps[:1] and steps[0]["type"] == "Replace":
        steps = [step for step in steps if (step["type"], step.get("pattern")) != ("Split", {"String": " "})]
    if not steps or not all(map(_only_marks_spaces, steps)):
        raise _NoMatchError("this tokenizer's way to split text")
    vocabulary = rules["model"]["vocab"]
    if lacking := [byte for byte in _BYTES if byte not in vocabulary]:
        raise _NoMatchError(f"a tokenizer that falls back on bytes, but lacks {lacking[0]}")
    prefixes = (step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)
    writer.add_add_space_prefix(has_prefix := any(prefixes))
    # llama.cpp's "llama" merges any two pieces that make a token, whether or not the tokenizer lists that.
    for word, pieces in _unmerged_words(rules):
        ignores_merges = rules["model"]["ignore_merges"]
        if ignores_merges or any(left + right in vocabulary for left, right in pairwise(pieces)):
            if ignores_merges or has_prefix or not _merges_within_lines(rules):
                raise _NoMatchError(
                    f"the way that this tokenizer takes {word!r}, which none of its merges makes"
                )
            writer.add_tokenizer_model("gemma4")
            writer.add_token_merges([" ".join(pair) for pair in rules["model"]["merges"]])
            return
    # llama.cpp makes the merge whose result has the highest score, and BPE the one that is listed first.
    merges = reversed(list(enumerate(rules["model"]["merges"])))
    scores = {"".join(pair): -float(rank) for rank, pair in merges}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([scores.get(token, _NEVER_MERGED) for token in tokens])


def _merges_within_lines(rules: dict[str, Any]) -> bool:
    """llama.cpp's "gemma4" follows the list of merges, but only within a line or a run of line breaks."""
    words = map("".join, rules["model"]["merges"])
    return not any("\n" in word and word.strip("\n") for word in words)


def _only_marks_spaces(step: dict[str, Any]) -> bool:
    replaces_spaces = step.get("pattern", {"String": " "}) == {"String": " "}
    return SPACE in step.values() and replaces_spaces and not step.get("split")


def _unmerged_words(rules: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """Yield each ordinary token that the merges do not make of its own text, with the pieces that they do."""
    merging = Tokenizer.from_str(
        json.dumps(rules | {"model": rules["model"] | {"ignore_merges": False}})
    ).model
    special = {*(token["content"] for token in rules["added_tokens"]), *_BYTES}
    for word in rules["model"]["vocab"]:
        if word not in special and len(pieces := merging.tokenize(word)) > 1:
            yield word, [piece.value for piece in pieces]


def _word_that_no_merge_makes(rules: dict[str, Any]) -> str | None:
    """Find a token for which `ignore_merges` matters. It must be one that the splitter leaves whole."""
    splitter, decoder = Tokenizer.from_str(json.dumps(rules)).pre_tokenizer, decoders.ByteLevel()
    for word, _ in _unmerged_words(rules):
        if [piece for piece, _ in splitter.pre_tokenize_str(decoder.decode([word]))] == [word]:
            return word
    return None


def _differences(rules: dict[str, Any]) -> Iterator[str]:
    normalizers, added = _steps(rules["normalizer"]), rules["added_tokens"]
    for step in (*normalizers, *_steps(rules["pre_tokenizer"])):
        if step["type"] == "NFC":
            yield "it does not compose a letter and a separate accent into one character"
        elif step.get("prepend_scheme", "never") != "never":
            after = " and after each special token" if step["prepend_scheme"] == "first" else ""
            yield f"it puts a space before a text that starts with one{after}"
    if any(_UPPER in pattern for pattern in _splits(_steps(rules["pre_tokenizer"]))):
        yield "it splits words at vowel signs and separate accents, and knows the case of ASCII letters alone"
    if stripping := [token["content"] for token in added if token["lstrip"] or token["rstrip"]]:
        yield f"it keeps the spaces beside {stripping[0]!r}"
    spaced = [token["content"] for token in added if token["normalized"]]
    if spaced and any(step["type"] == "Prepend" for step in normalizers):
        yield f"it finds {spaced[0]!r} with no space before it, and puts one after it"


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage is None:
        return []
    steps: list[dict[str, Any]] = stage.get("pretokenizers", stage.get("normalizers", [stage]))
    return steps


def _splits(steps: list[dict[str, Any]]) -> Iterator[str]:
    for step in steps:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            yield from [GPT2] if step["use_regex"] else []
        elif step["type"] == "Digits" and step["individual_digits"]:
            yield SINGLE_DIGITS
        elif (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True)):
            # A line break may stand in a pattern as itself.
            yield step["pattern"].get("Regex", step["type"]).replace("\r", r"\r").replace("\n", r"\n")
        else:
            yield step["type"]


def _token_type(token: str | None, is_special: bool | None, has_bytes: bool) -> Any:
    """`is_special` is `None` for a token of the vocabulary proper."""
    if token is None:
        return gguf.TokenType.UNUSED
    # llama.cpp prints an added token as it is spelled, and so would print Gemma's indents as marks.
    if is_special is not None and (is_special or not (has_bytes and SPACE in token)):
        return gguf.TokenType.CONTROL if is_special else gguf.TokenType.USER_DEFINED
    return (
        gguf.TokenType.BYTE
        if has_bytes and re.fullmatch(r"<0x[0-9A-F]{2}>", token)
        else gguf.TokenType.NORMAL
    )


def _add_special_tokens(writer: Any, tokenizer: Any) -> None:
    for role in ("bos", "unk", "pad"):
        if (number := getattr(tokenizer, f"{role}_token_id")) is not None:
            getattr(writer, f"add_{role}_token_id")(number)
    bare, encoded = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    frames = {
        (bos, eos): [tokenizer.bos_token_id] * bos + bare + [tokenizer.eos_token_id] * eos
        for bos in (False, True)
        for eos in (False, True)
    }
    if (frame := next((key for key, framed in frames.items() if framed == encoded), None)) is None:
        raise _NoMatchError("the tokens that this tokenizer puts around a text")
    writer.add_add_bos_token(frame[0])
    writer.add_add_eos_token(frame[1])
