"""How many of a model's parameter bytes are compressed, and why each of the others is not."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qplug.compress.memory import memory_of
from qplug.compress.protection import output_heads
from qplug.compress.walk import is_conv1d
from qplug.layers.experts import kind_of_experts
from qplug.layers.label import label_of
from qplug.measure.memory import plain_parts

ALREADY_COMPRESSED = "already compressed"
ALREADY_QUANTIZED = "already quantized by another library"
EMBEDDING_TABLES = "embedding tables"
_VECTORS = "biases, norms and other vectors"


@dataclass(frozen=True)
class Coverage:
    """compressed: the bytes that the weights of qplug's layers had as floats.

    left: the bytes of all other parameters by reason, the largest first.
    """

    compressed: int
    left: dict[str, int]

    @property
    def total(self) -> int:
        return self.compressed + sum(self.left.values())

    @property
    def share(self) -> float:
        return self.compressed / max(self.total, 1)


def measure_coverage(model: nn.Module, skipped: Mapping[str, str]) -> Coverage:
    """`skipped` has reasons by layer name. A tied tensor counts once, under a layer's reason if any."""
    compressed = 0
    vectors = 0
    left: dict[object, tuple[str, int]] = {}
    for name, module in _outside_compressed_layers(model):
        if label := label_of(module):
            compressed += math.prod(label.shape) * label.dtype.itemsize
            vectors += label.has_bias * label.shape[0] * label.dtype.itemsize
            continue
        quantized = is_quantized_elsewhere(module)
        for tensor in [
            *module.parameters(recurse=False),
            *(module.buffers(recurse=False) if quantized else ()),
        ]:
            if nn.parameter.is_lazy(tensor) or (memory_of(tensor) in left and name not in skipped):
                continue
            if quantized:
                reason = ALREADY_QUANTIZED
            elif sum(length > 1 for length in tensor.shape) < 2 and not (name in skipped and tensor.ndim > 1):
                reason = _VECTORS
            else:
                reason = skipped.get(name) or _kind(name, module, tensor)
            left[memory_of(tensor)] = reason, sum(part.nbytes for part in plain_parts(tensor))
    totals = Counter({_VECTORS: vectors})
    for reason, size in left.values():
        totals[reason] += size
    return Coverage(compressed, dict((+totals).most_common()))


def float_embedding_bytes(model: nn.Module) -> int:
    """Count the bytes of the embedding tables and output heads that are not compressed, tied ones once."""
    heads = set(output_heads(model))
    weights = (
        module._parameters.get("weight")
        for _, module in _outside_compressed_layers(model)
        if isinstance(module, nn.Embedding) or (module in heads and isinstance(module, nn.Linear))
        if label_of(module) is None and not is_quantized_elsewhere(module)
    )
    return sum({memory_of(weight): weight.nbytes for weight in weights if weight is not None}.values())


def unsupported_layers(model: nn.Module) -> dict[str, str]:
    """The reason for each convolution or quantized layer that no backend can be given."""
    found = {}
    for name, module in _outside_compressed_layers(model):
        if label_of(module) is None and is_quantized_elsewhere(module):
            found[name] = ALREADY_QUANTIZED
        elif isinstance(module, nn.modules.conv._ConvNd) and not isinstance(module, nn.Conv2d):
            found[name] = "1-D, 3-D or transposed convolution, which no backend takes"
    return found


def is_quantized_elsewhere(module: nn.Module) -> bool:
    """Whether the module holds weights as integers or 8-bit floats, in whichever library's wrapping."""
    weights = [
        *module.parameters(recurse=False),
        *(buffer for name, buffer in module.named_buffers(recurse=False) if "weight" in name),
    ]
    # torch's own quantized layers hide their weights in an opaque object.
    return "_packed_params" in vars(module) or any(map(_holds_codes, weights))


def _holds_codes(weight: Tensor) -> bool:
    if nn.parameter.is_lazy(weight) or weight.ndim < 2 or weight.layout != torch.strided:
        return False
    # bitsandbytes can pack its codes into any dtype.
    return getattr(weight, "quant_state", None) is not None or any(
        part.element_size() == 1 or not (part.is_floating_point() or part.is_complex())
        for part in plain_parts(weight)
    )


def _outside_compressed_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The model's modules, without those that a compressed layer is made of."""
    inner: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module not in inner:
            yield name, module
            if label_of(module) is not None:
                inner.update(module.modules())


def _kind(name: str, module: nn.Module, parameter: Tensor) -> str:
    kind = type(module).__name__
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return EMBEDDING_TABLES
    if kind_of_experts(module):
        return "float experts"
    if parameter.ndim == 3 and "expert" in f"{name} {kind}".lower():
        return "stacked experts, which no backend takes"
    if isinstance(module, nn.Linear | nn.Conv2d) or is_conv1d(module):
        return "float layers"
    return f"parameters of {kind}, which no backend takes"
