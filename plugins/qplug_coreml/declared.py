"""Reads the inputs that a Core ML model declares, and makes seeded values for them."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from coremltools.proto.FeatureTypes_pb2 import ArrayFeatureType, ImageFeatureType
from PIL import Image

import qplug
from qplug_coreml.options import COMPILED_SUFFIX
from qplug_coreml.package import read_spec

# Pillow's modes, by the names of Core ML's colour spaces in a package and in a compiled model.
_IMAGE_MODES = {
    "RGB": "RGB",
    "BGR": "RGB",
    "GRAYSCALE": "L",
    "GRAYSCALE_FLOAT16": "F",
    "GRAYSCALE16HALF": "F",
}
_MIL_SIGNATURE = re.compile(r"func main<\w+>\((.*?)\)\s*(\[.*\])?\s*\{")
_MIL_INPUT = re.compile(r"(?<!<)tensor<(\w+), *(\[[\d, ?]*\])> (\w+)")
# Such as ("DefaultShapes", {{"ids", [1, 8]}, {"mask", [1, 8]}}), in an attribute that follows the signature.
_MIL_DEFAULT_SHAPES = re.compile(r'"DefaultShapes", *\{(.*?\})\}')
_MIL_NAMED_SHAPE = re.compile(r'"(\w+)", *(\[[\d, ]*\])')


@dataclass(frozen=True)
class Input:
    """`kind` is "float", "int" or a Pillow mode. An image's shape is (height, width), and a number's ()."""

    name: str
    kind: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Declaration:
    """The required inputs, in order, and whether a prediction needs a state."""

    inputs: tuple[Input, ...]
    stateful: bool


def read_declaration(model: Path) -> Declaration:
    if model.suffix != COMPILED_SUFFIX:
        return _from_spec(read_spec(model).description)
    # Xcode's compiler writes metadata.json, but the one in the framework does not.
    for name, parse in (("metadata.json", _from_metadata), ("model.mil", _from_program_text)):
        if (model / name).exists():
            try:
                return parse((model / name).read_text(encoding="utf-8"))
            except (ValueError, LookupError, TypeError) as error:
                raise qplug.QplugError(f"{model / name} is damaged; compile the model again") from error
    raise qplug.QplugError(f"{model} declares no inputs; compile it with `xcrun coremlcompiler compile`")


def make_inputs(declaration: Declaration, seed: int) -> dict[str, Any]:
    """A value depends only on the seed and its own declaration, so like models get the same inputs."""
    return {
        declared.name: _make_value(declared, np.random.default_rng([seed % 2**64, *declared.name.encode()]))
        for declared in declaration.inputs
    }


def _make_value(declared: Input, generator: np.random.Generator) -> Any:
    if declared.kind in _IMAGE_MODES.values():
        pixels = generator.integers(0, 256, (*declared.shape, 3), np.uint8)
        return Image.fromarray(pixels).convert(declared.kind)
    values: Any
    if "mask" in declared.name.lower():
        values = np.ones(declared.shape)
    elif declared.kind == "int":
        # The size of a vocabulary is not declared, and 0 and 1 lie within any.
        values = generator.integers(0, 2, declared.shape)
    else:
        values = generator.standard_normal(declared.shape)
    values = values.astype(np.int32 if declared.kind == "int" else np.float32)
    return values if declared.shape else values.item()


def _from_spec(description: Any) -> Declaration:
    functions = {function.name: function for function in description.functions}
    description = functions.get(description.defaultFunctionName, description)
    inputs = (_from_feature(feature) for feature in description.input if not feature.type.isOptional)
    return Declaration(tuple(inputs), stateful=bool(description.state))


def _from_feature(feature: Any) -> Input:
    match feature.type.WhichOneof("Type"):
        case "multiArrayType":
            array = feature.type.multiArrayType
            kind = _number_kind(ArrayFeatureType.ArrayDataType.Name(array.dataType))
            enumerated = next((choice.shape for choice in array.enumeratedShapes.shapes), None)
            smallest = [max(size.lowerBound, 1) for size in array.shapeRange.sizeRanges]
            if shape := array.shape or enumerated or smallest:
                return Input(feature.name, kind, tuple(shape))
        case "imageType":
            image = feature.type.imageType
            mode = _IMAGE_MODES[ImageFeatureType.ColorSpace.Name(image.colorSpace)]
            return Input(feature.name, mode, (image.height, image.width))
        case "int64Type" | "doubleType" as number:
            return Input(feature.name, _number_kind(number), ())
    raise _cannot_make(feature.name)


def _from_metadata(text: str) -> Declaration:
    metadata = json.loads(text)[0]
    inputs = (_from_schema(entry) for entry in metadata["inputSchema"] if entry.get("isOptional") != "1")
    return Declaration(tuple(inputs), stateful=bool(metadata.get("stateSchema")))


def _from_schema(entry: dict[str, str]) -> Input:
    match entry["type"]:
        case "MultiArray" if shape := json.loads(entry["shape"]):
            return Input(entry["name"], _number_kind(entry["dataType"]), tuple(shape))
        case "Image":
            mode = _IMAGE_MODES[entry["colorspace"].upper()]
            return Input(entry["name"], mode, (int(entry["height"]), int(entry["width"])))
        case "Int64" | "Double" as number:
            return Input(entry["name"], _number_kind(number), ())
    raise _cannot_make(entry["name"])


def _from_program_text(text: str) -> Declaration:
    ((signature, attributes),) = _MIL_SIGNATURE.findall(text)
    defaults = dict(_MIL_NAMED_SHAPE.findall("".join(_MIL_DEFAULT_SHAPES.findall(attributes))))
    inputs = []
    for data_type, shape, name in _MIL_INPUT.findall(signature):
        shape = defaults.get(name, shape)
        if "?" in shape:
            raise _cannot_make(name)
        inputs.append(Input(name, _number_kind(data_type), tuple(json.loads(shape))))
    return Declaration(tuple(inputs), stateful="state<" in signature)


def _number_kind(data_type: str) -> str:
    return "int" if "int" in data_type.lower() else "float"


def _cannot_make(name: str) -> qplug.QplugError:
    return qplug.QplugError(f"the input {name!r} must be a number, an image or an array with a default shape")
