"""One description for each architecture, in a module that has the name of transformers' own folder."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

import qplug
from qplug_export.gguf.description import Architecture, Header


@functools.cache
def architectures() -> dict[str, type[Architecture]]:
    """Give the description of each of transformers' classes that has one."""
    modules = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
    members = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return {name: each for each in members if issubclass(each, Architecture) for name in each.classes}


def architecture_in(
    metadata: Mapping[str, Any], names: Collection[str], rope_freqs: Tensor | None = None
) -> Architecture:
    """Describe a file, given all its keys, its tensors' names and its "rope_freqs.weight".

    The result's `config` is that of the class `classes[0]`. Raises `UsageError` for an unknown architecture,
    and `KeyError` for a key that the file lacks.
    """
    import transformers

    name = metadata["general.architecture"]
    own = {key.removeprefix(f"{name}."): value for key, value in metadata.items()}
    if "tokenizer.ggml.tokens" in metadata:
        own.setdefault("vocab_size", len(metadata["tokenizer.ggml.tokens"]))
    own.setdefault("attention.head_count_kv", own.get("attention.head_count"))
    header, known = Header(own, names, rope_freqs), architectures().values()
    if (kind := next((each for each in known if each.reads(name, header)), None)) is None:
        listed = ", ".join(sorted({each.name for each in known}))
        raise qplug.UsageError(f"qplug reads the GGUF architectures {listed}, and not this {name!r}")
    tokens = {f"{role}_token_id": metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos")}
    settings = kind.settings(header) | tokens | {"architectures": [kind.classes[0]]}
    return kind(getattr(transformers, kind.classes[0]).config_class(**settings))
