"""Says how each runtime opens an export, and keeps transformers from misreading its experts."""

from __future__ import annotations

import inspect
import json
import sys
from pathlib import Path
from typing import Any

import qplug
from qplug_export.compressed_tensors.rules import is_packed
from qplug_export.compressed_tensors.stored_names import StoredNames
from qplug_export.experts import expert_layers, has_halves, holder_of, is_llama4

_SERVING = """\
In this folder, run `vllm serve .` or `python -m sglang.launch_server --model-path .`. `qplug.load` opens it
too, and so does transformers' `from_pretrained`, given the `compressed-tensors` package."""


def serving(model: Any) -> str:
    """Give the part of the model card that says how to serve the export."""
    paragraphs = [_SERVING, *(f"Note that {caveat}." for caveat in caveats(model))]
    return "\n\n".join([*paragraphs, reading_code()] if needs_reading_code(model) else paragraphs)


def reading_code() -> str:
    """Give Markdown with the code that does for experts what `import qplug.hf` does."""
    source = inspect.getsource(sys.modules[qplug.ExpertsQuantizer.__module__])
    return f"<details><summary>The code</summary>\n\n```python\n{source}\n\nregister()\n```\n\n</details>"


def caveats(model: Any) -> list[str]:
    """List what a runtime needs in order to read the experts."""
    found = []
    if needs_reading_code(model):
        found.append(
            "transformers refuses these compressed experts until `import qplug.hf` or the code in the "
            "export's README.md has run"
        )
    codes = _codes_of_experts(model)
    is_served = codes and is_packed(codes) and codes.format.is_integer and not codes.format.zero_point
    if codes and not is_served and not has_halves(holder_of(model, _stacked_experts(model)[0])):
        found.append("vLLM takes this architecture's experts only in an integer width with no zero points")
    return found


def needs_reading_code(model: Any) -> bool:
    """Where it has a rule for their names, transformers decodes experts from codes and plain scales alone."""
    if (codes := _codes_of_experts(model)) is None:
        return False
    if codes.outer_scales is not None or codes.format.zero_point or (codes.group and not is_packed(codes)):
        return True
    return bool(StoredNames(model, _stacked_experts(model)).unread_experts)


def add_notice(config_file: Path) -> None:
    """Make a plain `from_pretrained` raise. `save_pretrained` would leave this setting out."""
    config = json.loads(config_file.read_bytes())
    # A class for text alone keeps only the text model's configuration.
    for part in (config, config.get("text_config") or {}):
        part["transformers_weights"] = qplug.ExpertsQuantizer.NOTICE
    config_file.write_text(json.dumps(config, indent=2) + "\n", "utf-8")


def _stacked_experts(model: Any) -> list[str]:
    """Name the compressed layers that transformers has to stack when it loads them."""
    layers = [name for name in expert_layers(model) if hasattr(model.get_submodule(name), "export_codes")]
    return [] if not layers or is_llama4(holder_of(model, layers[0])) else layers


def _codes_of_experts(model: Any) -> Any:
    """Give those of one layer, which stand for all, or `None`."""
    codes = next((model.get_submodule(name).export_codes() for name in _stacked_experts(model)), None)
    return codes if isinstance(codes, qplug.Codes) else None
