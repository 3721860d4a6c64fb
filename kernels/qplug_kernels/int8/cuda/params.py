"""Host copies of the kernels' parameter structures. The CUDA sources say what each field means."""

from __future__ import annotations

import ctypes
import functools

from qplug_kernels.runtime import TensorMapField
from qplug_kernels.runtime.params import floats, integers, pointers, structure

_Rows = structure(
    "Rows",
    pointers("data input_scale norm_weight norm_bias"),
    floats("norm_epsilon"),
    integers("count features padded_features"),
)
_Output = structure(
    "Output",
    pointers("data scale bias addend shared"),
    integers("shared_span shared_stride channels first_row"),
)
Window = structure(
    "Window",
    integers("height width output_width taps_x stride_y stride_x padding_y padding_x dilation_y dilation_x"),
)
QuantizeRowsParams = structure("QuantizeRowsParams", [("rows", _Rows)], pointers("codes scales"))
ImagesParams = structure(
    "ImagesParams",
    pointers("data input_scale norm_weight norm_bias statistics terms peaks scales output"),
    floats("norm_epsilon"),
    integers("pixels channels groups slabs slab_pixels peak_count"),
)
HeldImagesParams = structure(
    "HeldImagesParams",
    pointers("data input_scale scales codes"),
    integers("pixels channels padded_channels rounds"),
)


def _problem(layers: int) -> type[ctypes.Structure]:
    return structure(
        "Problem",
        [("rows", _Rows), ("outputs", _Output * layers)],
        pointers("token_scales"),
        [("window", Window)],
        integers("tokens pixels taps tap_features channel_tiles token_tiles band"),
    )


@functools.cache
def sm90_params(layers: int) -> type[ctypes.Structure]:
    maps = TensorMapField * layers
    return structure(
        "Sm90Params",
        [("weights", maps), ("positions", maps), ("codes", TensorMapField), ("problem", _problem(layers))],
        integers("stages"),
    )


@functools.cache
def sm80_params(layers: int) -> type[ctypes.Structure]:
    addresses = ctypes.c_void_p * layers
    return structure(
        "Sm80Params",
        [("problem", _problem(layers)), ("weights", addresses), ("positions", addresses)],
        pointers("codes"),
        [("positions_strides", ctypes.c_int * layers)],
    )
