"""The facts about a GPU that choosing and compiling a kernel need."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch

from qplug_kernels.runtime.compiler import KernelError, compiler_info

# The names that `types.cuh` gives to torch's floating-point types.
ELEMENT_TYPES = {torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "float"}


@dataclass(frozen=True)
class DeviceInfo:
    """`shared_bytes` is the most dynamic shared memory that one block may ask for."""

    index: int
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int

    @property
    def is_hopper(self) -> bool:
        return self.capability == (9, 0)

    @property
    def half_shared_bytes(self) -> int:
        """What lets two blocks share a multiprocessor, of whose memory the driver keeps 1 KiB for each."""
        return (self.shared_bytes - 1024) // 2

    def blocks_of(self, shared_bytes: int) -> int:
        """How many blocks with this much shared memory a multiprocessor has room for."""
        return (self.shared_bytes + 1024) // (shared_bytes + 1024)

    @property
    def architecture(self) -> str:
        compiler = compiler_info()
        if compiler and (architecture := compiler.architecture_for(self.capability)):
            return architecture
        raise KernelError("no NVRTC for compute capability {}.{} is installed".format(*self.capability))


def nvidia_capability(device: torch.device) -> tuple[int, int]:
    """(0, 0) for any other device, AMD's included, which torch also calls "cuda"."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return torch.cuda.get_device_capability(device) if is_nvidia else (0, 0)


def device_info(device: torch.device) -> DeviceInfo:
    return _device_info(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _device_info(index: int) -> DeviceInfo:
    properties: Any = torch.cuda.get_device_properties(index)
    capability = (properties.major, properties.minor)
    return DeviceInfo(
        index, capability, properties.multi_processor_count, properties.shared_memory_per_block_optin
    )
