"""Finds the graph in anyone's file or folder, and reads what it says about its model."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

import qplug

GRAPH = "onnx/model.onnx"
# A protocol buffer holds less than 2 GiB, and the nodes need some of that.
MAX_INLINE_BYTES = 2**31 - 2**26
_LOOK_UPS = ("Gather", "GatherBlockQuantized")


def find_graph(path: Path) -> Path:
    if not path.is_dir():
        return path
    found = sorted(path.rglob("*.onnx"))
    usual = [path / name for name in (GRAPH, Path(GRAPH).name) if path / name in found]
    if usual or len(found) == 1:
        return (usual or found)[0]
    listed = ", ".join(str(each.relative_to(path)) for each in found)
    raise qplug.UsageError(
        f"{path} holds {listed}; name one of them" if found else f"{path} has no .onnx file"
    )


def read_graph(path: Path) -> ir.Graph:
    try:
        graph = ir.load(path, format="protobuf").graph
    except (DecodeError, OSError) as error:
        raise qplug.UsageError(f"{path} is no whole ONNX file ({error}); fetch or export it again") from error
    if not graph.outputs:
        raise qplug.UsageError(f"{path} holds no graph; fetch or export it again")
    if absent := [each for each in files_of(path, graph) if not each.is_file()]:
        raise qplug.UsageError(f"{path} keeps its weights in {absent[0].name}; put that file beside it")
    return graph


def files_of(path: Path, graph: ir.Graph) -> list[Path]:
    """List a graph's own file and those of its external data."""
    tensors = (value.const_value for value in graph.initializers.values())
    locations = {each.location for each in tensors if isinstance(each, ir.ExternalTensor)}
    return [path, *sorted(path.parent / each for each in locations)]


def sizes_in(graph: ir.Graph) -> dict[str, int]:
    """Give the vocabulary and the width, where the graph shows them."""
    sizes = {}
    for tokens in (each for each in graph.inputs if each.name == "input_ids"):
        for reader in tokens.consumers():
            if reader.op_type in _LOOK_UPS and (table := reader.inputs[0].const_value) is not None:
                sizes["vocab_size"] = table.shape[0]
    for states in (each for each in graph.outputs if each.name == "last_hidden_state"):
        if states.shape is not None and len(states.shape) == 3 and isinstance(states.shape[2], int):
            sizes["hidden_size"] = states.shape[2]
    return sizes
