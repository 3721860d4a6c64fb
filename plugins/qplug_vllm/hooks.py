"""The runtime `vllm`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import qplug
from qplug_vllm.installation import find_python

if TYPE_CHECKING:
    import torch


@qplug.hookimpl
def qplug_describe_runtime() -> qplug.Runtime:
    try:
        find_python()
        missing = None
    except qplug.UsageError as error:
        missing = str(error)
    return qplug.Runtime(
        format="compressed-tensors",
        tasks=("causal-lm",),
        variants=("int4", "dense"),
        suffix=".safetensors",
        missing=missing,
        # vLLM fills a GPU with its cache.
        exclusive=True,
    )


@qplug.hookimpl
def qplug_open_model(
    path: Path, workload: qplug.Workload, device: torch.device, scratch: Path
) -> qplug.Session:
    from qplug_vllm.session import VllmSession

    return VllmSession(path, workload, device, scratch)
