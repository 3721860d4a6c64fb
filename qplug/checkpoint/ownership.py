"""What a save may replace in its folder. Importing this imports no torch.

`qplug.save` replaces only what an earlier save wrote. `save_pretrained` shares its folder, as the libraries'
own does: it replaces the model that is there, whoever wrote it, and leaves all else.
"""

from __future__ import annotations

import itertools
import os
import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from qplug.checkpoint.manifest import MANIFEST, Manifest, is_as_saved, read_manifest
from qplug.checkpoint.switching import shows_nothing
from qplug.errors import CheckpointError

RECIPE = "recipe.toml"
_REPORTS = ("report.json", "report.md", "report.csv", "report.html")
_FIX = "move it away or name another folder"


def check_replaceable(source: Path, folder: Path) -> None:
    """Raise unless the save in `source` can take the place of that in `folder` with no loss to the user."""
    new = read_manifest(source)
    arriving = {name for name in new.files if (source / name).exists()}
    for name in arriving:
        _refuse_links(source, name)
    earlier = read_manifest(folder) if (folder / MANIFEST).exists() else None
    if new.shares_folder:
        _check_sharing(new, earlier, folder)
        return
    if earlier:
        # The others have been replaced already, by a save that was then interrupted.
        check_unedited(
            folder, earlier, [name for name in earlier.files if name in arriving or name not in new.files]
        )
    check_vacant(folder, arriving, earlier.files if earlier else ())


def check_vacant(folder: Path, names: Iterable[str], replaceable: Collection[str]) -> None:
    """Raise if anything but the `replaceable` files stands where files of these names are to go."""
    for name in sorted(names):
        _refuse_links(folder, name)
        path = folder / name
        obstacle = path if os.path.lexists(path) else next(filter(Path.is_file, path.parents), None)
        if obstacle and name not in replaceable and not shows_nothing(obstacle):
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


def outdated(new: Manifest, folder: Path) -> set[str]:
    """Name the files in `folder` that go when the save of this manifest takes its place there."""
    if not new.shares_folder:
        earlier = read_manifest(folder).files if (folder / MANIFEST).exists() else {}
        return earlier.keys() - new.files.keys()
    tag = re.escape(f".{new.variant}") if new.variant else ""
    stem = "(model|diffusion_pytorch_model)"
    weights = rf"{stem}{tag}(-\d+-of-\d+)?\.safetensors|{stem}\.safetensors\.index{tag}\.json"
    pattern = re.compile(rf"{weights}|qplug-.*\.safetensors(\.index\.json)?|qplug\.json")
    homes = {folder, *(folder / Path(name).parent for name in new.files if name.endswith(".safetensors"))}
    found = [path for home in homes for path in home.glob("*") if pattern.fullmatch(path.name)]
    if new.model.config_folder != ".":
        # At the top of a pipeline's folder only the buffers are the save's own.
        found = [path for path in found if path.parent != folder or path.name.startswith("qplug-buffers")]
    return {path.relative_to(folder).as_posix() for path in found} - {*new.files, MANIFEST}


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


def _check_sharing(new: Manifest, earlier: Manifest | None, folder: Path) -> None:
    check_vacant(folder, new.files, {name for name in new.files if (folder / name).is_file()})
    # A folder has one manifest and one list of compressed layers, so the earlier tensors would not load.
    kept = set(earlier.tensor_files if earlier else ()) - new.files.keys() - outdated(new, folder)
    if others := sorted(name for name in kept if (folder / name).exists()):
        raise CheckpointError(f"{folder} holds another save, with {others[0]}; {_FIX}")


def _refuse_links(folder: Path, name: str) -> None:
    """A linked subfolder would lead a write or a deletion out of `folder`."""
    for parent in Path(name).parents[:-1]:
        if (folder / parent).is_symlink():
            raise CheckpointError(f"will not save through the link {folder / parent}; {_FIX}")
