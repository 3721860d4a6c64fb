"""Which memory a model's tensors live in."""

from __future__ import annotations

from collections import Counter

import torch
from torch import Tensor, nn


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
        # torch can resize only memory that it allocated itself.
        if tensor.is_cpu and not tensor.untyped_storage().resizable() and uses[memory_of(tensor)] == 1:
            tensor.data = tensor.detach().clone()


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
