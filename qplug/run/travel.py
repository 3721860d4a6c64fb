"""Makes a job's model fit the pool that will run it: its device, and the user's files where it finds them."""

from __future__ import annotations

import ast
import functools
import importlib.metadata
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from qplug.errors import UsageError
from qplug.inputs.dataset_splits import DatasetName
from qplug.inputs.files import is_data_file
from qplug.inputs.questions import is_question_file, task_names
from qplug.inputs.text_files import list_files
from qplug.measure.environment import DISTRIBUTION
from qplug.registry import METRICS, MODELS
from qplug.run.inspection import Candidate
from qplug.run.jobs import ModelSpec
from qplug.workers.interface import Pool

# The settings that may name a file or a folder. They may also name what every machine can download.
_DATA = ("data", "calibration")
# These mean the built-in models beside a folder of the same name that holds no model, such as an `--out`.
_BUILT_IN = (
    *("unet", "unet-small", "unet-xl", "flux", "vit-large", "vit-base", "llama-8b", "gpt-oss-20b"),
    *("qwen3-30b-a3b", "qwen3.5-35b-a3b", "qwen3.5-27b", "gemma4-31b", "gemma4-26b-a4b", "wan-14b"),
)
_MODEL_FILES = ("config.json", "model_index.json")


def model_for(pool: Pool, model: ModelSpec) -> ModelSpec:
    data = {
        name: _data_for(pool, path, model.ref) for name in _DATA if (path := getattr(model.settings, name))
    }
    if model.settings.tasks:
        names = task_names(model.settings.tasks)
        data["tasks"] = ",".join(pool.carry(name) if is_question_file(name) else name for name in names)
    out = model.settings.out and str(pool.products)
    settings = replace(model.settings, out=out, **data)  # type: ignore[arg-type]
    ref = model.ref and _ref_for(pool, model.ref)
    return replace(model, ref=ref, device=pool.device or model.device, settings=settings)


def candidate_for(pool: Pool, candidate: Candidate) -> Candidate:
    if candidate.is_given:
        return replace(candidate, file=given_for(pool, candidate.name))
    return replace(candidate, file=pool.carry(candidate.name)) if candidate.recipe else candidate


def given_for(pool: Pool, ref: str) -> str:
    return pool.locate(ref) if _exists(ref) else ref


def _data_for(pool: Pool, given: str, ref: str | None) -> str:
    path = given if _exists(given) or not (dataset := DatasetName.parse(given)) else dataset.name
    if not _exists(path):
        return given
    is_folder = Path(path).expanduser().is_dir()
    there = pool.carry(path, functools.partial(_data_files, ref=ref) if is_folder else None)
    return there + given.removeprefix(path)


def _data_files(folder: Path, ref: str | None) -> Iterator[tuple[Path, bool]]:
    """Hidden files stay. Of a file that no reader opens only the name goes, for the report's warning."""
    if may_read_any_data(ref):
        yield from ((file, True) for file in list_files(folder, set(), once=False))
        return
    for file in list_files(folder, set()):
        if is_data_file(file) and not file.is_file():
            raise UsageError(f"{file} is a stream or a link that leads nowhere; mend or remove it")
        yield file, is_data_file(file)


def may_read_any_data(ref: str | None) -> bool:
    """Whether the user's script or someone else's plugin gets the settings, and so may open their files."""
    if _script_of(ref or "")[0]:
        return True
    points = importlib.metadata.entry_points()
    plugins = [*points.select(group=MODELS), *points.select(group=METRICS)]
    return any(plugin.dist is None or plugin.dist.name != DISTRIBUTION for plugin in plugins)


def _script_of(ref: str) -> tuple[str, str]:
    """The file and the function of `file.py:function`. Both are empty for any other model."""
    file, _, function = (ref, "", "") if ref.endswith(".py") else ref.rpartition(":")
    return (file, function) if file.endswith(".py") else ("", "")


def _ref_for(pool: Pool, ref: str) -> str:
    file, function = _script_of(ref)
    if file and _exists(file):
        there = pool.carry(file, lambda script: ((each, True) for each in imported_neighbours(script)))
        return f"{there}:{function}" if function else there
    is_built_in = ref in _BUILT_IN and not any(Path(ref, name).is_file() for name in _MODEL_FILES)
    return pool.locate(ref) if _exists(ref) and not is_built_in else ref


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111 (Path's own raise for odd names)


def imported_neighbours(script: Path) -> list[Path]:
    """The modules and packages beside a script that it imports, itself or through them."""
    found = [script]
    for file in found:
        for name in _imported_names(file):
            package = script.parent / name
            # A link back to the script's folder is no reason to send all that lies there.
            inside = list_files(package, {script.parent.resolve()}, once=False) if package.is_dir() else ()
            sources = [script.parent / f"{name}.py", *(each for each in inside if each.suffix == ".py")]
            found += [source for source in sources if source.is_file() and source not in found]
    return found[1:]


def _imported_names(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, OSError):
        # The worker that imports it will say what is wrong.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
