"""The entry point of the `fp8` backend."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import qplug

if TYPE_CHECKING:
    from torch import Tensor, nn

    from qplug_fp8.layer import BlockFp8Linear, Fp8Linear


@dataclass(frozen=True)
class Options:
    block: Literal[128] | None = field(
        default=None, metadata={"help": "a scale for each square of this size; none gives one to each row"}
    )


@qplug.hookimpl
def qplug_describe_backend() -> qplug.Backend:
    return qplug.Backend("FP8 (E4M3) weights and activations, scaled by row or by block", Options)


@qplug.hookimpl
def qplug_quantize_layer(layer: nn.Linear, options: Options) -> nn.Module | qplug.Skip:
    return (
        layer_class(options).from_float(layer) if layer.weight.ndim == 2 else qplug.Skip("linear layers only")
    )


@qplug.hookimpl
def qplug_load_layer(layer: nn.Linear, options: Options, tensors: Mapping[str, Tensor]) -> nn.Module:
    return layer_class(options).from_saved(layer, tensors)


@qplug.hookimpl
def qplug_adopt_codes(layer: nn.Linear, codes: qplug.Codes) -> tuple[str, nn.Module] | None:
    is_plain = codes.input_scale is None and codes.input_order is None and codes.input_rotation is None
    if not (
        codes.rounds_inputs and is_plain and codes.format.levels == qplug.E4M3 and codes.group in (None, 128)
    ):
        return None
    kind = layer_class(Options(128 if codes.group else None))
    # This checks the values, as loading does.
    module = kind.from_saved(layer, kind.from_codes(layer, codes).state_dict())
    return f"fp8:block={codes.group}" if codes.group else "fp8", module


def layer_class(options: Options) -> type[Fp8Linear | BlockFp8Linear]:
    from qplug_fp8.layer import BlockFp8Linear, Fp8Linear

    return BlockFp8Linear if options.block else Fp8Linear
