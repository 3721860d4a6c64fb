"""Writes a language model as one GGUF file, with 4-bit codes as Q4_0 and 8-bit ones as Q8_0."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

import qplug
from qplug_export.gguf_architecture import add_architecture, architecture_of, head_size_of, interleave_halves
from qplug_export.gguf_tokenizer import add_tokenizer
from qplug_export.smoothing import unsmoothed_parts

BLOCK = 32
# The type for each format's levels. A file is named for the first of them that it has.
_TYPES: dict[object, Any] = {range(-8, 8): Kind.Q4_0, range(-128, 128): Kind.Q8_0}
_FLOATS = {torch.float16: Kind.F16, torch.bfloat16: Kind.BF16}


def describe(model: Any, companions: Mapping[str, Any]) -> Any:
    """A writer with all but the weights. Raises `UsageError` for an unknown architecture or tokenizer."""
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[architecture_of(model)])
    writer.add_name(Path(model.name_or_path).name or type(model).__name__)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_architecture(writer, model)
    add_tokenizer(writer, companions.get("tokenizer"), model)
    return writer


def write(model: Any, layers: Mapping[str, qplug.Codes], companions: Mapping[str, Any], folder: Path) -> None:
    writer = describe(model, companions)
    names = gguf.get_tensor_name_map(architecture_of(model), model.config.num_hidden_layers)
    kinds = set()
    for key, part in unsmoothed_parts(model, layers):
        rows, kind = _floats(part) if isinstance(part, Tensor) else _blocks(key, part)
        if writer.arch == "llama" and key.split(".")[-2] in ("q_proj", "k_proj"):
            rows = interleave_halves(rows, head_size_of(model))
        if (name := names.get_name(key, try_suffixes=(".weight", ".bias"))) is None:
            raise qplug.FormatError(f"llama.cpp has no place for {key!r}")
        writer.add_tensor(name, rows.contiguous().view(torch.uint8).numpy(), raw_dtype=kind)
        kinds.add(kind)
    main = next(kind.name for kind in _TYPES.values() if kind in kinds)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{main}"])
    try:
        writer.write_header_to_file(folder / f"{Path(model.name_or_path).name or 'model'}-{main}.gguf")
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _floats(tensor: Tensor) -> tuple[Tensor, Any]:
    """llama.cpp takes norms and biases in FP32 only."""
    is_narrow = tensor.ndim > 1 and tensor.dtype in _FLOATS
    return (tensor, _FLOATS[tensor.dtype]) if is_narrow else (tensor.float(), Kind.F32)


def _blocks(key: str, codes: qplug.Codes) -> tuple[Tensor, Any]:
    """Give uint8 [N, bytes of a row]. A block is an FP16 scale and 32 codes, so a group repeats its scale."""
    features = codes.values.shape[1]
    group = codes.group or features
    if (kind := _TYPES.get(codes.format.levels)) is None or codes.format.zero_point:
        numbers = "8-bit floats" if codes.format.levels == qplug.E4M3 else "number format"
        raise qplug.FormatError(f"it has no type for the {numbers} of {key!r}")
    if features % BLOCK or group % BLOCK:
        raise qplug.FormatError(f"blocks of {BLOCK} do not divide {key!r}, so leave it out with exclude=")
    scales = codes.scales.half().repeat_interleave(group // BLOCK, 1)[:, : features // BLOCK]
    if not scales.isfinite().all():
        raise qplug.FormatError(f"the scales of {key!r} lie beyond FP16, so leave it out with exclude=")
    values = codes.values.unflatten(1, (-1, BLOCK)).view(torch.uint8)
    if kind == Kind.Q4_0:
        # Byte j holds the codes j and j + 16, each plus 8.
        low, high = (values + 8).chunk(2, dim=2)
        values = low | high << 4
    blocks = torch.cat([scales[..., None].contiguous().view(torch.uint8), values], dim=2)
    return blocks.flatten(1), kind
