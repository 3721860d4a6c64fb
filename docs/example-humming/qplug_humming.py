"""Humming's W4A16 as a qplug backend. The layers are its own, so that what is timed is Humming alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

import qplug

if TYPE_CHECKING:
    from torch import nn

_GROUP = 128


@qplug.hookimpl
def qplug_describe_backend() -> qplug.Backend:
    needs = (qplug.Requirement("humming", "pip install humming-kernels"),)
    return qplug.Backend("Humming's 4-bit weights in groups of 128, for comparison", requires=needs)


@qplug.hookimpl
def qplug_plan_backend(context: qplug.Context) -> qplug.Skip | None:
    if context.device.type != "cuda" or context.dtype.itemsize != 2:
        return qplug.Skip("needs a model in float16 or bfloat16 on a CUDA GPU")
    return None


@qplug.hookimpl
def qplug_quantize_layer(layer: nn.Linear) -> nn.Module | qplug.Skip:
    import importlib.metadata

    from humming.layer import HummingLayer

    if layer.weight.ndim != 2 or layer.in_features % _GROUP or layer.out_features % _GROUP:
        return qplug.Skip(f"only linear layers whose sides {_GROUP} divides")
    quantized = HummingLayer(
        shape_n=layer.out_features,
        shape_k=layer.in_features,
        weight_config={"dtype": "int4", "group_size": _GROUP},
        has_bias=layer.bias is not None,
        torch_dtype=layer.weight.dtype,
    ).to(layer.weight.device)
    quantized.load_from_unquantized(layer.weight.detach())
    if layer.bias is not None:
        quantized.load_from_tensors({"bias": layer.bias.detach()})
    quantized.transform()
    return _on_rows(quantized, f"humming {importlib.metadata.version('humming-kernels')}")


def _on_rows(quantized: nn.Module, implementation: str) -> nn.Module:
    import torch

    class HummingLinear(torch.nn.Module):
        """Humming takes two dimensions, and keeps packed codes under the name `weight`."""

        qplug_implementation = implementation

        def __init__(self) -> None:
            super().__init__()
            self.packed = quantized

        def forward(self, input: torch.Tensor) -> torch.Tensor:
            return self.packed(input.view(-1, input.shape[-1])).view(*input.shape[:-1], -1)

    return HummingLinear()
