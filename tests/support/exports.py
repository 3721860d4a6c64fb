"""Small trained tokenizers of each kind that llama.cpp knows, and readers of the export formats."""

import json
import re
import string

import torch
import transformers
from safetensors import safe_open
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

import qplug
import qplug.hf
from qplug.registry import FORMATS, load_plugin
from qplug.run.export_plan import ExportPlanner

TEXT = "The 12345 quick brown foxes don't jump over THE lazy dogs; they're asleep, café or not.\n\n" * 4
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
VOCABULARY = 448
SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}


def _trained(splitter, alphabet, size):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=alphabet, special_tokens=list(SPECIAL.values()), show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


def _rules(tokenizer):
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def tokenizer(kind):
    """`kind` is "sentencepiece", "qwen2", or the regular expression that splits a byte-level one's words."""
    if kind == "sentencepiece":
        vocab, merges = _rules(_trained(pre_tokenizers.Metaspace(), list(string.ascii_letters), 120))
        vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
        return transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)
    words = pre_tokenizers.Split(Regex(LLAMA3_WORDS if kind == "qwen2" else kind), "isolated")
    splitter = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    trained = _trained(splitter, pre_tokenizers.ByteLevel.alphabet(), 310)
    if kind == "qwen2":
        vocab, merges = _rules(trained)
        return transformers.Qwen2Tokenizer(vocab=vocab, merges=merges, pad_token="</s>", **SPECIAL)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=trained, **SPECIAL)


def planned(model, variant, format, companions):
    """The variant that `qplug quantize --export` would make, given calibration data."""
    context = qplug.Context(torch.device("cpu"), model.dtype, calibrated=True)
    return ExportPlanner(load_plugin(FORMATS, format), model, companions, context).plan(variant)[0]


def reloaded(kind, folder):
    """What transformers makes of compressed-tensors, with `qplug.hf` imported."""
    loaded, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return loaded


def stored_modules(folder):
    """The names of the modules whose tensors a checkpoint has, the experts' aside."""
    with safe_open(folder / "model.safetensors", "pt") as file:
        keys = [key for key in list(file.keys()) if not re.search(r"experts|(in|out)put_linear", key)]
    return {key.rpartition(".")[0] for key in keys}


def decoded_copy(model):
    """The float model that has the compressed one's weights, smoothing undone."""
    copy = type(model)(model.config).eval()
    for name, parameter in copy.named_parameters():
        owner, _, role = name.rpartition(".")
        parameter.data = torch.as_tensor(getattr(model.get_submodule(owner), role)).float().clone()
    return copy
