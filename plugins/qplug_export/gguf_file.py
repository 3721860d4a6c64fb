"""Writes a language model as one GGUF file, with 4-bit codes as Q4_0 and 8-bit ones as Q8_0."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

import qplug
from qplug_export.gguf_architecture import (
    add_architecture,
    architecture_of,
    head_size_of,
    interleave_halves,
    unheld,
)
from qplug_export.gguf_generation import add_endings, add_sampling
from qplug_export.gguf_rules import BLOCK, TYPES, misfits
from qplug_export.gguf_tokenizer import add_tokenizer
from qplug_export.parts import exported_parts, outlines_of

# llama.cpp changes the tokenizer of a model that has such a name.
_MISLEADING_NAME = re.compile("phi-?3|modern-bert", re.IGNORECASE)
_FLOATS = {torch.float16: Kind.F16, torch.bfloat16: Kind.BF16}


def describe(model: Any, companions: Mapping[str, Any]) -> Any:
    """Make a writer with all but the weights. Raises `UsageError` for what no variant would mend."""
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[architecture_of(model)])
    if unused := companions.get("unused_tensors"):
        raise unheld(
            model,
            f"llama.cpp has no place for {min(unused)!r}, which the checkpoint has and transformers does not "
            'load, and qplug.export leaves such tensors out only given companions={"unused_tensors": {}}',
        )
    name = Path(model.name_or_path).name
    writer.add_name(name if name and not _MISLEADING_NAME.search(name) else type(model).__name__)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_architecture(writer, model)
    add_tokenizer(writer, companions.get("tokenizer"), model)
    add_endings(writer, companions["tokenizer"], model)
    add_sampling(writer, model)
    return writer


def write(model: Any, layers: Mapping[str, qplug.Codes], companions: Mapping[str, Any], folder: Path) -> None:
    writer, outlines = describe(model, companions), outlines_of(layers)
    if reasons := misfits(model, outlines):
        raise qplug.FormatError(next(iter(reasons.values())))
    names = gguf.get_tensor_name_map(architecture_of(model), model.config.num_hidden_layers)
    kinds = set()
    for key, part in exported_parts(model, layers, outlines):
        rows, kind = _floats(part) if isinstance(part, Tensor) else _blocks(key, part)
        if writer.arch == "llama" and key.split(".")[-2] in ("q_proj", "k_proj"):
            rows = interleave_halves(rows, head_size_of(model))
        name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(name, rows.contiguous().view(torch.uint8).numpy(), raw_dtype=kind)
        kinds.add(kind)
    main = next(kind.name for kind in (*TYPES.values(), *_FLOATS.values(), Kind.F32) if kind in kinds)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if main == "F32" else f"MOSTLY_{main}"])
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
    group, kind = codes.group or features, TYPES[codes.format.levels]
    scales = codes.scales.half().repeat_interleave(group // BLOCK, 1)[:, : features // BLOCK]
    if not scales.isfinite().all():
        raise qplug.UsageError(f"gguf cannot hold scales beyond FP16; leave {key!r} out with exclude=")
    values = codes.values.unflatten(1, (-1, BLOCK)).view(torch.uint8)
    if kind == Kind.Q4_0:
        # Byte j holds the codes j and j + 16, each plus 8.
        low, high = (values + 8).chunk(2, dim=2)
        values = low | high << 4
    blocks = torch.cat([scales[..., None].contiguous().view(torch.uint8), values], dim=2)
    return blocks.flatten(1), kind
