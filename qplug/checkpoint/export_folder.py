"""Puts an export in its place, whole or not at all. Importing this imports no torch.

One rename shows all of its files. A folder that cannot be replaced, such as a mount point or the working
directory, gets them by a switch of links. Where there are no links it gets them one by one, with the
configuration last and with a journal by which the next export takes them back.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from qplug.checkpoint.staging import (
    LOCK,
    WORK,
    WRITING,
    beside,
    clear_beside,
    flush,
    flush_all,
    locked,
    staged,
)
from qplug.checkpoint.switching import SWITCH, settle, shows_nothing, switch_files
from qplug.errors import UsageError

# No library takes a folder without these for a model.
CONFIGURATIONS = ("config.json", "model_index.json")
_JOURNAL = ".qplug-exporting.json"


def write_export(path: Path, write: Callable[[Path], object]) -> Path | None:
    """Have `write` fill an empty folder, whose contents then appear at `path`.

    Returns the one file, or else the folder, or `None` if nothing was written.
    """
    check_empty(path)
    target = path.resolve()
    home = target if target.is_dir() else beside(target)
    with locked(home, wait=False):
        check_empty(path)
        _take_back(home)
        with staged(home) as staging:
            write(staging)
            flush_all(staging)
            check_empty(path)
            if not (names := sorted(each.name for each in staging.iterdir())):
                return None
            is_file = home != target and len(names) == 1 and Path(names[0]).suffix == path.suffix != ""
            if home != target:
                (staging / names[0] if is_file else staging).rename(target)
            elif not (_swap(staging, target) or (names[1:] and switch_files(staging, target))):
                _move_in(staging, target)
    clear_beside(target)
    with suppress(OSError):
        flush(target.parent)
    return path / names[0] if len(names) == 1 and not is_file else path


def check_empty(path: Path) -> None:
    """Raise unless `path` is absent or an empty folder. What a killed export left there does not count."""
    if obstacle := next(filter(os.path.isfile, path.parents), None):
        raise UsageError(f"cannot write {path}, since {obstacle} is a file; give a new folder")
    if path.is_file() or (path.is_dir() and visitors(path)):
        raise UsageError(f"{path} is not empty, and an export overwrites nothing; give a new folder")


def visitors(folder: Path) -> list[Path]:
    """List the folder, without what unfinished writers keep in it."""
    own = {*_half_moved(folder), folder / _JOURNAL, *filter(shows_nothing, folder.iterdir())}
    hidden = (WRITING, LOCK, SWITCH, WORK)
    return [each for each in folder.iterdir() if each not in own and not each.name.startswith(hidden)]


def _swap(staging: Path, folder: Path) -> bool:
    """Put `staging` in the place of the folder that it lies in, if nothing would be lost by that."""
    here, new = folder.stat(), staging.stat()
    if folder.samefile(os.curdir) or (here.st_uid, here.st_gid) != (new.st_uid, new.st_gid):
        return False
    ready = beside(folder)
    try:
        # This fails for a mount point, and in a parent that may not be written.
        staging.rename(ready)
    except OSError:
        return False
    try:
        shutil.copymode(folder, ready)
        (folder / LOCK).unlink()
        ready.rename(folder)
    except OSError:
        ready.rename(staging)
        # Another writer may have come since the lock was given up.
        check_empty(folder)
        return False
    return True


def _move_in(staging: Path, folder: Path) -> None:
    products = sorted(staging.iterdir(), key=lambda each: each.name in CONFIGURATIONS)
    (folder / _JOURNAL).write_text(json.dumps({each.name: _identity(each) for each in products}))
    flush(folder / _JOURNAL)
    try:
        for product in products:
            product.rename(folder / product.name)
    except BaseException:
        _take_back(folder)
        raise
    (folder / _JOURNAL).unlink()
    flush(folder)


def _take_back(home: Path) -> None:
    """Remove what an export that was killed on its last steps left in this folder and beside it."""
    settle(home)
    for path in _half_moved(home):
        (shutil.rmtree if path.is_dir() else os.unlink)(path)
    (home / _JOURNAL).unlink(missing_ok=True)
    if not (beside(home) / LOCK).exists():
        shutil.rmtree(beside(home), ignore_errors=True)


def _half_moved(folder: Path) -> list[Path]:
    try:
        identities = dict(json.loads((folder / _JOURNAL).read_bytes()))
    except (OSError, ValueError, TypeError):
        return []
    return [each for each in folder.iterdir() if identities.get(each.name) == _identity(each)]


def _identity(path: Path) -> list[int]:
    """A file that the user has since edited or put there has another."""
    status = path.lstat()
    return [status.st_ino, status.st_mtime_ns]
