"""llama.cpp must split text, sample and stop as transformers does."""

import contextlib
import json
import re
import warnings

import exports
import pytest
import tokenizers
import transformers
from language_models import language_model
from llama_cpp_programs import llama_cpp, needs_llama_cpp, their_tokens
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

import qplug

gguf = pytest.importorskip("gguf")
QWEN2_WORDS = exports.LLAMA3_WORDS.replace("{1,3}", "")


@pytest.fixture(scope="module")
def compressed():
    model = language_model("llama", vocab_size=exports.VOCABULARY, num_hidden_layers=1)
    qplug.quantize(model, "int4")
    return model


@pytest.fixture
def export(compressed, tmp_path):
    def write(tokenizer=None, **generation):
        compressed.generation_config = transformers.GenerationConfig(**generation)
        companions = {"tokenizer": tokenizer or exports.tokenizer(exports.LLAMA3_WORDS)}
        return qplug.export(compressed, tmp_path / "model.gguf", "gguf", companions=companions)

    return write


def edited(kind, edit, **special):
    rules = json.loads(exports.tokenizer(kind).backend_tokenizer.to_str())
    edit(rules)
    built = tokenizers.Tokenizer.from_str(json.dumps(rules))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=built, **exports.SPECIAL | special)


def with_word(word, ignore_merges):
    def edit(rules):
        rules["model"]["vocab"][word] = len(rules["model"]["vocab"])
        rules["model"]["ignore_merges"] = ignore_merges

    return edit


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {}),
        ({"do_sample": False}, {"temp": 0}),
        ({"do_sample": True, "top_p": 0.5}, {"temp": 1, "top_k": 50, "top_p": 0.5, "min_p": 0}),
        ({"repetition_penalty": 1.5}, {"penalty_repeat": 1.5, "penalty_last_n": 2048}),
    ],
)
def test_the_file_has_the_settings_that_transformers_would_use(export, settings, expected):
    fields = gguf.GGUFReader(export(**settings)).fields
    kept = {name.rpartition(".")[2]: each.contents() for name, each in fields.items() if ".sampling." in name}
    kept.pop("sequence", None)
    assert kept == expected


@needs_llama_cpp
def test_llama_cpp_samples_with_the_models_settings_in_transformers_order(export):
    path = export(do_sample=True, temperature=0.25, top_k=7, top_p=0.5, repetition_penalty=1.5)
    log = llama_cpp(
        "completion", "-m", path, "-p", "the", "-n", 20, "-t", 1, "-no-cnv", until="-> dist"
    ).stderr
    for setting in ("temp = 0.250", "top_k = 7", "top_p = 0.500", "min_p = 0.000", "repeat_penalty = 1.500"):
        assert setting in log
    assert re.search(r"penalties.*-> temp.*-> top-k -> top-p", log)


@needs_llama_cpp
def test_llama_cpp_stops_at_every_end_token(export):
    from qplug_export.gguf.generation import KNOWN_ENDINGS

    tokenizer, endings = exports.tokenizer(exports.LLAMA3_WORDS), [*KNOWN_ENDINGS, *"①②③④⑤"]
    tokenizer.add_tokens([*endings, "⑥"], special_tokens=True)
    with pytest.raises(qplug.UsageError, match="stop at 6 of this model's 7 end tokens"):
        export(tokenizer, eos_token_id=tokenizer.convert_tokens_to_ids([*endings, "⑥"]))
    path = export(tokenizer, eos_token_id=tokenizer.convert_tokens_to_ids(endings))
    log = llama_cpp("tokenize", "-m", path, "-p", "the").stderr
    assert sorted(re.findall(r"EOG token += \d+ '(.*)'", log)) == sorted(["</s>", *endings])


def test_the_end_token_may_come_from_the_model_alone(export):
    tokenizer = edited(exports.LLAMA3_WORDS, dict, eos_token=None)
    with pytest.raises(qplug.UsageError, match="no end token"):
        export(tokenizer)
    fields = gguf.GGUFReader(export(tokenizer, eos_token_id=0)).fields
    assert fields["tokenizer.ggml.eos_token_id"].contents() == 0


@needs_llama_cpp
@pytest.mark.parametrize("ignore_merges", [False, True])
def test_a_word_that_no_merge_makes_is_taken_as_the_tokenizer_takes_it(export, tmp_path, ignore_merges):
    tokenizer = edited(exports.LLAMA3_WORDS, with_word("harbour", ignore_merges))
    (text := tmp_path / "text.txt").write_text("harbour of the</s>town")
    with warnings.catch_warnings(action="error", category=UserWarning):
        path = export(tokenizer)
    assert their_tokens(path, text) == tokenizer.encode(text.read_text())


def framed_twice(rules):
    start = [{"SpecialToken": {"id": "<s>", "type_id": 0}}] * 2
    text = [{"Sequence": {"id": "A", "type_id": 0}}]
    special = {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}
    rules["post_processor"] = {
        "type": "TemplateProcessing", "single": start + text, "pair": text, "special_tokens": special,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("kind", "edit", "message"),
    [
        (QWEN2_WORDS, with_word("harbour", True), "takes 'harbour', which none of its merges makes"),
        ("sentencepiece", with_word("zq", False), "takes 'zq'"),
        ("sentencepiece", lambda rules: rules["model"]["vocab"].pop("<0xFF>"), "lacks <0xFF>"),
        (QWEN2_WORDS, lambda rules: rules["model"].update(dropout=0.5), "dropout"),
        (
            QWEN2_WORDS,
            lambda rules: rules["pre_tokenizer"]["pretokenizers"][0].update(behavior="Removed"),
            "split",
        ),
        (QWEN2_WORDS, lambda rules: rules["added_tokens"][0].update(single_word=True), "as a whole word"),
        (QWEN2_WORDS, framed_twice, "puts around a text"),
    ],
)
def test_a_tokenizer_that_would_split_ordinary_text_otherwise_is_refused(export, kind, edit, message):
    with pytest.raises(qplug.UsageError, match=message):
        export(edited(kind, edit))


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("sentencepiece", {}, "a space .* after each special token"),
        ("qwen2", {}, "a separate accent"),
        (QWEN2_WORDS, {"lstrip": True}, "keeps the spaces beside '<gap>'"),
        (QWEN2_WORDS, {"rstrip": True}, "keeps the spaces beside '<gap>'"),
    ],
)
def test_differences_that_no_file_can_mend_are_named(export, kind, flags, message):
    tokenizer = exports.tokenizer(kind)
    tokenizer.add_tokens([tokenizers.AddedToken("<gap>", **flags)])
    with pytest.warns(UserWarning, match=f"llama.cpp gives other tokens.*{message}"):
        export(tokenizer)


def split_by(*patterns):
    def edit(rules):
        first, last = rules["pre_tokenizer"]["pretokenizers"]
        splits = [first | {"pattern": {"Regex": pattern}} for pattern in patterns]
        rules["pre_tokenizer"]["pretokenizers"] = [*splits, last]

    return edit


MIXED_TEXT = "THEY'RE iPhones, don't/ x\n/y (print)\tहिन्दी 漢字かなabc 1234567 €5!\r\n\n  the   end  "
DEEPSEEK_WORDS = (
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)
HARMONY_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "patterns"),
    [
        ("qwen35", [PRETOKENIZE_REGEX]),
        ("gpt-4o", [HARMONY_WORDS]),
        ("deepseek-v3", [r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", DEEPSEEK_WORDS]),
    ],
)
def test_each_familys_words_are_split_as_its_tokenizer_splits_them(export, tmp_path, name, patterns):
    # Merges that were learnt across all of the text's boundaries show where a splitter puts one.
    learner = tokenizers.ByteLevelBPETokenizer()
    learner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    special = list(exports.SPECIAL.values())
    learner.train_from_iterator(
        [MIXED_TEXT], 340, min_frequency=1, special_tokens=special, show_progress=False
    )

    def edit(rules):
        split_by(*patterns)(rules)
        rules["model"] = json.loads(learner.to_str())["model"]

    tokenizer = edited(exports.LLAMA3_WORDS, edit)
    content = MIXED_TEXT.replace("हिन्दी", "") if name == "gpt-4o" else MIXED_TEXT
    (text := tmp_path / "text.txt").write_bytes(content.encode())
    with pytest.warns(match="vowel signs") if name == "gpt-4o" else contextlib.nullcontext():
        path = export(tokenizer)
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.pre"].contents() == name
    assert their_tokens(path, text) == tokenizer.encode(content)


@needs_llama_cpp
@pytest.mark.parametrize(("unmerged", "kind"), [([], "llama"), (["zq"], "gemma4")])
def test_gemmas_tokenizer_gives_the_same_tokens_and_text(export, tmp_path, unmerged, kind):
    rules = json.loads(exports.tokenizer("sentencepiece").backend_tokenizer.to_str())["model"]
    merges = [tuple(pair) for pair in rules["merges"] if "\n" not in "".join(pair)] + [
        ("▁", "▁"),
        ("\n", "\n"),
    ]
    words = [*(word for word in rules["vocab"] if "\n" not in word), "▁▁", "\n", "\n\n", *unmerged]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = transformers.GemmaTokenizer(vocabulary, merges, add_bos_token=True, **exports.SPECIAL)
    tokenizer.add_tokens(
        [tokenizers.AddedToken(each, normalized=False) for each in ("▁▁", "\n\n", "<table>")]
    )
    # Gemma 3's text models have no row for the last of their tokenizer's tokens.
    tokenizer.add_tokens([f"<{number}>" for number in range(len(tokenizer), exports.VOCABULARY + 1)], True)
    content = " the  lazy\n\n    fox zq<table>the</s> dogs ☃\nend"
    (text := tmp_path / "text.txt").write_text(content, encoding="utf-8")
    path = export(tokenizer)
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.model"].contents() == kind
    assert their_tokens(path, text) == tokenizer.encode(content)
    assert "▁" not in llama_cpp("tokenize", "-m", path, "-f", text, "--no-escape").stdout
