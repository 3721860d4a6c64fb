"""Chooses the implementation that runs an INT8 layer."""

from __future__ import annotations

import torch

from qplug_kernels.cpu_support import cpu_kernel_obstacle
from qplug_kernels.int8 import cpu
from qplug_kernels.int8.cuda import ConvRunner, LinearRunner
from qplug_kernels.int8.geometry import ConvGeometry
from qplug_kernels.int8.reference import TorchConv, TorchLinear
from qplug_kernels.int8.weights import Int8Weights
from qplug_kernels.runtime import kernel_obstacle

CUDA_KERNELS = ("sm90", "sm80")
_DEVICE_TYPES = {"sm90": "cuda", "sm80": "cuda", "cpu": "cpu"}


def obstacle(kernel: str, device: torch.device) -> str | None:
    """Why a kernel cannot run on a device, or `None` if it can."""
    if kernel == "cpu":
        return cpu_kernel_obstacle(device, cpu.obstacle)
    return kernel_obstacle(kernel, device)


def choose_kernel(requested: str, device: torch.device) -> str:
    """Settle "auto". A request holds on its own type of device, so that a model can still be moved."""
    if requested != "auto" and _DEVICE_TYPES.get(requested, device.type) == device.type:
        if reason := obstacle(requested, device):
            raise RuntimeError(reason)
        return requested
    if device.type == "cpu":
        return "cpu"
    return next((kernel for kernel in CUDA_KERNELS if obstacle(kernel, device) is None), "reference")


def linear_runner(weights: Int8Weights, requested: str) -> LinearRunner | cpu.LinearRunner | TorchLinear:
    kernel = choose_kernel(requested, weights.values.device)
    if kernel in CUDA_KERNELS:
        return LinearRunner(weights, kernel)
    if kernel != "cpu":
        return TorchLinear(weights)
    reason = cpu.obstacle()
    return TorchLinear(weights, reason) if reason else cpu.LinearRunner(weights)


def conv_runner(
    weights: Int8Weights, geometry: ConvGeometry, requested: str
) -> ConvRunner | cpu.ConvRunner | TorchConv:
    kernel = choose_kernel(requested, weights.values.device)
    if kernel in CUDA_KERNELS:
        return ConvRunner(weights, geometry, kernel)
    if kernel != "cpu":
        return TorchConv(weights, geometry)
    reason = cpu.obstacle(geometry)
    return TorchConv(weights, geometry, reason) if reason else cpu.ConvRunner(weights, geometry)
