"""The modules that replace `nn.Linear` and `nn.Conv2d`, and the checks on their saved tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import qplug
from qplug_int8.options import DenseOptions
from qplug_kernels.experts import runner
from qplug_kernels.experts.terms import Matrix, Storage
from qplug_kernels.int8 import dispatch
from qplug_kernels.int8.geometry import ConvGeometry
from qplug_kernels.int8.packing import check_contents, dequantize, empty_weights, load_rows
from qplug_kernels.int8.reference import TorchLinear
from qplug_kernels.int8.rotation import rotate
from qplug_kernels.int8.weights import K_ALIGNMENT, MAX_FEATURES, Int8Weights

_TENSOR_NAMES = ("values", "positions", "scale", "input_scale", "bias")


class Int8Layer(nn.Module):
    """What both layers share. `kernel` is the option as it was given, which is settled for each device."""

    kernel: str
    fusable = True
    rounds_attention = False
    releasable: str | None = "values"
    bias: Tensor | None

    def int8_weights(self) -> Int8Weights:
        raise NotImplementedError

    def export_codes(self) -> qplug.Codes:
        weights = self.int8_weights()
        return qplug.Codes(
            load_rows(weights, slice(None)),
            weights.scale[:, None],
            bits=8,
            rounds_inputs=True,
            input_scale=weights.input_scale,
            input_rotation=rotate(torch.eye(K_ALIGNMENT, device="cpu")) if weights.rotated else None,
            is_sparse=weights.sparse,
            is_by_tap=isinstance(self, nn.Conv2d),
        )

    def _weights(self, channels: int) -> Int8Weights:
        return _from_tensors({**self._buffers, "bias": self.bias}, channels)

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *args: Any) -> None:
        # The values are wrong without their own smoothing and rotation, so those come and go with them.
        if prefix + "values" in state:
            for name, blank in _optional_tensors(self.int8_weights()).items():
                if prefix + name not in state and name in self._buffers:
                    delattr(self, name)
                elif prefix + name in state and name not in self._buffers:
                    self.register_buffer(name, blank)
        super()._load_from_state_dict(state, prefix, *args)

    def extra_repr(self) -> str:
        sparse, smooth, rotate = (name in self._buffers for name in ("positions", "input_scale", "rotation"))
        return f"{super().extra_repr()}, {sparse=}, {smooth=}, {rotate=}, kernel={self.kernel}"


class Int8Linear(Int8Layer, qplug.QuantizedLinear):  # type: ignore[misc, override]
    @property
    def experts_runner(self) -> Any:
        return None if "positions" in self._buffers else runner.experts_runner

    def int8_weights(self) -> Int8Weights:
        return self._weights(self.in_features)

    def dequantize(self) -> Tensor:
        return dequantize(self.int8_weights()).flatten(1)

    def dequantize_rows(self, rows: Tensor) -> Tensor:
        weights = self.int8_weights()
        if weights.sparse:
            return super().dequantize_rows(rows)
        values, scale = weights.values.index_select(0, rows), weights.scale.index_select(0, rows)
        return dequantize(replace(weights, values=values, scale=scale)).flatten(1)

    def build_runner(self) -> qplug.Runner:
        return dispatch.linear_runner(self.int8_weights(), self.kernel)

    def expert_matrix(self) -> Matrix | None:
        """This layer as the experts' kernels read it, unless it is 2:4 sparse or runs on the reference."""
        weights = self.int8_weights()
        if weights.sparse or dispatch.choose_kernel(self.kernel, weights.values.device) == "reference":
            return None
        sizes = self.out_features, self.in_features, weights.padded_features
        storage = Storage("Int8Band", *sizes, rotates=weights.rotated, allows_wgmma=False)
        return Matrix(
            storage, TorchLinear(weights), weights.values, None, weights.scale, self.bias, weights.input_scale
        )


class Int8Conv2d(Int8Layer, qplug.QuantizedConv2d):  # type: ignore[override]
    def int8_weights(self) -> Int8Weights:
        return self._weights(self.in_channels)

    def dequantize(self) -> Tensor:
        by_tap = dequantize(self.int8_weights()).view(self.out_channels, *self.kernel_size, self.in_channels)
        return by_tap.movedim(3, 1).contiguous()

    def build_runner(self) -> qplug.Runner:
        return dispatch.conv_runner(self.int8_weights(), ConvGeometry.of(self), self.kernel)


def build_layer(layer: nn.Linear | nn.Conv2d, weights: Int8Weights, options: DenseOptions) -> Int8Layer:
    tensors = _to_tensors(weights)
    built = Int8Conv2d(layer, tensors) if isinstance(layer, nn.Conv2d) else Int8Linear(layer, tensors)
    built.kernel, built.fusable = options.kernel, options.fuse
    built.rounds_attention = options.attention == "int8"
    return built


def unsupported(layer: nn.Linear | nn.Conv2d) -> str | None:
    if isinstance(layer, nn.Conv2d) and layer.groups != 1:
        return "grouped convolution"
    if isinstance(layer, nn.Conv2d) and layer.padding_mode != "zeros":
        return "padding other than zeros"
    if layer.weight.numel() == 0:
        return "no weights"
    if math.prod(layer.weight.shape[1:]) > MAX_FEATURES:
        return f"more than {MAX_FEATURES} inputs for each output would overflow INT32 sums"
    return None


def read_weights(layer: nn.Linear | nn.Conv2d, tensors: Mapping[str, Tensor], sparse: bool) -> Int8Weights:
    """Check saved tensors against the layer that they belong to. Raises `ValueError`."""
    if reason := unsupported(layer):
        raise ValueError(f"this layer cannot be an INT8 layer: {reason}")
    outputs, channels, *kernel_size = layer.weight.shape
    template = empty_weights(outputs, math.prod(kernel_size), channels, sparse, "meta")
    optional = {name: blank for name, blank in _optional_tensors(template).items() if name in tensors}
    expected = _to_tensors(template) | optional
    if (found := tensors.keys() - {"bias"}) != expected.keys():
        raise ValueError(f"expected the tensors {sorted(expected)}, but found {sorted(found)}")
    for name, wanted in expected.items():
        if (tensors[name].dtype, tensors[name].shape) != (wanted.dtype, wanted.shape):
            raise ValueError(f'"{name}" must be {_describe(wanted)}, but is {_describe(tensors[name])}')
    if "bias" in tensors and not tensors["bias"].is_floating_point():
        raise ValueError(f'"bias" must be floating-point, but is {_describe(tensors["bias"])}')
    if "rotation" in tensors and tensors["rotation"].item() != K_ALIGNMENT:
        raise ValueError(f'"rotation" must be {K_ALIGNMENT}, the size of a block')
    weights = _from_tensors({name: tensor.contiguous() for name, tensor in tensors.items()}, channels)
    check_contents(weights)
    return weights


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def _optional_tensors(weights: Int8Weights) -> dict[str, Tensor]:
    """Blanks of those that a layer may have. `rotation` holds the size of a block."""
    rotation = weights.scale.new_full((1,), K_ALIGNMENT, dtype=torch.int32)
    return {"input_scale": weights.scale.new_ones(weights.in_features), "rotation": rotation}


def _to_tensors(weights: Int8Weights) -> dict[str, Tensor]:
    tensors = {name: tensor for name in _TENSOR_NAMES if (tensor := getattr(weights, name)) is not None}
    return tensors | ({"rotation": _optional_tensors(weights)["rotation"]} if weights.rotated else {})


def _from_tensors(tensors: Mapping[str, Any], channels: int) -> Int8Weights:
    fields: dict[str, Any] = {name: tensors.get(name) for name in _TENSOR_NAMES}
    return Int8Weights(**fields, in_features=channels, rotated="rotation" in tensors)
