"""What both kinds of bitsandbytes layer do with their stored tensors."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

IMPLEMENTATION = "bitsandbytes"


def check_tensors(
    tensors: Mapping[str, Tensor], codes: tuple[int, int], dtype: torch.dtype, scales: int
) -> None:
    """Raise `ValueError` unless `tensors` are `codes` and FP32 `absmax` of these sizes, bias aside."""
    expected = {"codes": (codes, dtype), "absmax": ((scales,), torch.float32)}
    found = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items() if name != "bias"}
    if found != expected:
        raise ValueError(f"expected the tensors {expected}, but got {found}")
    absmax = tensors["absmax"]
    if not (absmax.isfinite() & (absmax >= 0)).all():
        raise ValueError("absmax must be finite and not negative")


def cast_bias(bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return bias if bias is None or bias.dtype == dtype else bias.to(dtype)
