"""Checksums of a workload's weights and inputs, to prove that two workers built the same one."""

from __future__ import annotations

import io
import pickle
import secrets
import zlib

import torch
from torch import Tensor, nn

from qplug.measure.memory import plain_parts
from qplug.measure.outputs import tensors_in
from qplug.records import Workload

_ROW_WORDS = 512


def fingerprint(workload: Workload) -> dict[str, int]:
    """A checksum for each weight, buffer and input, by a name that can go in a message."""
    inputs = [*enumerate(workload.args), *workload.kwargs.items()]
    return weights_fingerprint(workload.model) | {
        f"the input {name}": _checksum(each) for name, each in inputs
    }


def weights_fingerprint(model: nn.Module) -> dict[str, int]:
    weights = [*model.named_parameters(), *model.named_buffers()]
    return {f"the weight {name}": _checksum(tensor) for name, tensor in weights}


def data_checksum(data: object) -> int:
    """Changes with anything in the data, tensor or not. Data that cannot be pickled always counts as new."""
    stream = io.BytesIO()
    pickler = _TensorsAsChecksums(stream)
    # Otherwise the bytes would depend on which equal objects are also identical.
    pickler.fast = True
    try:
        pickler.dump(data)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError):
        return secrets.randbits(32)
    return zlib.crc32(stream.getbuffer())


class _TensorsAsChecksums(pickle.Pickler):
    def persistent_id(self, value: object) -> str | None:
        return str(_checksum(value)) if isinstance(value, Tensor) else None


def _checksum(value: object) -> int:
    if isinstance(value, int | float | str):
        return zlib.crc32(repr(value).encode())
    checksum = 0
    for tensor in tensors_in(value):
        checksum = zlib.crc32(f"{tensor.dtype}{list(tensor.shape)}".encode(), checksum)
        for part in plain_parts(tensor.detach()):
            if not (part.is_meta or part.is_mkldnn or part.is_quantized):
                checksum = zlib.crc32(_folded(part).cpu().numpy().tobytes(), checksum)
    return checksum


def _folded(tensor: Tensor) -> Tensor:
    """The bits as a table of 64-bit words, summed along both axes where they are, so that few are copied."""
    row_bytes = 8 * _ROW_WORDS
    raw = torch.zeros(-(-tensor.nbytes // row_bytes) * row_bytes, dtype=torch.uint8, device=tensor.device)
    raw[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor.as_subclass(Tensor))
    table = raw.view(torch.int64).view(-1, _ROW_WORDS)
    return torch.cat([table.sum(0), table.sum(1)])
