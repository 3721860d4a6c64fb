"""Finds the GGUF file of a model, and reads what its header says."""

from __future__ import annotations

from pathlib import Path

import qplug

_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
}


def model_file(path: Path) -> Path:
    """Return the file that llama.cpp is given: a folder's one model, and of a split one its first part."""
    files = [each for each in path.rglob("*.gguf") if "mmproj" not in each.name] if path.is_dir() else [path]
    models = sorted({each.with_name(qplug.first_part(each.name)) for each in files})
    if len(models) != 1:
        raise qplug.UsageError(f"{path} holds {len(models)} models in GGUF; name one file")
    return models[0]


def facts_of(file: Path) -> qplug.ModelFacts:
    from gguf import GGUFReader

    try:
        fields = GGUFReader(file).fields
        architecture, tokens = (
            fields[key].contents() for key in ("general.architecture", "tokenizer.ggml.tokens")
        )
    except (ValueError, KeyError, IndexError, OSError) as error:
        raise qplug.UsageError(f"{file.name} is no whole language model in GGUF; fetch it again") from error

    def size(key: str) -> object:
        field = fields.get(f"{architecture}.{key}")
        return field and field.contents()

    sizes = {name: each for name, key in _SIZES.items() if isinstance(each := size(key), int)}
    # llama.cpp counts the blocks that draft tokens, and its architectures with experts differ on that width.
    if isinstance(drafting := size("nextn_predict_layers"), int):
        sizes["num_hidden_layers"] -= drafting
    if sizes.get("num_experts"):
        sizes.pop("intermediate_size", None)
    return qplug.ModelFacts({"vocab_size": len(tokens), **sizes}, dict(enumerate(tokens)))
