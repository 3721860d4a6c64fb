"""All that a GGUF file says before its tensors' bytes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

import qplug
from qplug_export.gguf.description import Architecture
from qplug_export.gguf.generation import add_endings, add_sampling
from qplug_export.gguf.layout import Layout
from qplug_export.gguf.tokenizer import add_tokenizer

# llama.cpp changes the tokenizer of a model that has such a name.
_MISLEADING_NAME = re.compile("phi-?3|modern-bert", re.IGNORECASE)
# The model card has at most 4096 bytes, and the other keys repeat its names.
MAX_PROVENANCE_BYTES = 5120
_VALUE_TYPES = {int: gguf.GGUFValueType.UINT32}
# llama.cpp names a file for its mixture of types, and has these for the ones that are nearly pure.
_FILE_TYPES = {
    "F32": "ALL_F32",
    "MXFP4": "MOSTLY_MXFP4_MOE",
    **{kind: f"MOSTLY_{kind}_S" for kind in ("Q3_K", "Q4_K", "Q5_K")},
}


def header_of(model: Any, layout: Layout, companions: Mapping[str, Any]) -> Any:
    """Make a writer that has a file's keys and its list of tensors. Raises `UsageError` for the tokenizer."""
    description, kind = layout.description, layout.main_kind.name
    writer, metadata = gguf.GGUFWriter(None, description.name), description.metadata()
    name = Path(model.name_or_path).name
    writer.add_type("model" if isinstance(description, Architecture) else "mmproj")
    writer.add_name(name if name and not _MISLEADING_NAME.search(name) else type(model).__name__)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(kind, f"MOSTLY_{kind}")])
    if f"blk.{metadata.get('block_count')}.nextn.eh_proj.weight" in layout.slots:
        metadata |= {"block_count": metadata["block_count"] + 1, "nextn_predict_layers": 1}
    for key, value in metadata.items():
        value_type = _VALUE_TYPES.get(type(value)) or gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{description.name}.{key}", value, value_type)
    if isinstance(description, Architecture):
        processor = companions.get("processor")
        tokenizer = companions.get("tokenizer", getattr(processor, "tokenizer", None))
        add_tokenizer(writer, tokenizer, model, description.visible_tokens)
        # Only a processor's template knows where images go.
        if template := getattr(processor, "chat_template", None) or tokenizer.chat_template:
            named = isinstance(template, dict) and [{"name": k, "template": v} for k, v in template.items()]
            writer.add_chat_template(named or template)
        add_endings(writer, tokenizer, model)
        add_sampling(writer, model)
    for name, slot in layout.slots.items():
        writer.add_tensor_info(name, slot.whole_shape, np.dtype(np.float32), slot.bytes, slot.kind)
    return writer


def add_provenance(writer: Any, card: qplug.ModelCard) -> None:
    writer.add_description(card.text)
    writer.add_quantized_by("qplug")
    writer.add_base_model_count(1)
    writer.add_base_model_name(0, card.source)
    if card.is_on_hub:
        writer.add_base_model_repo_url(0, f"https://huggingface.co/{card.source}")
    if card.licence:
        writer.add_license(card.licence)


def write_header(writer: Any, path: Path) -> int:
    """Give the place in the file at which the tensors' bytes start."""
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    return padded(path.stat().st_size)


def padded(size: int) -> int:
    return int(gguf.GGUFWriter.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT))
