"""Finds out what a folder or a hub repository holds, from its configuration alone."""

from __future__ import annotations

import difflib
import importlib
import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import qplug
from qplug_models.unet_hooks import UNETS

Companions = dict[str, Any]
# The model, its companions, and warnings.
Loaded = tuple[Any, Companions, tuple[str, ...]]

_PIPELINE_INDEX, _CONFIG = "model_index.json", "config.json"
DENOISERS = ("unet", "transformer")
_SENTENCE_MODULES = "modules.json"
_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FORMS = (
    f"--model takes {', '.join(UNETS)}, a hub name such as org/name, a folder, file.gguf, "
    "file.safetensors or file.py:function"
)


@dataclass(frozen=True)
class Source:
    """For a single file, `config["config"]` is the folder or repository of its configuration, if known.

    The kind "read" is another tool's checkpoint with no `config.json`, which a format plugin reads.
    """

    ref: str
    kind: Literal["pipeline", "diffusers", "transformers", "file", "read"]
    config: dict[str, Any]

    def model_class(self) -> Any:
        """The library's own class that the configuration names, or `None` if it has no such class."""
        if self.kind == "read":
            return None
        if self.kind == "transformers":
            # timm's configurations name no class, and AutoModel would drop the classifier.
            is_timm_classifier = "pretrained_cfg" in self.config and self.config.get("num_classes")
            unnamed = "TimmWrapperForImageClassification" if is_timm_classifier else ""
            library, name = "transformers", (self.config.get("architectures") or [unnamed])[0]
        else:
            library, name = "diffusers", self.config.get("_class_name")
        found = getattr(importlib.import_module(library), str(name), None)
        return found if isinstance(found, type) else None

    def denoiser_folder(self) -> str:
        """The subfolder of a pipeline's denoiser, or none for a model alone."""
        present = (name for name in DENOISERS if any(self.config.get(name) or ()))
        return next(present, "") if self.kind == "pipeline" else ""

    def denoiser_config(self) -> dict[str, Any] | None:
        """The configuration of a pipeline's denoiser, or of a model alone."""
        return _read(self.ref, Path(self.denoiser_folder(), _CONFIG).as_posix())

    def first_weights(self) -> Path | None:
        """The first file of weights that diffusers would load for the model or the pipeline's denoiser."""
        from huggingface_hub import snapshot_download

        # Early pipelines keep their one model at the top.
        places = dict.fromkeys([self.denoiser_folder(), ""])
        for place, suffix in itertools.product(places, ("safetensors", "bin")):
            stem = Path(place, "diffusion_pytorch_model").as_posix()
            patterns = [f"{stem}.{suffix}", f"{stem}-00001-of-?????.{suffix}"]
            is_local = Path(self.ref).is_dir()
            folder = Path(self.ref if is_local else snapshot_download(self.ref, allow_patterns=patterns))
            if files := [file for pattern in patterns for file in folder.glob(pattern)]:
                return files[0]
        return None

    def sentence_transformer_folder(self) -> Path | None:
        """Where the pooling and the other files of sentence-transformers lie, if the model has them."""
        from huggingface_hub import errors, hf_hub_download, snapshot_download

        if Path(self.ref).is_dir():
            return Path(self.ref) if Path(self.ref, _SENTENCE_MODULES).is_file() else None
        try:
            modules = json.loads(Path(hf_hub_download(self.ref, _SENTENCE_MODULES)).read_bytes())
        except errors.EntryNotFoundError:
            return None
        wanted = ["*sentence_*.json", *(f"{module['path']}/*" for module in modules if module["path"])]
        return Path(snapshot_download(self.ref, allow_patterns=wanted))


def names_folder_or_repository(ref: str) -> bool:
    return Path(ref).is_dir() or ("/" in ref and _REPOSITORY.fullmatch(ref) is not None)


def find_source(ref: str) -> Source:
    path, _, option = ref.partition(".safetensors:")
    if option or (ref.endswith(".safetensors") and not Path(ref).is_dir()):
        return _single_file(f"{path}.safetensors" if option else ref, option)
    folder = Path(ref).expanduser()
    if _may_be_one_file(folder) and is_readable(ref):
        return Source(ref, "read", {})
    if folder.is_dir():
        ref = str(folder)
    elif ref.endswith(".gguf") and not folder.exists():
        raise qplug.UsageError(f"there is no file {ref}")
    elif folder.exists():
        raise qplug.UsageError(f"{ref} is a file; {_FORMS}")
    elif near := difflib.get_close_matches(ref.partition(":")[0].lower(), UNETS, n=1, cutoff=0.7):
        raise qplug.UsageError(f"unknown model {ref!r}; did you mean {near[0]!r}? ({_FORMS})")
    elif not _REPOSITORY.fullmatch(ref):
        raise qplug.UsageError(f"there is no folder {ref}; {_FORMS}")

    if (index := _read(ref, _PIPELINE_INDEX)) is not None:
        return Source(ref, "pipeline", index)
    if (config := _read(ref, _CONFIG)) is not None:
        return Source(ref, "diffusers" if "_class_name" in config else "transformers", config)
    if qplug.is_saved(ref):
        raise qplug.UsageError(
            f"{ref} holds a model whose class qplug cannot build; call qplug.load({ref!r}, model=skeleton) "
            "in a function of your own, and give that as file.py:function"
        )
    raise qplug.UsageError(
        f"{ref} has neither {_CONFIG} nor {_PIPELINE_INDEX}, so it is no transformers or diffusers model; "
        "load it in a function of your own, and give that as file.py:function"
    )


def _may_be_one_file(path: Path) -> bool:
    """Whether the model may be a file that has its own configuration. A GGUF's repository may have both."""
    if not path.is_dir():
        return path.exists() or path.suffix == ".gguf"
    has_config = any(Path(path, name).is_file() for name in (_CONFIG, _PIPELINE_INDEX))
    return not has_config or (any(path.glob("*.gguf")) and not any(path.glob("*.safetensors")))


def is_readable(ref: str) -> bool:
    """A damaged checkpoint is a wrong call here, and no fault of this plugin's."""
    try:
        return qplug.is_readable(ref)
    except qplug.CheckpointError as error:
        raise qplug.UsageError(str(error)) from error


def _single_file(path: str, option: str) -> Source:
    file, (key, _, value) = Path(path).expanduser(), option.partition("=")
    if not file.is_file():
        raise qplug.UsageError(f"there is no file {path}")
    if option and not (key == "config" and value):
        raise qplug.UsageError(
            f"a file takes only its configuration, as in {path}:config=REF, not {option!r}"
        )
    if not option and "_class_name" in (_read(str(file.parent), _CONFIG) or {}):
        value = str(file.parent)
    return Source(str(file), "file", {"config": value})


def _read(ref: str, name: str) -> dict[str, Any] | None:
    path = Path(ref, name) if Path(ref).is_dir() else _download(ref, name)
    if path is None or not path.is_file():
        return None
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise qplug.UsageError(f"cannot read {name} of {ref}: {error}") from error
    if not isinstance(config, dict):
        raise qplug.UsageError(f"{name} of {ref} is not a JSON object")
    return config


def _download(ref: str, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(ref, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError as error:
        raise qplug.UsageError(
            f"{ref} is gated; accept its terms on the hub and run `hf auth login`"
        ) from error
    except errors.LocalEntryNotFoundError as error:
        # Offline, the cache may hold a model and know nothing of a pipeline index.
        if name == _PIPELINE_INDEX:
            return None
        raise qplug.UsageError(
            f"{ref} is no folder, is not cached, and the hub did not give it; {_FORMS}"
        ) from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise qplug.UsageError(
            f"{ref} is no folder, and no model that you can see on the hub; {_FORMS}"
        ) from error
