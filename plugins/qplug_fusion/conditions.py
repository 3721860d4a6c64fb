"""When a fused `forward` may stand in for the original."""

from __future__ import annotations

from types import MethodType

import torch
from torch import Tensor, nn


def can_fuse(x: Tensor) -> bool:
    return (
        not (torch.compiler.is_compiling() or torch._C._is_tracing())
        and x.is_cuda
        and x.dtype in (torch.float16, torch.bfloat16)
        and x.numel() > 0
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cuda"))
        and not (nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)
    )


def is_intercepted(module: nn.Module) -> bool:
    """Whether something must see the module's calls, so that it cannot be bypassed."""
    # A diffusers hook that has been removed leaves the module's own forward behind as an attribute.
    is_patched = "forward" in module.__dict__ and module.forward != MethodType(type(module).forward, module)
    return bool(module._forward_hooks or module._forward_pre_hooks) or is_patched
