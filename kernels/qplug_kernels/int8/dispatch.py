"""Chooses the implementation that runs an INT8 layer."""

from __future__ import annotations

import torch

from qplug_kernels.int8 import cpu
from qplug_kernels.int8.cuda import ConvRunner, LinearRunner
from qplug_kernels.int8.geometry import ConvGeometry
from qplug_kernels.int8.reference import ExactProduct, Product, TorchConv, TorchLinear
from qplug_kernels.int8.weights import Int8Weights
from qplug_kernels.runtime import kernel_obstacle

CUDA_KERNELS = ("sm90", "sm80")
_DEVICE_TYPES = {"sm90": "cuda", "sm80": "cuda", "cpu": "cpu"}


def obstacle(kernel: str, device: torch.device) -> str | None:
    """Why a kernel cannot run on a device, or `None` if it can."""
    if kernel == "cpu" and not (device.type == "cpu" and cpu.is_available()):
        need = "the model on an x86 CPU with AVX2, and a torch built with oneDNN"
        return f"kernel=cpu needs {need}; use kernel=auto on {device}"
    return kernel_obstacle(kernel, device)


def choose_kernel(requested: str, device: torch.device, prefer_onednn: bool = False) -> str:
    """Settle "auto". A request holds on its own type of device, so that a model can still be moved."""
    if requested != "auto" and _DEVICE_TYPES.get(requested, device.type) == device.type:
        if reason := obstacle(requested, device):
            raise RuntimeError(reason)
        return requested
    candidates = (*CUDA_KERNELS, "cpu") if prefer_onednn else CUDA_KERNELS
    return next((kernel for kernel in candidates if obstacle(kernel, device) is None), "reference")


def linear_runner(weights: Int8Weights, requested: str) -> LinearRunner | TorchLinear:
    # oneDNN has no use for 2:4, and its dense copy would more than undo the saving.
    kernel = choose_kernel(requested, weights.values.device, prefer_onednn=not weights.sparse)
    if kernel in CUDA_KERNELS:
        return LinearRunner(weights, kernel)
    return TorchLinear(weights, _product(weights, kernel))


def conv_runner(weights: Int8Weights, geometry: ConvGeometry, requested: str) -> ConvRunner | TorchConv:
    # Unfolding the input costs most of what oneDNN gains, which leaves too little to pay for its copy.
    kernel = choose_kernel(requested, weights.values.device)
    if kernel in CUDA_KERNELS:
        return ConvRunner(weights, geometry, kernel)
    return TorchConv(weights, _product(weights, kernel), geometry)


def _product(weights: Int8Weights, kernel: str) -> Product:
    return cpu.OneDnnProduct(weights) if kernel == "cpu" else ExactProduct(weights)
