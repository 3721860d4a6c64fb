"""Replaces a saved folder's files all or nothing. Importing this imports no torch.

A save is written to a hidden subfolder, and one rename of that subfolder commits it. Its files then move up,
the manifest last, and the next save finishes that if it was cut short. Swapping whole folders would be
simpler, but fails for a mount point or the working directory, and would lose the files that users keep there.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qplug.checkpoint.manifest import MANIFEST, read_manifest
from qplug.checkpoint.ownership import check_replaceable, check_unedited, results_in, set_aside
from qplug.errors import CheckpointError

# `qplug tune` checks its folder, claims it with this file, and saves there at the end.
TUNING_JOURNAL = ".qplug-tuning.json"
_WRITING = ".qplug-writing"
_COMMITTED = ".qplug-committed"
_LOCK = ".qplug-lock"


def is_saved(folder: str | os.PathLike[str]) -> bool:
    """Whether `folder` looks like the work of `qplug.save`. Only loading shows whether it is intact."""
    return os.path.isfile(Path(folder, MANIFEST)) or _is_interrupted(Path(folder))  # noqa: PTH113


def saved_bytes(folder: str | os.PathLike[str]) -> int:
    """The size on disk of the saved model's tensors and manifest, without its companions."""
    names = [MANIFEST, *read_manifest(Path(folder)).tensor_files]
    return sum(Path(folder, name).stat().st_size for name in names)


@contextmanager
def latest_save(folder: Path) -> Iterator[Path]:
    """A folder to read the last committed save from. Nothing in `folder` changes."""
    if not _is_interrupted(folder):
        yield folder
        return
    # Some of its files have moved up and some have not, and the libraries want them side by side.
    committed = folder / _COMMITTED
    with tempfile.TemporaryDirectory(prefix="qplug-") as gathered:
        for name in (*read_manifest(committed).files, MANIFEST):
            source = committed / name if (committed / name).exists() else folder / name
            Path(gathered, name).parent.mkdir(parents=True, exist_ok=True)
            Path(gathered, name).symlink_to(source.absolute())
        yield Path(gathered)


def check_destination(folder: Path) -> None:
    """Raise `CheckpointError` unless `folder` is absent, is empty or holds an earlier save."""
    _refuse_file(folder)
    try:
        if not folder.exists() or _is_interrupted(folder):
            return
        ours = (_WRITING, _COMMITTED, _LOCK)
        occupied = any(not entry.name.startswith(ours) for entry in folder.iterdir())
        if not occupied or ((folder / TUNING_JOURNAL).exists() and not os.path.lexists(folder / MANIFEST)):
            return
        try:
            earlier = read_manifest(folder)
        except CheckpointError as error:
            raise CheckpointError(
                f"will not overwrite {folder}, which is not empty; name a new or an empty folder ({error})"
            ) from error
        check_unedited(folder, earlier, earlier.files)
    except OSError as error:
        raise CheckpointError(f"cannot save to {folder}: {error.strerror}") from error


@contextmanager
def replacing(folder: Path, *, keep_results: bool) -> Iterator[Path]:
    """An empty folder to write a save in. If the block ends normally, that save replaces the earlier one.

    keep_results: whether the recipe and the report in `folder` describe the new save.
    """
    with _locked(folder):
        _finish_interrupted_save(folder)
        check_destination(folder)
        for abandoned in folder.glob(f"{_WRITING}*"):
            shutil.rmtree(abandoned)
        staging = folder / _WRITING
        staging.mkdir()
        try:
            yield staging
            for path in (*staging.rglob("*"), staging):
                _flush(path)
            check_replaceable(staging, folder)
            if not keep_results:
                set_aside(folder, results_in(folder))
            staging.rename(folder / _COMMITTED)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        _move_up(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes the folder and waits for other saves to it. A new folder that stays empty is removed again."""
    from filelock import FileLock

    _refuse_file(folder)
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / _LOCK):
            try:
                yield
            finally:
                # Safe while it is held: filelock starts again when the file that it has locked is gone.
                with suppress(OSError):
                    (folder / _LOCK).unlink()
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()


def _refuse_file(folder: Path) -> None:
    if os.path.isfile(folder):  # noqa: PTH113 (Path's own raises for a folder that may not be searched)
        raise CheckpointError(f"cannot save to {folder}: it is a file; name a folder")


def _is_interrupted(folder: Path) -> bool:
    committed = folder / _COMMITTED
    return os.path.isfile(committed / MANIFEST) and not committed.is_symlink()  # noqa: PTH113


def _finish_interrupted_save(folder: Path) -> None:
    committed = folder / _COMMITTED
    if committed.is_symlink():
        raise CheckpointError(f"will not save through the link {committed}; remove it")
    if _is_interrupted(folder):
        check_replaceable(committed, folder)
        _move_up(folder)
    elif committed.exists():
        shutil.rmtree(committed)


def _move_up(folder: Path) -> None:
    """Move a committed save into place. Each step may be repeated, and none needs room for a file."""
    committed = folder / _COMMITTED
    new = read_manifest(committed).files.keys()
    old = read_manifest(folder).files.keys() if (folder / MANIFEST).exists() else set[str]()
    try:
        _flush(folder)
        for stale in (folder / name for name in old - new):
            stale.unlink(missing_ok=True)
            if stale.parent != folder:
                with suppress(OSError):
                    stale.parent.rmdir()
        for name in (*new, MANIFEST):
            if (committed / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (committed / name).replace(folder / name)
        _flush(folder)
        shutil.rmtree(committed)
    except OSError as error:
        raise CheckpointError(
            f"cannot move the files of a finished save from {committed} into {folder}: {error.strerror}"
        ) from error


def _flush(path: Path) -> None:
    """Without this, a power cut after a rename could leave the new name on an empty file."""
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
