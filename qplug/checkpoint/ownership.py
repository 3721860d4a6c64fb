"""What a save may replace in its folder: only what an earlier save wrote. Importing this imports no torch."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from qplug.checkpoint.manifest import MANIFEST, Manifest, is_as_saved, read_manifest
from qplug.errors import CheckpointError, UsageError

RECIPE = "recipe.toml"
_REPORTS = ("report.json", "report.md", "report.csv", "report.html")
_FIX = "move it away or name another folder"


def check_replaceable(source: Path, folder: Path) -> None:
    """Raise unless the save in `source` can take the place of that in `folder` with no loss to the user."""
    new = read_manifest(source).files
    arriving = {name for name in new if (source / name).exists()}
    for name in arriving:
        _refuse_links(source, name)
        _refuse_links(folder, name)
    if (folder / MANIFEST).exists():
        earlier = read_manifest(folder)
        # The others have been replaced already, by a save that was then interrupted.
        leaving = [name for name in earlier.files if name in arriving or name not in new]
        check_unedited(folder, earlier, leaving)
        arriving -= earlier.files.keys()
    for name in sorted(arriving):
        path = folder / name
        obstacle = path if os.path.lexists(path) else next(filter(Path.is_file, path.parents), None)
        if obstacle:
            raise CheckpointError(f"will not overwrite {obstacle}, which no earlier save wrote; {_FIX}")


def check_unedited(folder: Path, earlier: Manifest, names: Iterable[str]) -> None:
    """Raise if one of these files of the earlier save was edited, and so has become the user's."""
    # These are the earlier model itself, and saving again is how damage to them is mended.
    config = Path(earlier.model.config_folder, "config.json").as_posix()
    indexes = (name for name in earlier.files if name.endswith(".safetensors.index.json"))
    model = {*earlier.tensor_files, *indexes, config, "model_index.json"}
    for name in names:
        _refuse_links(folder, name)
        path = folder / name
        if name not in model and path.exists() and not is_as_saved(path, earlier.files[name]):
            raise CheckpointError(f"will not overwrite {path}, which was edited after saving; {_FIX}")


def check_empty(path: Path) -> None:
    if path.is_file() or (path.is_dir() and any(path.iterdir())):
        raise UsageError(f"{path} is not empty, and an export overwrites nothing; give a new folder")


def results_in(folder: Path) -> list[str]:
    """The names of the recipe and the reports that a reader would take to describe the model in `folder`."""
    names = (RECIPE, *_REPORTS) if (folder / _REPORTS[0]).is_file() else (RECIPE,)
    return [name for name in names if (folder / name).is_file()]


def free_subfolder(folder: Path) -> Path:
    """Where `set_aside` will put its files."""
    candidates = (folder / f"earlier-{number}" for number in itertools.count(1))
    return next(path for path in candidates if not os.path.lexists(path))


def set_aside(folder: Path, names: Sequence[str]) -> None:
    """Move those of the files that exist to a new subfolder. A recipe may have taken hours to find."""
    if present := [name for name in names if (folder / name).exists()]:
        aside = free_subfolder(folder)
        aside.mkdir()
        for name in present:
            (folder / name).rename(aside / name)
        warnings.warn(describe_set_aside(aside), stacklevel=2)


def describe_set_aside(aside: Path) -> str:
    names = ", ".join(sorted(path.name for path in aside.iterdir()))
    return f"moved what described an earlier model ({names}) to {aside}"


def _refuse_links(folder: Path, name: str) -> None:
    """A linked subfolder would lead a write or a deletion out of `folder`."""
    for parent in Path(name).parents[:-1]:
        if (folder / parent).is_symlink():
            raise CheckpointError(f"will not save through the link {folder / parent}; {_FIX}")
