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


@contextmanager
def locked(folder: Path, *, wait: bool) -> Iterator[None]:
    """Make the folder and keep other writers out. New folders that stay empty are removed again."""
    from filelock import FileLock, Timeout

    new = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK).acquire(timeout=-1 if wait else 0)
    except Timeout as error:
        raise CheckpointError(f"another save or export is writing in {folder}; name another place") from error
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
