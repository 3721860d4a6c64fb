"""The entry point of the runtime `llama.cpp`."""

from __future__ import annotations

import importlib.util
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import qplug
from qplug_llama_cpp.programs import PROGRAMS

if TYPE_CHECKING:
    import torch


@qplug.hookimpl
def qplug_describe_runtime() -> qplug.Runtime:
    return qplug.Runtime(
        "gguf",
        tasks=("causal-lm",),
        variants=("int4", "iq4_nl", "int8-weights"),
        suffix=".gguf",
        missing=_missing(),
        # llama-perplexity scores the second half of each window.
        context_share=0.5,
    )


@qplug.hookimpl
def qplug_inspect_model(path: Path) -> qplug.ModelFacts:
    from qplug_llama_cpp.files import facts_of, model_file

    return facts_of(model_file(path))


@qplug.hookimpl
def qplug_open_model(path: Path, device: torch.device, scratch: Path) -> qplug.Session:
    from qplug_llama_cpp.files import model_file
    from qplug_llama_cpp.session import LlamaSession

    return LlamaSession(model_file(path), device, scratch)


def _missing() -> str | None:
    if absent := [name for name in PROGRAMS if shutil.which(name) is None]:
        return f"{absent[0]} is not on the PATH: conda install -c conda-forge llama.cpp"
    if importlib.util.find_spec("gguf") is None:
        return "it needs the package gguf: pip install 'qplug-quant[gguf]'"
    return None
