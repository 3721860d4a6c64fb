"""Which memory a model's tensors live in."""

from __future__ import annotations

from collections import Counter

import torch
from torch import Tensor, nn

from qplug.layers.base import QuantizedLayer


def memory_of(tensor: Tensor) -> object:
    """Equal for tied tensors, also where one is another `Parameter` over the same values or a transpose."""
    # On the meta device a view's address is just its offset.
    has_memory = _is_plain(tensor) and not tensor.is_meta and tensor.data_ptr()
    return (tensor.device, tensor.data_ptr()) if has_memory else id(tensor)


def release_mapped_files(model: nn.Module) -> None:
    """Copy the tensors that still lie in a memory-mapped checkpoint, as `from_pretrained` leaves them.

    One such tensor keeps the whole float file in memory. It is also at an odd address, where the CPU's matrix
    products round differently, so the model's outputs would change when it is saved and loaded.
    """
    tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if _is_plain(tensor)]
    uses = Counter(map(memory_of, tensors))
    for tensor in tensors:
        if is_mapped(tensor) and uses[memory_of(tensor)] == 1:
            tensor.data = tensor.detach().clone()


def is_mapped(tensor: Tensor) -> bool:
    """torch can resize only memory that it allocated itself."""
    return _is_plain(tensor) and tensor.is_cpu and not tensor.untyped_storage().resizable()


def is_in_memory(tensor: Tensor) -> bool:
    return _is_plain(tensor) and tensor.is_cpu and not tensor.is_quantized and not is_mapped(tensor)


def keep_buffers(module: nn.Module) -> None:
    """Have compressed layers whose tensors lie in files keep them, so that their runners can be dropped."""
    for layer in module.modules():
        if isinstance(layer, QuantizedLayer):
            layer._cache.keeps_buffers = True


def with_spare_runners(module: nn.Module) -> list[QuantizedLayer]:
    """List the layers that keep their tensors, so that a runner's copy of those is a second one."""
    return [
        each for each in module.modules() if isinstance(each, QuantizedLayer) and each._cache.keeps_buffers
    ]


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
