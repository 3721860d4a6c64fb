"""The README.md of an export. It is made to be published, so it holds no path and none of the user's text."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from pathlib import Path, PurePath
from typing import Any

from torch import nn

from qplug.checkpoint.unused_tensors import source_folder, source_name
from qplug.export_format import ModelCard
from qplug.layers.label import READ, compressed_layers
from qplug.records import Settings

CARD = "README.md"
MAX_CARD_BYTES = 4096
MAX_VARIANTS = 8
MAX_NAME = 100
_PLAIN = re.compile(rf"[\w.*+-]{{1,{MAX_NAME}}}", re.ASCII)
_LICENCE = re.compile(
    rf"^(license|license_name):(?:\s*-)? *['\"]?({_PLAIN.pattern})['\"]?\s*(?:#.*)?$", re.MULTILINE | re.ASCII
)
_AMOUNT = re.compile(r"\d+ x \d+ (random )?tokens( that the model sampled)?|\d+ images")


def model_card(
    model: nn.Module, format: str, serving: str, calibration: str | None, pipeline: Any = None
) -> ModelCard:
    """`calibration` is what `describe_calibration` gave, or `None` if that is not known.

    A pipeline's component has the name and the licence of that pipeline.
    """
    name, is_on_hub, licence = _source(model if pipeline is None else pipeline)
    lineage = {"base_model": name} if is_on_hub else {}
    if is_on_hub and any(compressed_layers(model)):
        lineage["base_model_relation"] = "quantized"
    header = "".join(f'{key}: "{value}"\n' for key, value in (licence | lineage).items())
    terms = licence.get("license_name") or licence.get("license")
    facts = {
        "Source": f"`{name}`" if is_on_hub else f"`{name}`, a local model",
        "Licence": f"`{terms}`, as the source's card states"
        if terms
        else "the source's, which was not found",
        "Variant": _variants(model),
        "Calibration data": calibration or "not recorded",
    }
    lines = "".join(f"- {key}: {value}\n" for key, value in facts.items())
    text = f"---\n{header}tags: [qplug]\n---\n\n# {name}\n\nqplug exported this model as {format}.\n\n{lines}"
    return ModelCard(f"{text}\n## Serving\n\n{serving}\n" if serving else text, name, is_on_hub, terms)


def describe_calibration(source: str | None, settings: Settings) -> str:
    """Keep the amounts and the file's name from a summary's `calibration_source`, which may be any text."""
    if source is None:
        return "none"
    amount = " and ".join(match[0] for match in _AMOUNT.finditer(source)) or "inputs that the user supplied"
    given = next((each for each in (settings.calibration, settings.data) if each and each in source), None)
    name = PurePath(given).name if given else ""
    return f"{amount} of `{name}`" if _PLAIN.fullmatch(name) else amount


def _variants(model: nn.Module) -> str:
    counts = Counter(
        ":".join(
            [
                label.backend,
                *(
                    f"{key}={text}"
                    for key, text in label.options.items()
                    if key != READ and _PLAIN.fullmatch(text)
                ),
            ]
        )
        for _, _, label in compressed_layers(model)
    )
    listed = [
        f"`{text[: 2 * MAX_NAME]}` in {count} layers" for text, count in counts.most_common(MAX_VARIANTS)
    ]
    others = [f"{len(counts) - MAX_VARIANTS} more"] * (len(counts) > MAX_VARIANTS)
    return ", ".join(listed + others) or "`float`, with no layer compressed"


def _source(model: Any) -> tuple[str, bool, dict[str, str]]:
    """Give the source's name, whether that is the hub's, and the licence fields of its card."""
    ref = source_name(model)
    folder = source_folder(model) if ref else None
    is_on_hub = folder is not None and not Path(ref).is_dir()
    if folder and is_on_hub:
        from huggingface_hub import hf_hub_download

        # No failure of the network is worth the hours that went into the model.
        with contextlib.suppress(Exception):
            hf_hub_download(ref, CARD, revision=folder.name)
    text = ""
    with contextlib.suppress(OSError):
        text = (folder / CARD).read_text("utf-8-sig", "replace") if folder else ""
    header = text.split("\n---", 1)[0] if text.startswith("---") else ""
    name = ref if is_on_hub else PurePath(ref).name
    is_plain = is_on_hub or _PLAIN.fullmatch(name)
    return name if is_plain else type(model).__name__, is_on_hub, dict(_LICENCE.findall(header))
