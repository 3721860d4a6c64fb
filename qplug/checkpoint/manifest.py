"""`qplug.json`, which says what a saved folder holds. Importing this imports no torch."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from qplug.errors import CheckpointError
from qplug.json_format import Count, LimitError, decode_record, read_json

MANIFEST = "qplug.json"
FORMAT = "qplug"
FORMAT_VERSION = 2
_TEXT_SUFFIXES = {".jinja", ".json", ".txt"}
_VERIFIED: ContextVar[set[tuple[Path, str]] | None] = ContextVar("verified", default=None)


@dataclass(frozen=True)
class ModelEntry:
    """How to build the model. `library` is `None` where the caller must supply it.

    library: "transformers" or "diffusers".
    architecture: the name of the model's class.
    attention: "eager", "sdpa" or `None`.
    """

    library: str | None
    architecture: str
    config_folder: str
    attention: str | None


@dataclass(frozen=True)
class LayerEntry:
    """A compressed layer: its backend and settled options, and the shape and dtype of the float weight.

    The options are spelled as on the command line. The shape is [N, K] for GPT-2's `Conv1D` too.
    """

    backend: str
    options: Mapping[str, str]
    shape: list[Count]
    dtype: str


@dataclass(frozen=True)
class FileEntry:
    bytes: Count
    sha256: str


@dataclass(frozen=True)
class Manifest:
    """Holds the fields of `qplug.json`. A reader ignores any others at the top level.

    written_by: the versions of the packages that wrote it.
    model: its `library` (null if a skeleton is needed), `architecture`, `config_folder` and `attention`.
    companions, backends: the saved roles, and the package of each backend.
    layers: each compressed layer's `backend` and settled `options`, and its float weight's `dtype` and
        `shape`, which is [N, K] or [N, C, R, S]. A table or a stack of experts stores one element for each
        parameter that it had.
    aliases, ties: the first name for each further name of a layer, and of a tensor. Tensors are stored under
        the first.
    transient, attributes: the tensors outside `state_dict()`, and those of them that are in plain attributes.
    tensor_files, variant: the model's safetensors files, and the `variant` in their names.
    fused_projections: the class of the processor for each attention module with fused layers.
    shares_folder: true after `save_pretrained`, when the companions are whatever lies in the folder.
    files: the `bytes` and `sha256` of every other file.

    The file also has `format`, which is "qplug", and `checksum`, which is the SHA-256 of all other fields as
    ASCII JSON with sorted keys and no spaces.
    """

    format_version: int
    written_by: Mapping[str, str]
    model: ModelEntry
    companions: list[str]
    backends: Mapping[str, str]
    layers: Mapping[str, LayerEntry]
    ties: Mapping[str, str]
    transient: list[str]
    tensor_files: list[str]
    files: Mapping[str, FileEntry]
    aliases: Mapping[str, str] = field(default_factory=dict)
    attributes: list[str] = field(default_factory=list)
    fused_projections: Mapping[str, str] = field(default_factory=dict)
    shares_folder: bool = False
    variant: str | None = None


def describe_file(path: Path) -> FileEntry:
    with path.open("rb") as file:
        return FileEntry(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


def describe_files(paths: Sequence[Path]) -> dict[Path, FileEntry]:
    with ThreadPoolExecutor() as pool:
        return dict(zip(paths, pool.map(describe_file, paths), strict=True))


def is_as_saved(path: Path, saved: FileEntry) -> bool:
    """Line endings do not count, since git changes those of text files between Windows and other systems."""
    if describe_file(path) == saved:
        return True
    if path.suffix not in _TEXT_SUFFIXES or path.stat().st_size > 2 * saved.bytes:
        return False
    unix = path.read_bytes().replace(b"\r\n", b"\n")
    return any(
        hashlib.sha256(text).hexdigest() == saved.sha256 for text in (unix, unix.replace(b"\n", b"\r\n"))
    )


def write_manifest(folder: Path, manifest: Manifest) -> None:
    document = {"format": FORMAT, **asdict(manifest)}
    document["checksum"] = _checksum(document)
    (folder / MANIFEST).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def read_manifest(folder: Path) -> Manifest:
    """The manifest, with its form checked. `verify_manifest` checks that it is unaltered."""
    document = _read_document(folder)
    try:
        manifest = decode_record(Manifest, document)
        for name in (*manifest.files, manifest.model.config_folder):
            path = PurePosixPath(name)
            if path.is_absolute() or ".." in path.parts or "\\" in name or ":" in name:
                raise ValueError(f"the path {name!r} leaves the folder")
        if unlisted := set(manifest.tensor_files) - manifest.files.keys():
            raise ValueError(f"{min(unlisted)!r} has no checksum")
    except ValueError as error:
        raise CheckpointError(f"{folder / MANIFEST} is damaged ({error}); save it again") from error
    return manifest


def verify_manifest(folder: Path) -> None:
    document = _read_document(folder)
    if document.pop("checksum", None) != _checksum(document):
        raise CheckpointError(
            f"{folder / MANIFEST} was altered after saving (its checksum differs); restore it or save again"
        )


@contextmanager
def verifying_once() -> Iterator[None]:
    """Within one load a file is hashed once, though an auto class, a model and its quantizer each ask."""
    verified = _VERIFIED.get()
    token = _VERIFIED.set(set() if verified is None else verified)
    try:
        yield
    finally:
        _VERIFIED.reset(token)


def verify_files(folder: Path, files: Mapping[str, FileEntry], names: Iterable[str]) -> None:
    """Refuse changed weights or architectures. People do edit the other files, so those get a warning."""
    if (verified := _VERIFIED.get()) is None:
        verified = set()
    keys = {name: ((folder / name).resolve(), files[name].sha256) for name in names}
    with ThreadPoolExecutor() as pool:
        checks = {
            name: pool.submit(is_as_saved, folder / name, files[name])
            for name, key in keys.items()
            if key not in verified
        }
    for name, check in checks.items():
        path, saved = folder / name, files[name]
        try:
            if check.result():
                verified.add(keys[name])
                continue
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}; copy the whole folder") from error
        if (size := path.stat().st_size) < saved.bytes:
            fault = f"{path} is truncated or was altered: it has {size} of its {saved.bytes} bytes"
        else:
            fault = f"{path} was altered after saving (its SHA-256 checksum differs)"
        if path.name == "config.json":
            raise CheckpointError(f"{fault}; restore it or save again, or delete {MANIFEST} to keep an edit")
        if path.suffix == ".safetensors":
            raise CheckpointError(f"{fault}; restore it or save again")
        warnings.warn(fault, stacklevel=3)


def _read_document(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        document = read_json(path)
    except (FileNotFoundError, NotADirectoryError) as error:
        cause = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise CheckpointError(f"{folder} is not a model that qplug saved: {cause}") from error
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except LimitError as error:
        raise CheckpointError(f"{path} {error}; save it again") from error
    except ValueError as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}); save it again") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise CheckpointError(f"{path} does not describe a model that qplug saved")
    check_version(path, document.get("format_version"))
    return document


def check_version(source: object, version: object) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        is_newer = isinstance(version, int) and version > FORMAT_VERSION
        fix = "it is newer, so run pip install -U qplug-quant" if is_newer else "the file is damaged"
        raise CheckpointError(
            f"{source} has format version {version!r}, and this qplug reads up to {FORMAT_VERSION}; {fix}"
        )


def _checksum(document: Mapping[str, Any]) -> str:
    """Of the content and not of the text, so that reformatting and line endings do not matter."""
    return hashlib.sha256(json.dumps(document, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
