"""Finds the models that `--against` names, and refuses one that is no form of the original."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from qplug.checkpoint.reading.finding import find_stored
from qplug.errors import CheckpointError, UsageError, explained
from qplug.file_names import HUB_NAME, first_part, parts_of, parts_pattern
from qplug.records import Workload
from qplug.registry import RUNTIMES, Plugin, load_plugin, load_plugins
from qplug.runtime import TORCH, ModelFacts

TORCH_SUFFIXES = (".safetensors", ".gguf", ".bin")

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "num_experts", "num_local_experts", "moe_intermediate_size", "num_labels"),
)
_COMPANIONS = ("*.json", "*.txt", "*.model", "*.jinja")


def runtimes_for(
    name: str, ref: str, runtimes: Sequence[str], workload: Workload, trusted: bool
) -> tuple[str, ...]:
    """Name those of `runtimes` that run a model. Raises `UsageError` if none does, or it is another model.

    The user typed it as `name`, and this machine finds it as `ref`.
    """
    try:
        names = _file_names(ref)
        fitting = _able(runtimes, names)
        if not fitting:
            raise UsageError(_unrunnable(names))
        ours = _facts_of(getattr(workload.model, "config", None), workload.companions.get("tokenizer"))
        for runtime in fitting:
            for theirs in _stated_facts(fetch(ref, _suffixes_of(runtime)), runtime, trusted):
                _require_same(theirs, ours)
    except (CheckpointError, UsageError) as error:
        raise UsageError(f"--against {name}: {error}") from error
    return fitting


def _suffixes_of(runtime: str) -> tuple[str, ...]:
    if runtime == TORCH:
        return TORCH_SUFFIXES
    suffix: str = load_plugin(RUNTIMES, runtime).hook.qplug_describe_runtime().suffix
    return (suffix,) if suffix else ()


def fetch(ref: str, suffixes: Sequence[str]) -> Path:
    """Return the file or folder on this machine. Of a repository, only the files that are needed come."""
    if (hub := _on_hub(ref)) is None:
        return Path(ref).expanduser()
    from huggingface_hub import snapshot_download

    names = [name for name in _file_names(ref) if name.endswith(tuple(suffixes))]
    # A repository of GGUF files has one for each width, and may take a terabyte.
    models = sorted({first_part(name) for name in names if "mmproj" not in name})
    if not hub["file"] and len(models) > 1 and all(name.endswith(".gguf") for name in models):
        raise UsageError(f"it holds {len(models)} models; name one, such as {ref}/{models[0]}")
    suffix = next(each for each in suffixes if any(name.endswith(each) for name in names))
    weights = f"{parts_pattern(hub['file'])}*" if hub["file"] else f"*{suffix}*"
    with explained("the hub did not give it"):
        folder = snapshot_download(hub["repository"], allow_patterns=[weights, *_COMPANIONS])
    return Path(folder, hub["file"] or "")


def stored_files(path: Path, suffixes: Sequence[str]) -> list[Path]:
    """List a model's weights: a folder's files with the first suffix that it has, or a file's parts."""
    if path.is_file():
        return parts_of(path)
    found = (sorted(path.rglob(f"*{suffix}")) for suffix in suffixes)
    return next(filter(None, found), [])


def _on_hub(ref: str) -> re.Match[str] | None:
    """A name whose folder exists is a slip in a path, and is not sent to the hub."""
    path = Path(ref).expanduser()
    match = HUB_NAME.fullmatch(ref)
    return (
        None
        if match is None or path.exists() or (path.suffix in TORCH_SUFFIXES and path.parent.exists())
        else match
    )


def _file_names(ref: str) -> list[str]:
    if hub := _on_hub(ref):
        from huggingface_hub import list_repo_files

        with explained("there is no such file or folder, and the hub did not give it"):
            names = [name for name in list_repo_files(hub["repository"]) if hub["file"] in (None, name)]
        if not names:
            raise UsageError(f"{hub['repository']} has no file {hub['file']}")
        return names
    path = Path(ref).expanduser()
    if not path.exists():
        raise UsageError("there is no such file or folder")
    return [each.name for each in path.rglob("*")] if path.is_dir() else [path.name]


def _able(runtimes: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    suffixes = {runtime: _suffixes_of(runtime) for runtime in runtimes}
    return tuple(runtime for runtime in runtimes if any(name.endswith(suffixes[runtime]) for name in names))


def _unrunnable(names: Sequence[str]) -> str:
    installed = (TORCH, *(each.name for each in load_plugins(RUNTIMES) if isinstance(each, Plugin)))
    if able := _able(installed, names):
        return f"it runs in {' or '.join(able)}; add that to --runtime"
    known = dict.fromkeys(suffix for each in installed for suffix in _suffixes_of(each))
    return f"it holds no weights that a runtime reads, as files that end in {', '.join(known)}"


def _stated_facts(path: Path, runtime: str, trusted: bool) -> Iterator[ModelFacts]:
    """Yield what the runtime reads in the weights' own file, and what the files beside it say."""
    own = ModelFacts()
    if runtime != TORCH:
        own = load_plugin(RUNTIMES, runtime).hook.qplug_inspect_model(path=path) or own
    elif (stored := find_stored(path)) and stored.companions:
        own = _facts_of(stored.config, stored.companions().get("tokenizer"))
    yield own
    # A file with its own tokenizer is a whole model, which may lie beside any other.
    if not (own.tokens and path.is_file()) and ((folder := _folder_of(path)) / "config.json").is_file():
        from transformers import AutoConfig, AutoTokenizer

        options = {"trust_remote_code": trusted}
        with explained(f"the configuration or the tokenizer in {folder} cannot be read"):
            config = AutoConfig.from_pretrained(folder, **options)
            tokenizer = (
                AutoTokenizer.from_pretrained(folder, **options) if any(folder.glob("tokenizer*")) else None
            )
        yield _facts_of(config, tokenizer)


def _folder_of(path: Path) -> Path:
    """Return the model's folder. A file may be in a subfolder for its format, as onnx/model.onnx is."""
    if path.is_dir():
        return path
    return path.parents[1] if f".{path.parent.name}" == path.suffix else path.parent


def _facts_of(config: Any, tokenizer: Any) -> ModelFacts:
    """Added tokens are left out, since converters spell them in their own ways."""
    text = config.get_text_config() if hasattr(config, "get_text_config") else None
    sizes = {name: size for name in _SIZES if isinstance(size := getattr(text, name, None), int)}
    vocabulary: Mapping[str, int] = tokenizer.get_vocab() if tokenizer else {}
    added = tokenizer.get_added_vocab() if tokenizer else {}
    return ModelFacts(sizes, {index: token for token, index in vocabulary.items() if token not in added})


def _require_same(theirs: ModelFacts, ours: ModelFacts) -> None:
    fix = "name a compressed form of the same model"
    for name in (name for name in ours.sizes if name in theirs.sizes):
        if theirs.sizes[name] != ours.sizes[name]:
            kind = "vocabulary" if name == "vocab_size" else "shape"
            raise UsageError(
                f"it has another {kind}: {name} is {theirs.sizes[name]}, "
                f"and --model's is {ours.sizes[name]}; {fix}"
            )
    for index in sorted(theirs.tokens.keys() & ours.tokens.keys()):
        if theirs.tokens[index] != ours.tokens[index]:
            raise UsageError(
                f"it has another vocabulary: token {index} is {theirs.tokens[index]!r}, "
                f"and --model's is {ours.tokens[index]!r}; {fix}"
            )
