"""Sends `save_pretrained` and `from_pretrained` through the writer and the checks of `qplug.save` and `load`.

The classes are wrapped and no model is marked, since a user may compress a part and then save the whole.
"""

from __future__ import annotations

import functools
import inspect
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from qplug.checkpoint import unused_tensors
from qplug.checkpoint.contents import LibraryCall
from qplug.checkpoint.folder import is_interrupted, is_saved, latest_manifest, latest_save
from qplug.checkpoint.library_form import METHOD
from qplug.checkpoint.manifest import MANIFEST, read_manifest, verify_files, verify_manifest, verifying_once
from qplug.checkpoint.save_and_load import write_checkpoint
from qplug.checkpoint.tensor_files import Layout
from qplug.checkpoint.unsealed import DENOISERS, declares_layers
from qplug.errors import CheckpointError
from qplug.hf.hub import Download, MakeCard, push
from qplug.layers.label import compressed_layers

_SOURCE = "pretrained_model_name_or_path"
_SAVE_OPTIONS = ("max_shard_size", "safe_serialization", "variant")


def wrap_saving(base: Any, make_card: MakeCard) -> None:
    """Wrap the base class of a library's models or pipelines. What is all float is saved as ever."""
    save, upload = base.save_pretrained, base.push_to_hub

    @functools.wraps(save)
    def save_pretrained(subject: Any, *args: Any, **kwargs: Any) -> Any:
        if (model := _compressed_model(subject)) is None:
            return save(subject, *args, **kwargs)
        return _save(subject, model, _arguments(save, subject, *args, **kwargs), make_card)

    @functools.wraps(upload)
    def push_to_hub(subject: Any, *args: Any, **kwargs: Any) -> Any:
        if _compressed_model(subject) is None:
            return upload(subject, *args, **kwargs)
        options = _arguments(upload, subject, *args, **kwargs)
        with tempfile.TemporaryDirectory(prefix="qplug-") as folder:
            subject.save_pretrained(folder, **{key: options[key] for key in _SAVE_OPTIONS if key in options})
            return push(subject, Path(folder), options["repo_id"], options, make_card)

    base.save_pretrained, base.push_to_hub = save_pretrained, push_to_hub


def wrap_from_pretrained(base: Any) -> None:
    """Wrap the base class of a library's models, pipelines or auto classes. It checks only qplug's saves."""
    load = base.from_pretrained.__func__

    @functools.wraps(load)
    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
        source = args[0] if args else kwargs.get(_SOURCE)
        subfolder = kwargs.get("subfolder") or ""
        found = _save_around(Path(source, subfolder)) if isinstance(source, str | os.PathLike) else None
        if found is None:
            with verifying_once():
                loaded = load(cls, *args, **kwargs)
                # Only now is it known to be qplug's, so other models cost no further request.
                if download := Download.find(source, kwargs):
                    _complete(download, loaded[0] if isinstance(loaded, tuple) else loaded)
            return loaded
        folder, part = found
        with latest_save(folder) as path:
            _verify(path, part)
            if path == folder:
                return load(cls, *args, **kwargs)
            options = {name: value for name, value in kwargs.items() if name not in (_SOURCE, "subfolder")}
            return load(cls, str(path / part), *args[1:], **options)

    base.from_pretrained = classmethod(from_pretrained)


def wrap_auto_classes(modeling_auto: ModuleType) -> None:
    """These read the configuration before they call the model's class. Each has a copy of the method."""
    for kind in modeling_auto._BaseAutoModelClass.__subclasses__():
        wrap_from_pretrained(kind)


def _arguments(method: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(method).bind(*args, **kwargs)
    bound.apply_defaults()
    return {**bound.arguments, **kwargs}


def _compressed_model(subject: Any) -> nn.Module | None:
    """Give the model itself, or the first compressed component of a pipeline, if it is for qplug to save."""
    if isinstance(subject, nn.Module):
        # With an adapter, transformers saves that alone.
        saves_adapter = hasattr(subject, "get_adapter_state_dict") and subject._hf_peft_config_loaded
        return subject if not saves_adapter and any(compressed_layers(subject)) else None
    names = sorted(subject.config, key=lambda name: name not in DENOISERS)
    parts = (vars(subject).get(name) for name in names)
    return next(
        (each for each in parts if isinstance(each, nn.Module) and any(compressed_layers(each))), None
    )


def _save(subject: Any, model: nn.Module, options: Mapping[str, Any], make_card: MakeCard) -> None:
    from accelerate.utils import convert_file_size_to_int

    other = getattr(model, "hf_quantizer", None)
    if other is not None and other.quantization_config.quant_method != METHOD:
        raise CheckpointError("the model is also quantized by another library; compress its float form")
    if not options.get("safe_serialization", True) or options.get("use_flashpack"):
        raise CheckpointError("compressed layers are saved as safetensors only; use the default format")
    if not options.get("is_main_process", True):
        return
    folder, size, variant = Path(options["save_directory"]), options["max_shard_size"], options["variant"]
    layout = Layout(variant, size and convert_file_size_to_int(size))
    companions = {} if subject is model else {"pipeline": subject}
    call = LibraryCall(layout, options.get("state_dict"))
    write_checkpoint(model, folder, companions, keep_results=False, call=call)
    if options["push_to_hub"]:
        push(subject, folder, options.get("repo_id", folder.name), options, make_card)


def _complete(download: Download, loaded: Any) -> None:
    """Fetch the files of qplug's that the libraries leave out, and do with them as with a folder's."""
    home = download.root / (download.options.get("subfolder") or "")
    models = {home: loaded}
    if not isinstance(loaded, nn.Module):
        own = (name for name in loaded.config if name not in download.options)
        models |= {home / name: part for name in own if isinstance(part := vars(loaded).get(name), nn.Module)}
    if not any(map(declares_layers, models)):
        return
    download.fetch({home / MANIFEST, (home if home == download.root else home.parent) / MANIFEST})
    for path, model in models.items():
        if found := _save_around(path):
            folder, part = found
            listed = (folder / name for name in read_manifest(folder).files)
            unused = [each for each in listed if each.parent == path and unused_tensors.STEM in each.name]
            download.fetch(unused)
            _verify(folder, part)
            if unused and all(map(Path.exists, unused)):
                unused_tensors.keep(model, unused_tensors.map_saved(unused))


def _save_around(path: Path) -> tuple[Path, str] | None:
    """Find the save that `path` is or is a component of, and give its folder and the component's name."""
    absolute = Path(os.path.abspath(path))  # noqa: PTH100 (a component may be a link)
    parent, name = absolute.parent, absolute.name
    is_part = is_saved(parent) and _lists(parent, name)
    if is_part and (is_interrupted(parent) or not is_saved(path)):
        return parent, name
    return (path, ".") if is_saved(path) else None


def _lists(folder: Path, subfolder: str) -> bool:
    try:
        return f"{subfolder}/config.json" in latest_manifest(folder).files
    except CheckpointError:
        # Its own readers are told. A folder that only lies in it must stay readable.
        return False


def _verify(folder: Path, part: str) -> None:
    """Verify the files of the one model. A pipeline's components each come here in their turn."""
    manifest = read_manifest(folder)
    config = Path(manifest.model.config_folder, "config.json").as_posix()
    # A library alone may have saved a float model over this one, and knows nothing of the manifest.
    if config in manifest.files and _is_float_now(folder / config):
        return
    verify_manifest(folder)
    names = [name for name in manifest.files if Path(name).parent == Path(part)]
    own = [name for name in names if ".safetensors" in name or Path(name).name == "config.json"]
    # The libraries do not read qplug's further files, and a download may have left them out.
    present = [name for name in own if not Path(name).match("qplug-*") or (folder / name).exists()]
    verify_files(folder, manifest.files, present)


def _is_float_now(config: Path) -> bool:
    try:
        return config.is_file() and not declares_layers(config.parent)
    except (OSError, ValueError):
        return False
