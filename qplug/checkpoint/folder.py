"""Replaces a saved folder's files all or nothing. Importing this imports no torch.

A save is written to a hidden subfolder, and one rename of that subfolder commits it. Its files then move up,
the manifest last, and whoever finds that unfinished finishes it. Swapping whole folders would be simpler,
but fails for a mount point or the working directory, and would lose the files that users keep beside ours.
"""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qplug.checkpoint.manifest import MANIFEST, read_manifest
from qplug.errors import CheckpointError

# `qplug tune` checks its folder, claims it with this file, and saves there at the end.
TUNING_JOURNAL = ".qplug-tuning.json"
_WRITING = ".qplug-writing-"
_COMMITTED = ".qplug-committed"


def is_saved(folder: str | os.PathLike[str]) -> bool:
    """Whether `folder` looks like the work of `qplug.save`. Only loading shows whether it is intact."""
    return any(os.path.isfile(Path(folder, part, MANIFEST)) for part in (".", _COMMITTED))  # noqa: PTH113


def saved_bytes(folder: str | os.PathLike[str]) -> int:
    """The size on disk of the saved model's tensors and manifest, without its companions."""
    names = [MANIFEST, *read_manifest(Path(folder)).tensor_files]
    return sum(Path(folder, name).stat().st_size for name in names)


def check_destination(folder: str | os.PathLike[str]) -> None:
    """Raise `CheckpointError` unless `folder` is absent, is empty or holds an earlier save."""
    path = Path(folder)
    try:
        if not path.exists():
            return
        if not path.is_dir():
            raise CheckpointError(f"cannot save to {path}: it is a file; name a folder")
        finish_interrupted_save(path)
        occupied = any(not entry.name.startswith(_WRITING) for entry in path.iterdir())
    except OSError as error:
        raise CheckpointError(f"cannot save to {path}: {error.strerror}") from error
    is_claimed = (path / TUNING_JOURNAL).exists() and not (path / MANIFEST).exists()
    if occupied and not is_claimed:
        try:
            read_manifest(path)
        except CheckpointError as error:
            raise CheckpointError(
                f"will not overwrite {path}, which is not empty; name a new or an empty folder ({error})"
            ) from error


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder to write a save in. If the block ends normally, that save replaces the earlier one."""
    check_destination(folder)
    is_new = not folder.exists()
    staging = folder / f"{_WRITING}{uuid.uuid4().hex}"
    try:
        for abandoned in folder.glob(f"{_WRITING}*"):
            shutil.rmtree(abandoned)
        staging.mkdir(parents=True)
        yield staging
        for path in (*staging.rglob("*"), staging):
            _flush(path)
        staging.rename(folder / _COMMITTED)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                folder.rmdir()
        raise
    finish_interrupted_save(folder)


def finish_interrupted_save(folder: Path) -> None:
    """Move a committed save into place. Each step may be repeated, and none needs room for a file."""
    committed = folder / _COMMITTED
    try:
        if not committed.is_dir():
            return
        _flush(folder)
        if (committed / MANIFEST).exists():
            _move_up(committed, folder)
        shutil.rmtree(committed)
    except OSError as error:
        raise CheckpointError(
            f"cannot move the files of a finished save from {committed} into {folder}: {error.strerror}"
        ) from error


def _move_up(committed: Path, folder: Path) -> None:
    new = read_manifest(committed).files.keys()
    old = read_manifest(folder).files.keys() if (folder / MANIFEST).exists() else set[str]()
    for name in old - new:
        stale = folder / name
        # A link inside the folder must not lead a deletion out of it.
        if stale.parent.resolve().is_relative_to(folder.resolve()):
            stale.unlink(missing_ok=True)
            if stale.parent != folder:
                with suppress(OSError):
                    stale.parent.rmdir()
    for name in (*new, MANIFEST):
        if (committed / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (committed / name).replace(folder / name)
    _flush(folder)


def _flush(path: Path) -> None:
    """Without this, a power cut after a rename could leave the new name on an empty file."""
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
