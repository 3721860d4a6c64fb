"""The float model, kept beside the one that is being compressed."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn


def copy_modules(model: nn.Module, dtype: torch.dtype | None = None) -> Any:
    """New modules over the same memory, which move on their own. FP32 parameters are cast to any `dtype`."""
    attributes = [value for module in model.modules() for value in vars(module).values()]
    tensors = (*model.parameters(), *model.buffers(), *attributes)
    shared: dict[int, Any] = {id(tensor): tensor for tensor in tensors if isinstance(tensor, Tensor)}
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter:
            values = parameter.to(dtype) if dtype and parameter.dtype == torch.float32 else parameter
            shared[id(parameter)] = nn.Parameter(values.detach(), requires_grad=False)
    return copy.deepcopy(model, shared)


def quick_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype | None:
    """BF16 for an FP32 model on a GPU that has it. Any other model computes in its own dtype."""
    has_it = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_it and dtype == torch.float32 else None


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    quick = quick_dtype(device, dtype)
    return torch.autocast(device.type, quick, enabled=quick is not None)
