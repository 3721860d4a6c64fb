"""Compiles CUDA C++ at first use and launches it, with no nvcc and no C++ compiler.

A kernel takes one argument, `const __grid_constant__ Params params`, which a `ctypes.Structure` mirrors:

    spec = KernelSpec.of(Path(__file__).with_name("scale.cu"), "scale", ELEMENT=ELEMENT_TYPES[x.dtype])
    launch = Launch(load_kernel(spec, x.device), ScaleParams, grid=blocks, block=256)
    launch.params.input = x.data_ptr()
    launch()

A `Launch` is mutable, so keep one for each thread (`PlanCache` does).
"""

from qplug_kernels.runtime.compiler import CompiledKernel, KernelError, KernelSpec, compile_kernel
from qplug_kernels.runtime.device import ELEMENT_TYPES, DeviceInfo, device_info, nvidia_capability
from qplug_kernels.runtime.launch import Kernel, Launch, PlanCache, load_kernel
from qplug_kernels.runtime.support import fallback_name, gpu_obstacle, kernel_obstacle
from qplug_kernels.runtime.tensor_map import TensorMap, TensorMapField
from qplug_kernels.runtime.wgmma import wgmma_function

__all__ = [
    "ELEMENT_TYPES",
    "CompiledKernel",
    "DeviceInfo",
    "Kernel",
    "KernelError",
    "KernelSpec",
    "Launch",
    "PlanCache",
    "TensorMap",
    "TensorMapField",
    "compile_kernel",
    "device_info",
    "fallback_name",
    "gpu_obstacle",
    "kernel_obstacle",
    "load_kernel",
    "nvidia_capability",
    "wgmma_function",
]
