"""Loads kernels and launches them on torch's current stream."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from qplug_kernels.runtime import driver
from qplug_kernels.runtime.compiler import KernelError, KernelSpec, compile_kernel
from qplug_kernels.runtime.device import DeviceInfo, device_info

Plan = TypeVar("Plan")
Extent = int | tuple[int, int, int]

# Values of the driver's CUfunction_attribute and CUlaunchAttributeID.
_STATIC_SHARED_BYTES = 1
_MAX_DYNAMIC_SHARED_BYTES = 8
_SHARED_PERCENT = 9
_CLUSTER_DIMENSION = 4
_PROGRAMMATIC_SERIALIZATION = 6
# What a tensor map inside the parameters needs.
_PARAMS_ALIGNMENT = 64
_MAX_PLANS = 256


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_uint * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", ctypes.c_uint),
    )


@dataclass(frozen=True)
class Kernel:
    """A kernel that is loaded on one device. `params_bytes` is its argument's size, if the driver tells."""

    name: str
    function: ctypes.c_void_p
    device: DeviceInfo
    params_bytes: int | None


def load_kernel(spec: KernelSpec, device: torch.device, *, shares: bool = False) -> Kernel:
    """Compile a kernel for a device and load it, once for each process.

    shares: its blocks run beside those of the next kernel. A multiprocessor divides its memory between L1 and
        shared memory only when it is idle, so such a kernel must leave all that it can to shared memory.
    """
    return _load_kernel(spec, device_info(device), shares)


@functools.cache
def _load_kernel(spec: KernelSpec, device: DeviceInfo, shares: bool) -> Kernel:
    cubin = compile_kernel(spec, device.architecture).cubin
    module, function, static_bytes = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
    offset, size = ctypes.c_size_t(), ctypes.c_size_t()
    with driver.context_of(device.index):
        driver.call("cuModuleLoadData", ctypes.byref(module), cubin)
        driver.call("cuModuleGetFunction", ctypes.byref(function), module, spec.entry.encode())
        driver.call("cuFuncGetAttribute", ctypes.byref(static_bytes), _STATIC_SHARED_BYTES, function)
        dynamic_bytes = device.shared_bytes - static_bytes.value
        driver.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, dynamic_bytes)
        if shares:
            driver.call("cuFuncSetAttribute", function, _SHARED_PERCENT, 100)
        # Drivers before CUDA 12.4 lack this call, which only serves to check the host's copy of `Params`.
        if not hasattr(driver.library(), "cuFuncGetParamInfo"):
            return Kernel(spec.entry, function, device, None)
        driver.call(
            "cuFuncGetParamInfo", function, ctypes.c_size_t(0), ctypes.byref(offset), ctypes.byref(size)
        )
    return Kernel(spec.entry, function, device, size.value)


class Launch:
    """A prepared launch. Set the fields of `params`, then call it; the driver copies them.

    cluster: blocks in each cluster, along x (Hopper and later).
    overlap: let the kernel start while the one before it still runs (Hopper and later; ignored elsewhere).
        It must then call `wait_for_previous_kernel()` before it touches global memory.
    """

    def __init__(
        self,
        kernel: Kernel,
        params_type: type[ctypes.Structure],
        grid: Extent,
        block: Extent,
        shared_bytes: int = 0,
        cluster: int = 1,
        overlap: bool = False,
    ) -> None:
        host_bytes = ctypes.sizeof(params_type)
        if kernel.params_bytes is not None and not 0 <= kernel.params_bytes - host_bytes < _PARAMS_ALIGNMENT:
            raise KernelError(
                f"{kernel.name} takes {kernel.params_bytes} bytes of parameters, not {host_bytes}"
            )
        # There is room to align the start, and for the padding at the end of the device's structure.
        storage = ctypes.create_string_buffer(host_bytes + 2 * _PARAMS_ALIGNMENT)
        self.params: Any = params_type.from_buffer(storage, -ctypes.addressof(storage) % _PARAMS_ALIGNMENT)
        self.kernel = kernel
        driver.bind_thread(kernel.device.index)

        attributes = []
        if cluster > 1:
            attributes.append(_LaunchAttribute(_CLUSTER_DIMENSION, 0, (cluster, 1, 1)))
        if overlap and kernel.device.capability >= (9, 0):
            attributes.append(_LaunchAttribute(_PROGRAMMATIC_SERIALIZATION, 0, (1,)))
        attribute_array = (_LaunchAttribute * len(attributes))(*attributes)
        self._config = _LaunchConfig(
            _xyz(grid), _xyz(block), shared_bytes, None, attribute_array, len(attributes)
        )
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self.params))
        self._arguments = (ctypes.byref(self._config), kernel.function, pointers, None)
        self._device_index = kernel.device.index
        self._launch = driver.library().cuLaunchKernelEx
        self._current_stream = torch._C._cuda_getCurrentRawStream
        self._current_device = torch._C._cuda_getDevice

    def __call__(self) -> None:
        index = self._device_index
        self._config.stream = self._current_stream(index)
        # A launch that fails for lack of a context does nothing, and any other failure repeats and is raised.
        if self._current_device() != index or self._launch(*self._arguments):
            with driver.context_of(index):
                driver.call("cuLaunchKernelEx", *self._arguments)


class PlanCache(threading.local, Generic[Plan]):
    """Prepared launches by input shape, bounded in number and separate for each thread.

    plan = cache.plans.get(key) or cache.add(key, make_plan())
    """

    def __init__(self) -> None:
        self.plans: dict[Hashable, Plan] = {}

    def add(self, key: Hashable, plan: Plan) -> Plan:
        if len(self.plans) >= _MAX_PLANS:
            del self.plans[next(iter(self.plans))]
        self.plans[key] = plan
        return plan


def _xyz(extent: Extent) -> tuple[int, int, int]:
    return (extent, 1, 1) if isinstance(extent, int) else extent
