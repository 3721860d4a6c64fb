"""torchao as a qplug backend. The layers are torchao's own, so that what is timed is torchao alone."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import qplug

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Options:
    kind: Literal["int8", "int8_weight_only", "fp8"] = field(
        default="int8", metadata={"help": "int8 and fp8 quantize the activations too, row by row"}
    )


@qplug.hookimpl
def qplug_describe_backend() -> qplug.Backend:
    needs = (qplug.Requirement("torchao", "pip install torchao"),)
    return qplug.Backend("torchao's quantized tensors; meant for compile=true", Options, requires=needs)


@qplug.hookimpl
def qplug_plan_backend(options: Options, context: qplug.Context) -> qplug.Skip | None:
    import torch

    on_gpu = context.device.type == "cuda"
    if options.kind == "fp8" and not (on_gpu and torch.cuda.get_device_capability(context.device) >= (8, 9)):
        return qplug.Skip("kind=fp8 needs a GPU of compute capability 8.9 or more")
    return None


@qplug.hookimpl
def qplug_quantize_layer(layer: nn.Linear, options: Options) -> nn.Module | qplug.Skip:
    import torchao
    from torchao import quantization

    if layer.weight.ndim != 2:
        return qplug.Skip("linear layers only")
    config = {
        "int8": quantization.Int8DynamicActivationInt8WeightConfig(),
        "int8_weight_only": quantization.Int8WeightOnlyConfig(),
        "fp8": quantization.Float8DynamicActivationFloat8WeightConfig(granularity=quantization.PerRow()),
    }[options.kind]
    # torchao works in place, and a hook must leave its layer alone.
    quantized = copy.deepcopy(layer)
    quantization.quantize_(quantized, config)
    if not isinstance(quantized.weight, torchao.utils.TorchAOBaseTensor):
        return qplug.Skip("torchao left it unchanged")
    vars(quantized)["qplug_implementation"] = f"torchao {torchao.__version__}"
    return quantized
