"""In place of a Mac: an FP32 interpreter of packages, behind Core ML's binding."""

import platform
import shutil
import sys
import tempfile
import types
from pathlib import Path

import coremltools as ct
import numpy as np
import torch
from coremltools.converters.mil import Builder
from coremltools.converters.mil.frontend.milproto.load import load
from coremltools.converters.mil.mil import Function
from coremltools.converters.mil.mil.types import fp16
from torch.nn import functional

import qplug
from qplug_coreml.hooks import qplug_export_model
from qplug_coreml.options import Options


def export(workload, folder, repeats=3, **options):
    """One variant of the run that `folder` stands for."""
    scratch = folder / "scratch"
    scratch.mkdir(exist_ok=True)
    destination = Path(tempfile.mkdtemp(dir=folder))
    return qplug_export_model(workload, Options(**options), destination, scratch, qplug.Settings(), repeats)


def figures(row):
    return {metric.name: metric.value for metric in row.metrics}


def reload(package):
    """The main function of a package, as coremltools itself reads it."""
    model = ct.models.MLModel(str(package), skip_model_load=True)
    spec = model.get_spec()
    return load(spec, spec.specificationVersion, model.weights_dir).functions["main"]


def lookups(package):
    return [op for op in reload(package).operations if op.op_type == "constexpr_lut_to_dense"]


def _conv(x, weight, strides, pad_type, pad, dilations, groups, bias=None):
    assert pad_type in ("valid", "custom")
    padded = functional.pad(x, pad.reshape(-1, 2).flip(0).flatten().tolist())
    convolve = functional.conv2d if x.ndim == 4 else functional.conv1d
    return convolve(padded, weight, bias, strides.tolist(), 0, dilations.tolist(), int(groups))


# coremltools can evaluate most operations on constants. These it cannot.
_IN_TORCH = {
    "conv": _conv,
    "reduce_mean": lambda x, axes, keep_dims: x.mean(axes.tolist(), bool(keep_dims)),
    "reduce_l2_norm": lambda x, axes, keep_dims: x.norm(2, axes.tolist(), bool(keep_dims)),
    "silu": lambda x: functional.silu(x),
    "gather_nd": lambda x, indices, **_: x[indices.long().unbind(-1)],
    "upsample_nearest_neighbor": lambda x, scale_factor_height, scale_factor_width: functional.interpolate(
        x, scale_factor=(float(scale_factor_height), float(scale_factor_width))
    ),
}


def _widen(value):
    if isinstance(value, str):
        return {"fp16": "fp32", "int16": "int32", "uint16": "int32"}.get(value, value)
    wider = {"float16": np.float32, "int16": np.int32, "uint16": np.int32}.get(np.asarray(value).dtype.name)
    return value.astype(wider) if wider else value


def _evaluate(op, values):
    if op.op_type == "const":
        return [op.outputs[0].val]
    if op.op_type.startswith("constexpr_"):
        return [op.materialized_val_inference()]
    operands = {
        key: [values[item] for item in var] if isinstance(var, tuple | list) else values[var]
        for key, var in op.inputs.items()
    }
    if op.op_type in _IN_TORCH:
        tensors = {key: v if isinstance(v, str) else torch.tensor(v) for key, v in operands.items()}
        return [_IN_TORCH[op.op_type](**tensors).numpy()]
    results = getattr(Builder, op.op_type)(**operands)
    results = [var.val for var in (results if isinstance(results, tuple | list) else [results])]
    assert all(result is not None for result in results), f"add {op.op_type} to _IN_TORCH"
    return results


def _rounded(var, value):
    if var.dtype is not fp16:
        return value
    with np.errstate(over="ignore"):
        return value.astype(np.float16)


def interpret(package, inputs, *, rounding=False):
    """With `rounding`, each result that the package declares as FP16 is rounded to that, and may overflow."""
    function = reload(package)
    assert {name: var.shape for name, var in function.inputs.items()} == {
        name: value.shape for name, value in inputs.items()
    }
    values = {var: _widen(inputs[name]) for name, var in function.inputs.items()}
    with Function({}, opset_version=ct.target.iOS18):
        for op in function.operations:
            for var, value in zip(op.outputs, _evaluate(op, values), strict=True):
                values[var] = _widen(_rounded(var, value) if rounding else value)
    return {var.name: values[var] for var in function.outputs}


def pretend_macos(monkeypatch, release="15.1"):
    """Put a double in place of the native binding, below coremltools' Python. Returns the models it loads."""
    loaded = []

    class Proxy:
        def __init__(self, path, compute_units, function_name, optimization_hints, asset):
            assert path.endswith(".mlmodelc")
            self.package, self.compute_units, self.calls = Path(path, "source.mlpackage"), compute_units, 0
            if not self.package.exists():
                raise RuntimeError("Unable to load model")
            loaded.append(self)

        @staticmethod
        def compileModel(path):
            compiled = tempfile.mkdtemp(suffix=".mlmodelc")
            shutil.copytree(path, Path(compiled, "source.mlpackage"))
            return compiled

        def predict(self, inputs, state):
            self.calls += 1
            if self.calls == 1:
                self.outputs = interpret(self.package, inputs)
            return self.outputs

    version = tuple(map(int, release.split(".")))
    monkeypatch.setattr(platform, "mac_ver", lambda: (release, ("", "", ""), "arm64"))
    monkeypatch.setitem(
        sys.modules, "coremltools.libcoremlpython", types.SimpleNamespace(_MLModelProxy=Proxy)
    )
    monkeypatch.setattr("coremltools.models._compiled_model._MLModelProxy", Proxy)
    monkeypatch.setattr("coremltools.models._compiled_model._macos_version", lambda: version)
    monkeypatch.setattr("coremltools.models.utils._macos_version", lambda: version)
    return loaded
