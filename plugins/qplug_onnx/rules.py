"""Says which codes ONNX Runtime's operators hold exactly, and how they are laid out for them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import qplug

VARIANTS = ("dense", "int8-weights", "int4")
ADVICE = f"quantize as {' or '.join(VARIANTS)}"
# Other people's backends get a try, since they may offer codes that fit.
_UNFIT_BACKENDS = (
    *("bnb", "bsr", "fp8", "fp8-weights", "iq4_nl", "iq4_xs", "mxfp4", "nvfp4"),
    *("q2_k", "q4_k", "q5_k", "spqr"),
)
# The widths and the blocks that MatMulNBits and GatherBlockQuantized both take.
_WIDTHS = (2, 4, 8)
_BLOCKS = (256, 128, 64, 32, 16)


def needed_options(backend: str, options: Any) -> dict[str, str]:
    if backend in _UNFIT_BACKENDS:
        raise qplug.UsageError(f"onnx has no operator for {backend}; {ADVICE}")
    if backend == "float" and options.dtype not in (None, "float32"):
        raise qplug.UsageError(f"onnx holds floats as FP32; leave out dtype={options.dtype}")
    if getattr(options, "attention", None) == "int8":
        return {"attention": "float"}
    return {"minimums": "false", "zero_point": "true"} if getattr(options, "minimums", False) else {}


def misfits(model: Any, layers: Mapping[str, qplug.Codes]) -> dict[str, str]:
    """Map globs for the layers that no operator holds to the reasons."""
    reasons = {name: reason for name, codes in layers.items() if (reason := obstacle(model, name, codes))}
    held = {_of_any_block(name) for name in layers if name not in reasons}
    return {
        name if _of_any_block(name) in held else _of_any_block(name): why for name, why in reasons.items()
    }


def obstacle(model: Any, name: str, codes: qplug.Codes) -> str | None:
    format, layer = codes.format, model.get_submodule(name)
    if hasattr(layer, "kernel_size") and not (
        codes.is_by_tap and codes.rounds_inputs and layer.groups == 1 and layer.padding_mode == "zeros"
    ):
        return f"the convolution {name!r} is not laid out as those of dense are"
    if not format.is_integer or format.minimums:
        return f"the layer {name!r} has weights that are no integer multiples of a scale"
    if codes.input_order is not None:
        return f"the layer {name!r} has reordered inputs"
    if codes.rounds_inputs:
        is_held = (
            not (format.group or format.zero_point) and -128 <= format.levels[0] <= format.levels[-1] < 128
        )
        return (
            None if is_held else f"the layer {name!r} rounds its inputs, but is not INT8 with a scale a row"
        )
    if format.group and format.group % _BLOCKS[-1]:
        return f"the layer {name!r} has groups of {format.group}, which {_BLOCKS[-1]} does not divide"
    if not format.zero_point and 0 not in format.levels:
        return f"the layer {name!r} has no level for zero"
    return None


def stored_bits(codes: qplug.Codes) -> int:
    """Give the narrowest width that holds the codes of a weight-only layer."""
    return next(width for width in _WIDTHS if width >= codes.bits)


def stored_block(codes: qplug.Codes) -> int:
    """Give the widest block that divides the group of a weight-only layer, or its row."""
    size = codes.group or codes.values.shape[-1]
    return next((block for block in _BLOCKS if size % block == 0), _BLOCKS[-1])


def _of_any_block(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
