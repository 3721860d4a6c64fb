"""The one check of whether qplug's CUDA kernels can run on a device. Every backend and fusion asks it."""

from __future__ import annotations

import torch

from qplug_kernels.runtime import driver
from qplug_kernels.runtime.compiler import compiler_info
from qplug_kernels.runtime.device import nvidia_capability

# The kernels use `cp.async` and BF16.
MIN_CAPABILITY = (8, 0)
# The sources are C++20.
MIN_NVRTC = (12, 0)


def gpu_obstacle(device: torch.device, min_capability: tuple[int, int] = MIN_CAPABILITY) -> str | None:
    """Say in a few words why the kernels cannot run on a device, or return `None` if they can."""
    capability = nvidia_capability(device)
    if capability == (0, 0):
        return "not an NVIDIA GPU"
    if capability < min_capability:
        return f"compute capability {_dotted(capability)} is below {_dotted(min_capability)}"
    if (compiler := compiler_info()) is None:
        return "no NVRTC: pip install cuda-bindings nvidia-cuda-nvrtc"
    if compiler.version < MIN_NVRTC:
        return f"NVRTC {_dotted(compiler.version)} is older than {_dotted(MIN_NVRTC)}"
    if compiler.architecture_for(capability) is None:
        return f"NVRTC {_dotted(compiler.version)} does not know compute capability {_dotted(capability)}"
    # A driver loads the code of its own major version and of older ones, and torch's is known to load.
    major = compiler.version[0]
    if (
        torch.version.cuda
        and major > int(torch.version.cuda.partition(".")[0])
        and major > driver.version()[0]
    ):
        return f"the driver is for CUDA {_dotted(driver.version())}, and NVRTC for {major}"
    return None


def kernel_obstacle(kernel: str, device: torch.device, instead: str = "auto") -> str | None:
    """Say why the option `kernel`, if it is "sm90" or "sm80", cannot be honoured, and advise `instead`."""
    if kernel not in ("sm90", "sm80"):
        return None
    capability = nvidia_capability(device)
    if kernel == "sm90" and capability != (9, 0):
        problem = "needs a Hopper GPU"
    elif capability < MIN_CAPABILITY:
        problem = f"needs an NVIDIA GPU of compute capability {_dotted(MIN_CAPABILITY)} or more"
    elif reason := gpu_obstacle(device):
        problem = f"cannot run ({reason})"
    else:
        return None
    return f"kernel={kernel} {problem}; use kernel={instead} on {device}"


def fallback_name(
    device: torch.device, name: str = "reference", min_capability: tuple[int, int] = MIN_CAPABILITY
) -> str:
    """Name what runs in place of a kernel. On an accelerator that the kernels cannot use, it says why."""
    reason = None if device.type in ("cpu", "meta") else gpu_obstacle(device, min_capability)
    return f"{name} ({reason})" if reason else name


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
