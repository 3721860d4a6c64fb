"""Says when a fused `forward` may stand in for the original."""

from __future__ import annotations

import torch
from torch import Tensor

from qplug_kernels.runtime import gpu_obstacle


def can_fuse(x: Tensor) -> bool:
    """Return whether the fused kernels can take this input, in the modes that torch is in now."""
    return (
        not (torch.compiler.is_compiling() or torch._C._is_tracing())
        and x.is_cuda
        and x.dtype in (torch.float16, torch.bfloat16)
        and x.numel() > 0
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cuda"))
        and gpu_obstacle(x.device) is None
    )
