"""Replaces several of a folder's files in one step, as every program sees it. This imports no torch.

Exchanging whole folders would fail for a mount point or the working directory, and would have to carry the
user's other files along. So each file that comes or goes first becomes a link through one common link, which
leads to the earlier files. One rename turns that to the new files, and these then take their links' places.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from qplug.checkpoint.staging import flush
from qplug.errors import CheckpointError

SWITCH = ".qplug-switch"
_EARLIER, _NEW, _SHOWN, _SPARE = "earlier", "new", "shown", "spare"


def switch_files(staging: Path, folder: Path, outdated: Collection[str] = ()) -> bool:
    """Move the files of `staging` into a locked folder, and remove its `outdated` ones.

    Returns false, with nothing changed, where the file system has no hard links or no symbolic ones.
    """
    home = folder / SWITCH
    names = sorted({*outdated, *_files_in(staging)})
    try:
        (home / _EARLIER).mkdir(parents=True)
        (home / _SHOWN).symlink_to(_EARLIER, target_is_directory=True)
        # Windows makes a link to a folder, but cannot rename another over it.
        _put_link(home, home / _SHOWN, Path(_EARLIER))
        for name in names:
            _hold(folder / name, home / _EARLIER / name)
    except OSError:
        shutil.rmtree(home, ignore_errors=True)
        return False
    try:
        staging.rename(home / _NEW)
        _flush_folders(home, [f"{_EARLIER}/{name}" for name in names])
        flush(folder)
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            _put_link(home, folder / name, _route(name))
        _flush_folders(folder, names)
        _put_link(home, home / _SHOWN, Path(_NEW))
        flush(home)
    finally:
        settle(folder)
    return True


def settle(folder: Path) -> None:
    """Put in the place of each link of a switch what it shows, old or new. Each step may be repeated."""
    home = folder / SWITCH
    sides = [home / _EARLIER, home / _NEW]
    if link := next(filter(Path.is_symlink, (home, *sides)), None):
        raise CheckpointError(f"will not save through the link {link}; remove it")
    if not home.exists():
        return
    is_turned = _leads_to(home / _SHOWN, Path(_NEW))
    shown, hidden = reversed(sides) if is_turned else sides
    kept, dropped = _files_in(shown), _files_in(hidden)
    for name in kept:
        if _leads_to(folder / name, _route(name)):
            (shown / name).replace(folder / name)
    for name in dropped:
        if _leads_to(folder / name, _route(name)):
            (folder / name).unlink()
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (folder / parent).rmdir()
    _flush_folders(folder, kept)
    shutil.rmtree(home)


def shows_nothing(path: Path) -> bool:
    """Whether this is a switch's link to a file of the other side, or a subfolder of only such links."""
    if path.is_symlink():
        return SWITCH in path.readlink().parts and not path.exists()
    is_made_for_one = path.is_dir() and (path.parent / SWITCH).is_dir()
    return is_made_for_one and all(shows_nothing(path / name) for name in _files_in(path))


def _files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return [path.relative_to(folder).as_posix() for path in paths]


def _hold(file: Path, place: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    if file.is_symlink():
        # A relative link, as in the hub's cache, would lead elsewhere from there.
        place.symlink_to(file.resolve())
    elif file.exists():
        place.hardlink_to(file)


def _route(name: str) -> Path:
    return Path(*[os.pardir] * name.count("/"), SWITCH, _SHOWN, name)


def _put_link(home: Path, place: Path, target: Path) -> None:
    (home / _SPARE).symlink_to(target, target_is_directory=place.is_dir())
    (home / _SPARE).replace(place)


def _leads_to(link: Path, target: Path) -> bool:
    return link.is_symlink() and link.readlink() == target


def _flush_folders(root: Path, names: Collection[str]) -> None:
    for folder in {root, *(root / parent for name in names for parent in Path(name).parents)}:
        if folder.is_dir():
            flush(folder)
