"""The runtime `onnxruntime`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import qplug
from qplug_onnx.packages import missing

if TYPE_CHECKING:
    import torch


@qplug.hookimpl
def qplug_describe_runtime() -> qplug.Runtime:
    return qplug.Runtime(
        format="onnx",
        tasks=("classifier", "encoder", "vision", "other"),
        variants=("dense", "dense:rotate=false", "dense:embeddings=true", "int4"),
        suffix=".onnx",
        missing=missing("onnx", "onnxruntime", "onnxscript"),
    )


@qplug.hookimpl
def qplug_inspect_model(path: Path) -> qplug.ModelFacts:
    from qplug_onnx.graph_files import find_graph, read_graph, sizes_in

    return qplug.ModelFacts(sizes_in(read_graph(find_graph(path))))


@qplug.hookimpl
def qplug_open_model(path: Path, workload: qplug.Workload, device: torch.device) -> qplug.Session:
    from qplug_onnx.session import OnnxSession

    return OnnxSession(path, workload, device)
