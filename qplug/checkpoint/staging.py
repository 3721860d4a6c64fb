"""Where a save or an export is written before anyone sees it. Importing this imports no torch."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qplug.errors import CheckpointError

WRITING = ".qplug-writing"
LOCK = ".qplug-lock"
WORK = ".qplug-work"
_MAX_LOCK_ATTEMPTS = 10


@contextmanager
def locked(folder: Path, *, wait: bool) -> Iterator[None]:
    """Make the folder and keep other writers out. New folders that stay empty are removed again."""
    from filelock import FileLock, Timeout

    new = [each for each in (folder, *folder.parents) if not each.exists()]
    for attempts_left in reversed(range(_MAX_LOCK_ATTEMPTS)):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder / LOCK).acquire(timeout=-1 if wait else 0)
            break
        except Timeout as error:
            message = f"another save or export is writing in {folder}; name another place"
            raise CheckpointError(message) from error
        except (FileExistsError, FileNotFoundError):
            # The writer before removes an empty folder as it leaves.
            if not attempts_left:
                raise
    try:
        with lock:
            own = (folder / LOCK).stat()
            try:
                yield
            finally:
                # Safe while it is held: filelock starts again when the file that it has locked is gone.
                with suppress(OSError):
                    if os.path.samestat(own, (folder / LOCK).stat()):
                        (folder / LOCK).unlink()
    finally:
        with suppress(OSError):
            for each in new:
                each.rmdir()


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Give an empty, hidden subfolder of a locked folder. It goes, as do those of killed writers."""
    for abandoned in folder.glob(f"{WRITING}*"):
        shutil.rmtree(abandoned)
    staging = folder / WRITING
    staging.mkdir()
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def beside(target: Path) -> Path:
    """Name the folder in which to write what does not exist yet, so that one rename can show it."""
    return target.with_name(f".{target.name}.qplug")


def clear_beside(target: Path) -> None:
    """Remove that folder with what a killed writer left in it, unless a writer is at work there."""
    with suppress(OSError, CheckpointError):
        if (beside(target) / LOCK).exists():
            with locked(beside(target), wait=False), staged(beside(target)):
                pass
        beside(target).rmdir()


def flush_all(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        flush(path)


def flush(path: Path) -> None:
    """Without this, a power cut after a rename could leave the new name on an empty file."""
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
