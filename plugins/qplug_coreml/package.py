"""Reads and rewrites an `.mlpackage`, one tensor at a time.

A package holds a protobuf program and a file of blobs, which the program's constants point into. coremltools'
own passes load all of both into a Python graph; here only the tensor at hand is in memory.
"""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from coremltools.converters.mil.backend.mil.helper import create_file_value_tensor
from coremltools.libmilstoragepython import _BlobStorageReader, _BlobStorageWriter
from coremltools.proto import MIL_pb2, Model_pb2
from numpy.typing import NDArray

import qplug
from qplug_coreml.kmeans import Halves

LOOKUP = "constexpr_lut_to_dense"
_BLOBS = "weights/weight.bin"


@dataclass(frozen=True)
class Palette:
    """A weight as `indices` (of its shape) into `tables` [groups, 2 ** nbits], the groups along `axis`."""

    tables: Halves
    indices: NDArray[np.uint8]
    axis: int

    def decode(self) -> Halves:
        groups = np.split(self.indices, len(self.tables), self.axis)
        return np.concatenate([t[group] for t, group in zip(self.tables, groups, strict=True)], self.axis)


def size_on_disk(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def program_file(folder: Path) -> Path:
    # coremltools' reader rewrites the manifest on closing, and a user's package must stay as it is.
    try:
        manifest = json.loads((folder / "Manifest.json").read_bytes())
        return folder / "Data" / str(manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise qplug.QplugError(f"{folder} has no valid Manifest.json; save the package again") from error


def read_spec(folder: Path) -> Any:
    """The package's `Model` message."""
    file = program_file(folder)
    try:
        return Model_pb2.Model.FromString(file.read_bytes())
    except Exception as error:
        raise qplug.QplugError(f"{file} is missing or damaged; save the package again") from error


class Package:
    """A package that qplug converted: one function, for iOS 18, with one file of blobs."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._spec = read_spec(folder)
        self._blob_file = program_file(folder).parent / _BLOBS
        self._reader = _BlobStorageReader(str(self._blob_file))
        self.operations = {operation.outputs[0].name: operation for operation in _operations(self._spec)}

    def read(self, name: str) -> Halves:
        """An FP16 constant, decoded if it is palettized."""
        operation = self.operations[name]
        if operation.type != LOOKUP:
            return self._read_halves(operation.attributes["val"])
        tables, indices = (operation.inputs[key].arguments[0].value for key in ("lut", "indices"))
        *groups, size, _ = shape_of(tables)
        return Palette(
            self._read_halves(tables).reshape(-1, size),
            self._read_blob(indices).reshape(shape_of(indices)),
            int(np.argmax(groups)),
        ).decode()

    def write(self, folder: Path, palettize: Callable[[str], Palette | None]) -> None:
        """Write a copy in which each constant that `palettize` has a palette for is a lookup."""
        shutil.copytree(self.folder, folder, ignore=shutil.ignore_patterns(self._blob_file.name))
        writer = _BlobStorageWriter(str(folder / self._blob_file.relative_to(self.folder)))
        spec = read_spec(self.folder)
        for operation in _operations(spec):
            if (palette := palettize(operation.outputs[0].name)) is not None:
                _make_lookup(operation, palette, writer)
            elif "val" in operation.attributes and operation.attributes["val"].HasField("blobFileValue"):
                value = operation.attributes["val"]
                value.CopyFrom(_write_blob(writer, self._read_blob(value), shape_of(value), type_of(value)))
        program_file(folder).write_bytes(spec.SerializeToString())

    def _read_halves(self, value: Any) -> Halves:
        is_blob = value.HasField("blobFileValue")
        data = self._read_blob(value) if is_blob else value.immediateValue.tensor.bytes.values
        return np.frombuffer(data, np.float16).reshape(shape_of(value))

    def _read_blob(self, value: Any) -> NDArray[Any]:
        """Flat. FP16 comes as its bit patterns, and indices as one byte each."""
        read = getattr(self._reader, f"read_{_blob_type(type_of(value))}_data")
        return np.asarray(read(value.blobFileValue.offset))


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(dimension.constant.size for dimension in value.type.tensorType.dimensions)


def type_of(value: Any) -> str:
    """Such as "FLOAT16" or "UINT4"."""
    return str(MIL_pb2.DataType.Name(value.type.tensorType.dataType))


def main_block(spec: Any) -> Any:
    function = spec.mlProgram.functions["main"]
    return function.block_specializations[function.opset]


def _operations(spec: Any) -> Iterator[Any]:
    return (operation for operation in main_block(spec).operations if operation.outputs)


def _make_lookup(operation: Any, palette: Palette, writer: Any) -> None:
    """Turn a constant into a lookup in place. Its name stays, so its readers need no change."""
    groups, size = palette.tables.shape
    shape = palette.indices.shape
    table_shape = (*(groups if axis == palette.axis else 1 for axis in range(len(shape))), size, 1)
    indices = _write_blob(writer, palette.indices, shape, f"UINT{size.bit_length() - 1}")
    tables = _write_blob(writer, palette.tables.view(np.uint16), table_shape, "FLOAT16")
    operation.type = LOOKUP
    del operation.attributes["val"]
    operation.inputs["indices"].arguments.add(value=indices)
    operation.inputs["lut"].arguments.add(value=tables)


def _write_blob(writer: Any, data: NDArray[Any], shape: tuple[int, ...], data_type: str) -> Any:
    offset = getattr(writer, f"write_{_blob_type(data_type)}_data")(data.ravel())
    return create_file_value_tensor(f"@model_path/{_BLOBS}", offset, shape, MIL_pb2.DataType.Value(data_type))


def _blob_type(data_type: str) -> str:
    return {"FLOAT16": "fp16", "FLOAT32": "float"}.get(data_type, data_type.lower())
