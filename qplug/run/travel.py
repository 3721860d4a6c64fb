"""Makes a job's model fit the pool that will run it: its device, and the user's files where it finds them."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from qplug.inputs.questions import is_question_file, task_names
from qplug.run.inspection import Candidate
from qplug.run.jobs import ModelSpec
from qplug.workers.interface import Pool

# The settings that may name a file or a folder. They may also name what every machine can download.
_DATA = ("data", "calibration")
# These mean the built-in models beside a folder of the same name that holds no model, such as an `--out`.
_BUILT_IN = ("unet", "unet-small", "unet-xl", "llama-8b", "flux", "vit-large", "vit-base")
_MODEL_FILES = ("config.json", "model_index.json")


def model_for(pool: Pool, model: ModelSpec) -> ModelSpec:
    data = {
        name: pool.carry(path) for name in _DATA if (path := getattr(model.settings, name)) and _exists(path)
    }
    if model.settings.tasks:
        names = task_names(model.settings.tasks)
        data["tasks"] = ",".join(pool.carry(name) if is_question_file(name) else name for name in names)
    out = model.settings.out and str(pool.products)
    settings = replace(model.settings, out=out, **data)  # type: ignore[arg-type]
    ref = model.ref and _ref_for(pool, model.ref)
    return replace(model, ref=ref, device=pool.device or model.device, settings=settings)


def candidate_for(pool: Pool, candidate: Candidate) -> Candidate:
    return replace(candidate, file=pool.carry(candidate.name)) if candidate.recipe else candidate


def _ref_for(pool: Pool, ref: str) -> str:
    file, _, function = (ref, "", "") if ref.endswith(".py") else ref.rpartition(":")
    if file.endswith(".py") and _exists(file):
        there = pool.carry(file, imported_neighbours)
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
            sources = [script.parent / f"{name}.py", *sorted((script.parent / name).rglob("*.py"))]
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
