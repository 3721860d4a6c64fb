"""Tensors that a model's checkpoint has and its class has no place for, such as heads that draft tokens.

transformers passes over many of them without a word, but servers read them, so they go with the model.
"""

from __future__ import annotations

import dis
import inspect
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qplug.checkpoint.libraries import library_of, skeleton_of
from qplug.checkpoint.library_form import METHOD
from qplug.checkpoint.plain_attributes import collect_attributes
from qplug.checkpoint.state import owner_of
from qplug.checkpoint.tensor_files import map_tensors
from qplug.errors import CheckpointError
from qplug.inputs.components import Components
from qplug.json_format import read_json
from qplug.layers.label import compressed_layers

ROLE = "unused_tensors"
STEM = "qplug-unused"
_ATTRIBUTE = "_qplug_unused"  # Pickled models hold this name.
_LIBRARIES = ("transformers", "diffusers")
# Older releases stored these constants, which every reader now computes. GPT-2's masks take 50 MB.
_CONSTANTS = re.compile(r"(inv_freq|position_ids|position_index|masked_bias|(attn|attention)\.bias)$")


class _Mapped(dict[str, Tensor]):
    """Copies of a model share these, so that they stay in their files."""

    def __deepcopy__(self, memo: object) -> _Mapped:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({name: tensor.clone() for name, tensor in self.items()},)


def unused_tensors(model: Any) -> Mapping[str, Tensor]:
    """Find the tensors, by the checkpoint's names. They are mapped from their files, and take no memory."""
    if _ATTRIBUTE in vars(model):
        kept: Mapping[str, Tensor] = vars(model)[_ATTRIBUTE]
        return kept
    # Only `from_pretrained` sets this attribute. A model that was built from a configuration has no source.
    if library_of(model) != "transformers" or "_weight_conversions" not in vars(model):
        return {}
    if folder := source_folder(model):
        return _read_source(folder, model)
    if (name := model.config.name_or_path) and model._keys_to_ignore_on_load_unexpected:
        warnings.warn(
            f"{name} is not at hand, so any of its tensors that {type(model).__name__} does not load are "
            "left out; set model.config.name_or_path to its folder to keep them",
            stacklevel=2,
        )
    return {}


def added_tensors(model: Any) -> dict[str, Tensor]:
    """Find the tensors outside `state_dict()` that a reader would not make again, and bring them to the CPU.

    They are in plain attributes and non-persistent buffers. Those that a library's class declares are
    computed from the configuration, or are caches.
    """
    if isinstance(model, Components):
        return {f"{part}.{name}": each for part in model for name, each in added_tensors(model[part]).items()}
    persistent, compressed = model.state_dict().keys(), {name for name, _, _ in compressed_layers(model)}
    buffers = {
        name: buffer
        for name, buffer in model.named_buffers()
        if name not in persistent and owner_of(name, compressed) is None
    }
    found = {name: each for name, each in (collect_attributes(model) | buffers).items() if each.numel()}
    if found and library_of(model):
        modules = dict(skeleton_of(model).named_modules(remove_duplicate=False))
        found = {name: each for name, each in found.items() if not _is_declared(name, modules)}
    return {name: each.detach().cpu() for name, each in found.items()}


def _is_declared(name: str, modules: Mapping[str, nn.Module]) -> bool:
    """Return whether the library's own code sets the attribute, when it builds the module or in a call."""
    owner = owner_of(name, modules) or ""
    attribute = name.removeprefix(owner).lstrip(".").partition(".")[0]
    kinds = [each for each in type(modules[owner]).__mro__ if each.__module__.startswith(_LIBRARIES)]
    methods = (
        inspect.unwrap(each) for kind in kinds for each in vars(kind).values() if inspect.isfunction(each)
    )
    is_set_in_call = any(
        step.opname == "STORE_ATTR" and step.argval == attribute
        for method in methods
        for step in dis.get_instructions(method)
    )
    is_librarys = type(modules[owner]).__module__.startswith((*_LIBRARIES, "torch."))
    return is_set_in_call or (is_librarys and hasattr(modules[owner], attribute))


def is_constant(name: str) -> bool:
    return _CONSTANTS.search(name) is not None


def map_saved(files: Iterable[Path]) -> dict[str, Tensor]:
    """Map those among the files of a save."""
    return map_tensors(path for path in files if path.match(f"{STEM}*.safetensors"))


def keep(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Give a loaded model those of its save, which it then has even if that folder is replaced."""
    vars(model)[_ATTRIBUTE] = _Mapped(tensors)


def source_name(model: Any) -> str:
    """Give the folder or the hub's name that a library's model or pipeline was loaded by, or none."""
    config = getattr(model, "config", None)
    return str(getattr(config, "name_or_path", None) or getattr(config, "_name_or_path", None) or "")


def source_folder(model: Any) -> Path | None:
    """Find the folder that a model or a pipeline came from, which may be in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    name, config = source_name(model), getattr(model, "config_name", "config.json")
    if not name or Path(name).is_dir():
        return Path(name) if name else None
    try:
        cached = try_to_load_from_cache(name, config, revision=getattr(model.config, "_commit_hash", None))
    except HFValidationError:
        cached = None
    return Path(cached).parent if isinstance(cached, str) else None


def _read_source(folder: Path, model: Any) -> dict[str, Tensor]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    fields = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    quantization = fields.get("quantization_config") or {}
    if quantization.get("quant_method") == METHOD:
        files = [folder / name for name in quantization.get("files", ()) if name.startswith(STEM)]
        if absent := [path.name for path in files if not path.exists()]:
            raise CheckpointError(
                f"from_pretrained did not fetch {absent[0]} of {model.config.name_or_path}, so its tensors "
                "would be lost; load the model with qplug.load"
            )
        return map_saved(files)
    tensors = _source_tensors(folder) if fields else {}
    if not tensors or (skeleton := _source_skeleton(folder, fields, model)) is None:
        return {}
    places = skeleton.state_dict() | dict(skeleton.named_buffers(remove_duplicate=False))
    conversions = get_model_conversion_mapping(skeleton)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    silent = skeleton._keys_to_ignore_on_load_unexpected or ()

    def is_unused(key: str) -> bool:
        if key in places or _CONSTANTS.search(key):
            return False
        name, _ = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, places)
        # Another tool's codes and scales have no place in a float model either, but were read.
        return name not in places and (not quantization or any(re.search(each, name) for each in silent))

    return {key: tensor for key, tensor in tensors.items() if is_unused(key)}


def _source_tensors(folder: Path) -> dict[str, Tensor]:
    """Map the files that transformers would choose."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            paths = [folder / name]
        elif (index := folder / f"{name}.index.json").is_file():
            paths = [folder / each for each in dict.fromkeys(read_json(index)["weight_map"].values())]
        else:
            continue
        if name.endswith(".safetensors"):
            return map_tensors(paths)
        from transformers.modeling_utils import load_state_dict

        return {key: tensor for path in paths for key, tensor in load_state_dict(str(path)).items()}
    return {}


def _source_skeleton(folder: Path, fields: Mapping[str, Any], model: Any) -> Any:
    """Build the checkpoint's own class, so that a part which the user chose to leave out stays out."""
    import transformers

    name = (fields.get("architectures") or [type(model).__name__])[0]
    kind = getattr(model, "own_class", type(model))
    if name != kind.__name__:
        kind = getattr(transformers, name, kind)
    if getattr(kind.config_class, "model_type", None) != fields.get("model_type"):
        return None
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return kind._from_config(kind.config_class.from_pretrained(folder), attn_implementation="eager")
