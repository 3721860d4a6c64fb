"""Runs an ONNX graph in ONNX Runtime, under the call and the outputs of the model that it was made from."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor
from torch.utils import _pytree

import qplug
from qplug_onnx.calls import argument_names, named_tensors
from qplug_onnx.graph_files import files_of, find_graph, read_graph

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_ONLY_FATAL_LOGS = 4
# What transformers takes these inputs to be when a call leaves them out.
_DEFAULTS = {"attention_mask": 1, "token_type_ids": 0}
# sentence-transformers' own exports use this name.
_SYNONYMS = {"token_embeddings": "last_hidden_state"}


def open_graph(path: Path, device: torch.device, *, stays_mapped: bool = False) -> Any:
    """Load a graph with as many threads as torch has.

    stays_mapped: whether external data is used where it lies, which is slower and takes no memory.
    """
    if device.type not in ("cpu", "cuda"):
        raise qplug.UsageError(
            f"qplug runs ONNX Runtime on a CPU or with CUDA, not on {device}; use --device cpu"
        )
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), _ONLY_FATAL_LOGS
    # Threads that spun on after a call would take the cores from the model that is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if stays_mapped:
        # Both would make copies of the weights.
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    on_gpu = device.type == "cuda"
    if not on_gpu or _CUDA in onnxruntime.get_available_providers():
        providers = [(_CUDA, {"device_id": device.index or 0})] * on_gpu + [(_CPU, {})]
        session = onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)
        # Without CUDA's libraries it goes on with the CPU alone.
        if not on_gpu or _CUDA in session.get_providers():
            return session
    raise qplug.UsageError(
        "ONNX Runtime cannot use CUDA here; replace onnxruntime with onnxruntime-gpu, or use --device cpu"
    )


class OnnxSession(qplug.Session):
    def __init__(self, path: Path, workload: qplug.Workload, device: torch.device) -> None:
        path = find_graph(path)
        graph = read_graph(path)
        notes = ("operators without a CUDA kernel, such as INT8 products, ran on the CPU",)
        implementation = f"onnxruntime {onnxruntime.__version__} ({device.type})"
        super().__init__(implementation, notes * (device.type == "cuda"), files_of(path, graph))
        self._dtypes = {each.name: each.dtype.numpy() for each in graph.inputs if not each.is_initializer()}
        self._names = argument_names(workload.model, len(workload.args))
        call = self._named(workload.args, workload.kwargs)
        with torch.no_grad():
            original = qplug.run_batch(workload.model, call)
        feed = self._feed(call)
        try:
            self._session = open_graph(path, device)
            outputs = dict(
                zip((each.name for each in graph.outputs), self._session.run(None, feed), strict=True)
            )
        except qplug.QplugError:
            raise
        # ONNX Runtime's errors have no common base.
        except Exception as error:
            raise qplug.UsageError(
                f"ONNX Runtime cannot run {path} on this model's inputs: {error}"
            ) from error
        self._sources = _matched(path, outputs, named_tensors(original))
        self._rebuild = _Rebuilder(original, list(self._sources))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        arrays = self._session.run(list(self._sources.values()), self._feed(self._named(args, kwargs)))
        return self._rebuild(list(map(torch.from_numpy, arrays)))

    def close(self) -> None:
        self._session = None

    def _named(self, args: tuple[Any, ...], kwargs: Any) -> dict[str, Any]:
        return {**dict(zip(self._names, args, strict=False)), **kwargs}

    def _feed(self, call: dict[str, Any]) -> dict[str, Any]:
        given = {name: _array(value) for name, value in call.items() if isinstance(value, Tensor)}
        if len(given) == len(self._dtypes) == 1:
            given = dict(zip(self._dtypes, given.values(), strict=True))
        feed = {}
        for name, dtype in self._dtypes.items():
            if name in given:
                feed[name] = given[name].astype(dtype, copy=False)
            elif name in _DEFAULTS and "input_ids" in given:
                feed[name] = np.full(given["input_ids"].shape, _DEFAULTS[name], dtype)
            else:
                raise qplug.UsageError(
                    f"the graph takes {name}, but this model's call has {', '.join(given)}"
                )
        return feed


class _Rebuilder:
    """Puts tensors into the form of the original's output. A mapping may lack those that the graph does."""

    def __init__(self, original: Any, names: list[str]) -> None:
        self._names, self._class = names, type(original)
        self._is_flat = isinstance(original, dict) and original.keys() >= set(names)
        leaves, self._layout = _pytree.tree_flatten(original)
        self._are_tensors = [isinstance(each, Tensor) for each in leaves]
        if not self._is_flat and len(names) < sum(self._are_tensors):
            raise qplug.UsageError(
                f"the graph gives {len(names)} of this model's {sum(self._are_tensors)} outputs"
            )

    def __call__(self, tensors: list[Tensor]) -> Any:
        if self._is_flat:
            return self._class(**dict(zip(self._names, tensors, strict=True)))
        rest = iter(tensors)
        return self._layout.unflatten([next(rest) if each else None for each in self._are_tensors])


def _array(tensor: Tensor) -> Any:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _matched(path: Path, outputs: dict[str, Any], wanted: dict[str, Tensor]) -> dict[str, str]:
    """Map the original's outputs to the graph's by their names, or in order if no name is shared."""
    offered = {_SYNONYMS.get(name, name): name for name in outputs} | {name: name for name in outputs}
    sources = {name: offered[name] for name in wanted if name in offered}
    sources = sources or dict(zip(wanted, outputs, strict=False))
    for name, source in sources.items():
        if (found := list(np.shape(outputs[source]))) != list(wanted[name].shape):
            raise qplug.UsageError(
                f"{path} is another model: its {source} has the shape {found}, "
                f"and this model's {name} has {list(wanted[name].shape)}"
            )
    return sources
