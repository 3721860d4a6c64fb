"""Whether this processor and this build of torch can run the private operators that a CPU path calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch


def cpu_obstacle(operators: Iterable[str]) -> str | None:
    """For names such as "aten::_int_mm". An operator that is there must still pass its caller's check."""
    is_x86 = torch.cpu.get_capabilities().get("architecture") == "x86_64"
    if is_x86 and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return "no AVX2"
    for operator in operators:
        namespace, name = operator.split("::")
        if not hasattr(getattr(torch.ops, namespace), name):
            return f"this torch lacks {operator}"
    return None


def cpu_kernel_obstacle(device: torch.device, obstacle: Callable[[], str | None]) -> str | None:
    """Why the option `kernel=cpu` cannot be honoured on a device, given what stands in its way on a CPU."""
    if device.type != "cpu":
        return f"kernel=cpu needs the model on a CPU; use kernel=auto on {device}"
    reason = obstacle()
    return reason and f"kernel=cpu cannot run here ({reason}); use kernel=auto"
