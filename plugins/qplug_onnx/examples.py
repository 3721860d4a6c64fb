"""Finds the call that a model is traced on, and the sizes at which the trace must hold too."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import PreTrainedModel

import qplug
from qplug_onnx.calls import named_arguments
from qplug_onnx.companion_files import tokenizer_of

# torch takes a size of 1 for a constant.
_BATCH, _LENGTH, _SIDE = 2, 7, 224
_MAX_PROBED_LENGTH = 8192
_GIVE_EXAMPLE = "pass companions={'example_inputs': batch} to qplug.export, or use --model file.py:function"


@dataclass(frozen=True, eq=False)
class Axis:
    """An axis that is to be free, and that inputs may share. The trace must hold at all of its `sizes`."""

    name: str
    sizes: Sequence[int]


@dataclass(frozen=True)
class Example:
    """`inputs` become the graph's, and `settings` are the other arguments. `axes` are by input and place."""

    inputs: dict[str, Tensor]
    axes: dict[str, dict[int, Axis]]
    settings: dict[str, Any] = field(default_factory=dict)


def example_for(model: Any, companions: Mapping[str, Any], batch: Any) -> Example:
    """Take the user's batch where the model implies none. Raises `UsageError` if it cannot be traced."""
    name, parameters = type(model).__name__, inspect.signature(model.forward).parameters
    given = {} if batch is None else named_arguments(model, batch)
    if isinstance(model, PreTrainedModel):
        if model.can_generate():
            raise qplug.UsageError(
                f"onnx holds encoders, and {name} generates; export it as gguf or compressed-tensors"
            )
        settings = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
        if model.main_input_name == "input_ids" and "pixel_values" not in parameters:
            return Example(*_text(model, tokenizer_of(companions)), settings)
        if model.main_input_name == "pixel_values" and "input_ids" not in parameters and not given:
            given = _picture(model.config, companions.get("processor"))
    elif isinstance(model, nn.Sequential) and hasattr(model, "save_pretrained"):
        raise qplug.UsageError(f"onnx holds the transformer of a {name}; quantize model[0], and nothing else")
    tensors = {key: _for_tracing(value) for key, value in given.items() if isinstance(value, Tensor)}
    if not tensors:
        raise qplug.UsageError(f"onnx traces {name} on a call with tensors, and has none; {_GIVE_EXAMPLE}")
    if nested := [key for key, value in given.items() if isinstance(value, Mapping | list | tuple)]:
        raise qplug.UsageError(
            f"onnx takes no argument that is a container; split {nested[0]!r} into tensors"
        )
    if all(each.shape[:1] == (1,) for each in tensors.values()):
        tensors = {key: torch.cat([each] * _BATCH) for key, each in tensors.items()}
    axes = {key: _axes_of(each) for key, each in tensors.items()}
    return Example(tensors, axes, {key: value for key, value in given.items() if key not in tensors})


def _text(model: Any, tokenizer: Any) -> tuple[dict[str, Tensor], dict[str, dict[int, Axis]]]:
    config, parameters = model.config, inspect.signature(model.forward).parameters
    tokens = torch.arange(_BATCH * _LENGTH).view(_BATCH, _LENGTH) % config.vocab_size
    inputs = {"input_ids": tokens}
    if "attention_mask" in parameters:
        inputs["attention_mask"] = torch.ones_like(tokens)
    has_types = "token_type_ids" in parameters and getattr(config, "type_vocab_size", 0) > 1
    if has_types and (tokenizer is None or "token_type_ids" in tokenizer("a", "b")):
        inputs["token_type_ids"] = torch.zeros_like(tokens)
    # Some models reserve two positions, and others take texts longer than they state.
    longest = min(getattr(config, "max_position_embeddings", None) or 512, _MAX_PROBED_LENGTH) - 2
    lengths = [*range(2, min(longest, 10)), longest // 2, longest]
    axes = {0: _axis("batch_size", _BATCH), 1: Axis("sequence_length", lengths)}
    return inputs, dict.fromkeys(inputs, axes)


def _picture(config: Any, processor: Any) -> dict[str, Any]:
    if processor is not None:
        return dict(processor(images=[Image.new("RGB", (_SIDE, _SIDE), "gray")], return_tensors="pt"))
    size = getattr(config, "image_size", _SIDE)
    sides = (size, size) if isinstance(size, int) else size
    return {"pixel_values": torch.zeros(1, getattr(config, "num_channels", 3), *sides)}


def _for_tracing(tensor: Tensor) -> Tensor:
    """Copy it, since two arguments that are one tensor would become one input."""
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def _axes_of(tensor: Tensor) -> dict[int, Axis]:
    """Go by the usual layouts: images, and rows or sequences of tokens or of features."""
    names = {0: "batch_size"} if tensor.ndim else {}
    if tensor.ndim == 4:
        names |= {2: "height", 3: "width"}
    elif tensor.ndim > 1:
        names[1] = "sequence_length"
    return {place: _axis(name, tensor.shape[place]) for place, name in names.items()}


def _axis(name: str, size: int) -> Axis:
    return Axis(name, (size + 1, 2 * size + 1))
