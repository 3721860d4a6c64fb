"""Finds the interpreter that has vLLM, which often has an environment of its own."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import qplug

PYTHON_VARIABLE = "QPLUG_VLLM_PYTHON"
_MAX_SHEBANG_BYTES = 4096


def find_python() -> Path:
    """Return an absolute path whose links are kept, since they tell Python its environment."""
    if named := os.environ.get(PYTHON_VARIABLE):
        if not (found := shutil.which(Path(named).expanduser())):
            raise qplug.UsageError(
                f"{PYTHON_VARIABLE} is {named!r}, which is no program; name the `python` that has vLLM"
            )
        return Path(found).absolute()
    # A mere folder of that name has no origin.
    if (spec := importlib.util.find_spec("vllm")) and spec.origin:
        return Path(sys.executable)
    if (program := shutil.which("vllm")) and (found := _interpreter_of(Path(program).resolve())):
        return Path(found).absolute()
    raise qplug.UsageError(
        f"vLLM was not found; `pip install vllm`, or set {PYTHON_VARIABLE} to a `python` that has it"
    )


def _interpreter_of(program: Path) -> str | None:
    with program.open("rb") as file:
        words = os.fsdecode(file.readline(_MAX_SHEBANG_BYTES)).removeprefix("#!").split()
    named = next((word for word in words if Path(word).name.startswith("python")), None)
    # pyenv, and pip where a path has spaces, write a shell script, which lies beside its interpreter.
    return shutil.which(named or program.with_name("python"))
