"""Host copies of the kernels' parameter structures. The CUDA sources say what each field means."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import torch

from qplug_kernels.runtime import TensorMapField

_Fields = list[tuple[str, Any]]


def address_of(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _pointers(names: str) -> _Fields:
    return [(name, ctypes.c_void_p) for name in names.split()]


def _integers(names: str) -> _Fields:
    return [(name, ctypes.c_int) for name in names.split()]


def _structure(name: str, *parts: _Fields) -> type[ctypes.Structure]:
    fields = [field for part in parts for field in part]
    # With no __dict__, setting a misspelled field raises.
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


_Rows = _structure(
    "Rows",
    _pointers("data input_scale norm_weight norm_bias"),
    [("norm_epsilon", ctypes.c_float)],
    _integers("count features padded_features"),
)
_Output = _structure("Output", _pointers("data scale bias addend"), _integers("addend_span"))
Window = _structure(
    "Window",
    _integers("height width output_width taps_x stride_y stride_x padding_y padding_x dilation_y dilation_x"),
)
QuantizeRowsParams = _structure("QuantizeRowsParams", [("rows", _Rows)], _pointers("codes scales"))
ImagesParams = _structure(
    "ImagesParams",
    _pointers("data input_scale norm_weight norm_bias statistics terms peaks scales output"),
    [("norm_epsilon", ctypes.c_float)],
    _integers("pixels channels groups slabs slab_pixels peak_count"),
)


def _problem(layers: int) -> type[ctypes.Structure]:
    return _structure(
        "Problem",
        [("rows", _Rows), ("outputs", _Output * layers)],
        _pointers("token_scales"),
        [("window", Window)],
        _integers("tokens pixels channels taps tap_features channel_tiles token_tiles band"),
    )


@functools.cache
def sm90_params(layers: int) -> type[ctypes.Structure]:
    maps = TensorMapField * layers
    return _structure(
        "Sm90Params",
        [("weights", maps), ("positions", maps), ("codes", TensorMapField), ("problem", _problem(layers))],
        _integers("stages"),
    )


@functools.cache
def sm80_params(layers: int) -> type[ctypes.Structure]:
    addresses = ctypes.c_void_p * layers
    return _structure(
        "Sm80Params",
        [("problem", _problem(layers)), ("weights", addresses), ("positions", addresses)],
        _pointers("codes"),
        _integers("positions_stride"),
    )
