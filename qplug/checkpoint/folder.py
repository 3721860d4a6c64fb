"""Replaces a saved folder's files all or nothing, and reads one save of it. Importing this imports no torch.

A save is written to a hidden folder. One rename makes that a new folder, and a switch of links brings its
files into one that exists. Where there are no links, a rename commits it for qplug's own readers. Its files
then move up, and the next save finishes that if it was cut short.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from qplug.checkpoint.export_folder import CONFIGURATIONS, visitors
from qplug.checkpoint.manifest import MANIFEST, Manifest, read_manifest, verifying_once
from qplug.checkpoint.ownership import check_replaceable, check_unedited, outdated, results_in, set_aside
from qplug.checkpoint.staging import beside, clear_beside, flush, flush_all, locked, staged
from qplug.checkpoint.switching import settle, switch_files
from qplug.errors import CheckpointError

# `qplug tune` checks its folder, claims it with this file, and saves there at the end.
TUNING_JOURNAL = ".qplug-tuning.json"
_COMMITTED = ".qplug-committed"


def is_saved(folder: str | os.PathLike[str]) -> bool:
    """Whether `folder` looks like the work of `qplug.save`. Only loading shows whether it is intact."""
    return os.path.isfile(Path(folder, MANIFEST)) or is_interrupted(Path(folder))  # noqa: PTH113


def is_interrupted(folder: Path) -> bool:
    """Whether a save is committed, and not all of its files have moved up."""
    committed = folder / _COMMITTED
    return os.path.isfile(committed / MANIFEST) and not committed.is_symlink()  # noqa: PTH113


def saved_bytes(folder: str | os.PathLike[str]) -> int:
    """The size on disk of the saved model's tensors and manifest, without its companions."""
    names = [MANIFEST, *read_manifest(Path(folder)).tensor_files]
    return sum(Path(folder, name).stat().st_size for name in names)


def latest_manifest(folder: Path) -> Manifest:
    return read_manifest(folder / _COMMITTED if is_interrupted(folder) else folder)


@contextmanager
def latest_save(folder: Path) -> Iterator[Path]:
    """Give a folder to read the last committed save from. Nothing in `folder` changes.

    The block ends in `CheckpointError` if another save came meanwhile, since it may have read parts of both.
    A lock would do too, but a reader may not be able to write one.
    """
    before = _version(folder)
    try:
        with verifying_once(), _gathered(folder) as path:
            yield path
    except Exception:
        _refuse_change(folder, before)
        raise
    _refuse_change(folder, before)


def check_destination(folder: Path) -> None:
    """Raise `CheckpointError` unless `folder` is absent, is empty or holds an earlier save."""
    _refuse_file(folder)
    try:
        _refuse_linked_commit(folder)
        if not folder.exists() or is_interrupted(folder):
            return
        present = {entry.name for entry in visitors(folder)} - {_COMMITTED}
        if not present or (TUNING_JOURNAL in present and MANIFEST not in present):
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
def replacing(folder: Path, *, keep_results: bool, shares_folder: bool = False) -> Iterator[Path]:
    """Give an empty folder to write a save in. If the block ends normally, it replaces the earlier save.

    keep_results: whether the recipe and the report in `folder` describe the new save.
    shares_folder: whether the folder may hold anything, as the manifest's field of this name says.
    """
    _refuse_file(folder)
    target = folder.resolve()
    with ExitStack() as held:
        held.callback(clear_beside, target)
        if not target.exists():
            held.enter_context(locked(beside(target), wait=True))
        # The writer that had the lock may have made it.
        if not (is_new := not target.exists()):
            held.enter_context(_claimed(folder, shares_folder))
        staging = held.enter_context(staged(beside(target) if is_new else folder))
        yield staging
        flush_all(staging)
        if is_new:
            check_replaceable(staging, folder)
            if _take_place(staging, target):
                return
            held.enter_context(_claimed(folder, shares_folder))
        check_replaceable(staging, folder)
        # In a folder that others write in, a report is qplug's only beside a save of qplug's.
        if not keep_results and (is_saved(folder) or not shares_folder):
            set_aside(folder, results_in(folder))
        if not switch_files(staging, folder, outdated(read_manifest(staging), folder)):
            staging.rename(folder / _COMMITTED)
            _move_up(folder)


@contextmanager
def _claimed(folder: Path, shares_folder: bool) -> Iterator[None]:
    with locked(folder, wait=True):
        settle(folder)
        _finish_interrupted_save(folder)
        if not shares_folder:
            check_destination(folder)
        yield


def _take_place(staging: Path, target: Path) -> bool:
    """This fails if someone has meanwhile made the folder, and put files in it."""
    try:
        staging.rename(target)
    except OSError:
        return False
    with suppress(OSError):
        flush(target.parent)
    return True


@contextmanager
def _gathered(folder: Path) -> Iterator[Path]:
    if not is_interrupted(folder):
        yield folder
        return
    # Some of its files have moved up and some have not, and the libraries want them side by side.
    committed = folder / _COMMITTED
    manifest = read_manifest(committed)
    names = {*manifest.files, MANIFEST}
    if manifest.shares_folder:
        names |= {path.name for path in folder.iterdir() if path.is_file()} - outdated(manifest, folder)
    with tempfile.TemporaryDirectory(prefix="qplug-") as gathered:
        for name in names:
            source = committed / name if (committed / name).exists() else folder / name
            Path(gathered, name).parent.mkdir(parents=True, exist_ok=True)
            Path(gathered, name).symlink_to(source.absolute())
        yield Path(gathered)


def _version(folder: Path) -> object:
    """Every step of a save from its commit on changes this. The manifest moves last, so it is read last."""
    pending = sorted((folder / _COMMITTED).rglob("*")) if is_interrupted(folder) else []
    try:
        status = (folder / MANIFEST).stat()
    except OSError:
        return pending
    return pending, status.st_ino, status.st_mtime_ns


def _refuse_change(folder: Path, before: object) -> None:
    if _version(folder) != before:
        raise CheckpointError(f"{folder} was saved again while it was being loaded; load it again")


def _refuse_file(folder: Path) -> None:
    # Path's own test raises for a folder that may not be searched.
    if obstacle := next(filter(os.path.isfile, (folder, *folder.parents)), None):
        which = "it" if obstacle == folder else obstacle
        raise CheckpointError(f"cannot save to {folder}: {which} is a file; name a folder")


def _refuse_linked_commit(folder: Path) -> None:
    if (folder / _COMMITTED).is_symlink():
        raise CheckpointError(f"will not save through the link {folder / _COMMITTED}; remove it")


def _finish_interrupted_save(folder: Path) -> None:
    _refuse_linked_commit(folder)
    if is_interrupted(folder):
        check_replaceable(folder / _COMMITTED, folder)
        _move_up(folder)
    elif (folder / _COMMITTED).exists():
        shutil.rmtree(folder / _COMMITTED)


def _move_up(folder: Path) -> None:
    """Move a committed save into place. Each step may be repeated, and none needs room for a file.

    All earlier files go before any new one comes, and meanwhile there is no configuration to load a model by.
    """
    committed = folder / _COMMITTED
    new = read_manifest(committed)
    arriving = [name for name in new.files if (committed / name).exists()]
    try:
        flush(folder)
        leaving = sorted({*outdated(new, folder), *arriving}, key=_place_in_order, reverse=True)
        for stale in (folder / name for name in leaving):
            stale.unlink(missing_ok=True)
            if stale.parent != folder:
                with suppress(OSError):
                    stale.parent.rmdir()
        for name in (*sorted(arriving, key=_place_in_order), MANIFEST):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (committed / name).replace(folder / name)
        flush(folder)
        shutil.rmtree(committed)
    except OSError as error:
        raise CheckpointError(
            f"cannot move the files of a finished save from {committed} into {folder}: {error.strerror}"
        ) from error


def _place_in_order(name: str) -> tuple[bool, bool, str]:
    """Configurations come last, and a pipeline's own after those of its components."""
    return name in CONFIGURATIONS, Path(name).name in CONFIGURATIONS, name
