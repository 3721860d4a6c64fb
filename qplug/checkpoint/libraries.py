"""Saves and rebuilds what transformers and diffusers own: architectures, tokenizers and pipelines.

Nothing here imports a module that a file names. A class is looked up among the library's own exports.
"""

from __future__ import annotations

import copy
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from qplug.checkpoint import sentence_files
from qplug.checkpoint.library_form import SavedConfig
from qplug.checkpoint.manifest import ModelEntry
from qplug.checkpoint.tensor_files import Layout
from qplug.errors import CheckpointError, suggest
from qplug.inputs.components import Components

ROLES = ("tokenizer", "processor", "pipeline", sentence_files.ROLE)
_CONFIG, _GENERATION_CONFIG = CONFIGS = ("config.json", "generation_config.json")
# transformers would fetch and run a kernel from the hub for other values.
_ATTENTION = ("eager", "sdpa")


def library_of(model: nn.Module) -> str | None:
    """The library whose `from_pretrained` the model's class has."""
    if _derives_from(model, "transformers.modeling_utils", "PreTrainedModel"):
        return "transformers"
    is_diffusers = _derives_from(model, "diffusers.models.modeling_utils", "ModelMixin")
    return "diffusers" if is_diffusers and hasattr(model, "save_config") else None


def weights_stem(model: nn.Module) -> str:
    """How the names of the model's tensor files begin."""
    return "diffusion_pytorch_model" if library_of(model) == "diffusers" else "model"


def ties_unknown_to_library(model: nn.Module, ties: Mapping[str, str]) -> list[str]:
    """The further names of shared tensors for which `from_pretrained` needs a copy."""
    if library_of(model) is None:
        return []
    known = getattr(model, "all_tied_weights_keys", {})
    return [name for name, first in ties.items() if known.get(name, name) != known.get(first, first)]


def write_model_config(folder: Path, model: nn.Module, pipeline: Any) -> ModelEntry:
    subfolder = "." if pipeline is None else _component_name(pipeline, model)
    (folder / subfolder).mkdir(exist_ok=True)
    architecture = type(model).__name__
    library, attention = library_of(model), None
    subject: Any = model
    if library == "transformers":
        config = copy.deepcopy(subject.config)
        config.architectures, config.dtype = [architecture], subject.dtype
        # It would name the source's file of weights.
        vars(config).pop("transformers_weights", None)
        _write_own_code(folder / subfolder, subject, config)
        config.to_json_file(folder / subfolder / _CONFIG)
        if getattr(subject, "generation_config", None) is not None:
            subject.generation_config.to_json_file(folder / subfolder / _GENERATION_CONFIG)
        attention = _attention_of(model)
    elif library == "diffusers":
        subject.save_config(folder / subfolder)
    if library and getattr(sys.modules[library], architecture, None) is not getattr(
        model, "own_class", type(model)
    ):
        library = None
    return ModelEntry(library, architecture, subfolder, attention)


def _attention_of(model: Any) -> str | None:
    """Loading gives it to every part, so a model whose parts differ is left to the library's choice."""
    parts: list[Any] = [part for part in model.modules() if library_of(part) == "transformers"]
    first, *others = {part.config._attn_implementation for part in parts}
    return str(first) if first in _ATTENTION and not others else None


def _write_own_code(folder: Path, model: Any, config: Any) -> None:
    """Copy a model's own Python files, for `from_pretrained`. `qplug.load` never runs them."""
    from transformers.dynamic_module_utils import custom_object_save

    for part in (model, config):
        if part._auto_class is not None:
            custom_object_save(part, folder, config=config)


def declare_layers(folder: Path, saved: SavedConfig) -> None:
    """Add the `quantization_config` to the folder's `config.json`."""
    config = json.loads((folder / _CONFIG).read_bytes()) | {"quantization_config": saved.to_dict()}
    (folder / _CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def build_skeleton(folder: Path, entry: ModelEntry) -> nn.Module:
    """The float model with its parameters on the meta device."""
    if entry.library not in ("transformers", "diffusers"):
        raise CheckpointError(
            f"{folder} holds a {entry.architecture}, which qplug cannot build; "
            "make one (on the meta device, if you like) and call qplug.load(folder, model=skeleton)"
        )
    kind = model_class(entry)
    configs = folder / entry.config_folder
    if entry.library == "diffusers":
        with _hollow():
            model = kind.from_config(kind.load_config(configs))
    else:
        model = transformers_skeleton(kind, kind.config_class.from_pretrained(configs), entry.attention)
    if (configs / _GENERATION_CONFIG).exists():
        from transformers import GenerationConfig

        model.generation_config = GenerationConfig.from_pretrained(configs)
    return cast(nn.Module, model)


def skeleton_of(model: Any) -> Any:
    """Build the float model of the same class and configuration on the meta device."""
    if isinstance(model, Components):
        return Components({name: skeleton_of(part) for name, part in model.items()})
    kind: Any = getattr(model, "own_class", type(model))
    # The configuration of a diffusers model is a dictionary.
    build = kind.from_config if isinstance(model.config, Mapping) else kind
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return build(copy.deepcopy(model.config))


def transformers_skeleton(kind: Any, config: Any, attention: str | None = None) -> Any:
    """The implementations that the configuration names are passed over, since they may be code on the hub."""
    attention = attention if attention in _ATTENTION else None
    with _hollow():
        return kind._from_config(config, attn_implementation=attention, experts_implementation=None)


def diffusers_skeleton(config: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """Its parameters have the dtypes that `from_pretrained` would give them, so some may stay FP32."""
    kind = model_class(ModelEntry("diffusers", str(config.get("_class_name")), ".", None))
    with _hollow():
        model = kind.from_config(dict(config))
    for name, parameter in model.named_parameters():
        if not set(name.split(".")).intersection(kind._keep_in_fp32_modules or ()):
            parameter.data = parameter.data.to(dtype)
    return model


def diffusers_config(model: Any) -> dict[str, Any]:
    """A model that was built by its constructor does not name its class."""
    return {**model.config, "_class_name": getattr(model, "own_class", type(model)).__name__}


@contextmanager
def _hollow() -> Iterator[None]:
    from accelerate import init_empty_weights

    # Buffers and plain tensors stay real: they are small, and a model may compute with them as it is built.
    with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
        yield


def write_companions(folder: Path, model: nn.Module, companions: Mapping[str, Any], layout: Layout) -> None:
    # A processor goes after the tokenizer: both write a chat template, and its own also places images.
    for role, companion in sorted(companions.items(), key=lambda item: item[0] == "processor"):
        if role not in ROLES:
            raise CheckpointError(f"a companion cannot have the role {role!r}; {suggest(role, ROLES)}")
        if role == sentence_files.ROLE:
            sentence_files.write(folder, companion)
        elif role == "pipeline":
            companion.save_config(folder)
            for name, component in companion.components.items():
                if component is not None and _uncompiled(component) is not model:
                    _write_pretrained(folder / name, name, component, **_layout_options(component, layout))
        else:
            _write_pretrained(folder, role, companion)


def read_companion(folder: Path, role: str, model: nn.Module, entry: ModelEntry, variant: str | None) -> Any:
    if role == "pipeline":
        return _read_pipeline(folder, model, entry.config_folder, variant)
    if role == sentence_files.ROLE:
        return folder.resolve()
    import transformers

    loader = transformers.AutoTokenizer if role == "tokenizer" else transformers.AutoProcessor
    return loader.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def _derives_from(model: nn.Module, module: str, name: str) -> bool:
    """Imports nothing: a model cannot derive from a class of a module that was never imported."""
    return module in sys.modules and isinstance(model, getattr(sys.modules[module], name))


def model_class(entry: ModelEntry) -> Any:
    if entry.library == "transformers":
        import transformers as library

        base = library.PreTrainedModel
    else:
        import diffusers as library

        base = library.ModelMixin
    kind = getattr(library, entry.architecture, None)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise CheckpointError(
            f"{entry.library} {library.__version__} has no model {entry.architecture!r}; upgrade it"
        )
    return kind


def _component_name(pipeline: Any, model: nn.Module) -> str:
    components: Mapping[str, Any] = getattr(pipeline, "components", {})
    for name, component in components.items():
        if _uncompiled(component) is model:
            return name
    raise CheckpointError("the model is not a component of the pipeline that is to be saved with it")


def _uncompiled(component: Any) -> Any:
    return getattr(component, "_orig_mod", component)


def _layout_options(component: Any, layout: Layout) -> dict[str, Any]:
    options = {"variant": layout.variant, "max_shard_size": layout.file_bytes}
    return {name: value for name, value in options.items() if value and isinstance(component, nn.Module)}


def _write_pretrained(folder: Path, name: str, companion: Any, **options: Any) -> None:
    if not hasattr(companion, "save_pretrained"):
        raise CheckpointError(f"the {name} has no save_pretrained(), so it cannot be saved with the model")
    companion.save_pretrained(folder, **options)


def _read_pipeline(folder: Path, model: nn.Module, component: str, variant: str | None) -> Any:
    import diffusers

    index = json.loads((folder / "model_index.json").read_bytes())
    # diffusers imports whichever library the index names.
    for name, value in index.items():
        library = value[0] if isinstance(value, list) and value and name != component else None
        is_foreign = isinstance(library, str) and library not in ("diffusers", "transformers")
        if is_foreign and not hasattr(diffusers.pipelines, str(library)):
            raise CheckpointError(f"the pipeline's {name} needs code from {library!r}, which is not run")
    kind = getattr(diffusers, str(index.get("_class_name")), None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.DiffusionPipeline)):
        raise CheckpointError(f"diffusers has no pipeline {index.get('_class_name')!r}; upgrade it")
    subject: Any = model
    pipeline = kind.from_pretrained(  # type: ignore[attr-defined]
        folder,
        **{component: model},
        dtype=subject.dtype,
        variant=variant,
        use_safetensors=True,
        local_files_only=True,
    )
    return pipeline.to(subject.device)
