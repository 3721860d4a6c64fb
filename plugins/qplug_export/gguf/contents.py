"""Divides a model among its GGUF files, or refuses one that llama.cpp would not run as transformers does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gguf import GGMLQuantizationType as Kind

import qplug
from qplug_export.gguf.architectures import architectures
from qplug_export.gguf.description import Architecture, Description
from qplug_export.gguf.layout import Layout, lay_out, narrow_kind
from qplug_export.gguf.refusal import unheld
from qplug_export.gguf.sources import Source, draft_sources, model_sources
from qplug_export.refusal import require_plain_transformer
from qplug_export.skeleton import check_fits_skeleton

_DRAFT_NEEDS = ("nextn.eh_proj.weight", "nextn.enorm.weight", "nextn.hnorm.weight")
_LEAVE_OUT = 'qplug.export leaves such tensors out only given companions={"unused_tensors": {}}'


def descriptions_of(model: Any, companions: Mapping[str, Any]) -> tuple[Architecture, list[Description]]:
    """Give the language model's description, and that of each file, of which it is the first."""
    require_plain_transformer("gguf", model)
    if (name := type(model).__name__) not in architectures():
        families = sorted({each.partition("For")[0] for each in architectures()})
        raise unheld(
            model, f"qplug writes gguf for the language models of {', '.join(families)}, and not for {name}"
        )
    architecture = architectures()[name].of(model.config)
    files: list[Description] = [architecture]
    if architecture.projector and getattr(model.config, "vision_config", None):
        images = getattr(processor := companions.get("processor"), "image_processor", processor)
        files.append(architecture.projector(model.config, images if hasattr(images, "image_mean") else None))
    for feature in (name for each in files for name, has in each.obstacles().items() if has):
        raise unheld(model, f"llama.cpp would not run {feature} in this architecture")
    return architecture, files


def layouts_of(
    model: Any,
    layers: Mapping[str, qplug.Codes],
    outlines: Mapping[str, qplug.Codes],
    companions: Mapping[str, Any],
    narrow: Kind | None = None,
) -> tuple[list[Layout], list[str]]:
    """Lay out each file, the language model's first. Also give the keys that llama.cpp has no use for.

    narrow: the type of FP32 matrices. Without it they decide, and a float model takes 16 bits in any case.
    """
    architecture, files = descriptions_of(model, companions)
    skeleton = qplug.skeleton_of(model)
    check_fits_skeleton(model, outlines, skeleton)
    sources = model_sources(model, layers, outlines)
    expected = model_sources(skeleton, {}, {}).keys() | skeleton.state_dict().keys()
    homes = {key: next((each for each in files if each.places_of(key)), None) for key in sources}
    left_out = [key for key, home in homes.items() if home is None and architecture.leaves_out(key)]
    if extra := {key for key, home in homes.items() if home is None or key not in expected} - {*left_out}:
        raise qplug.UsageError(f"llama.cpp has no place for {min(extra)!r}; delete it from the model")
    drafts = _drafts(model, architecture, companions.get("unused_tensors", {}))
    sources, homes = sources | drafts, homes | dict.fromkeys(drafts, architecture)
    if narrow is None:
        narrow = narrow_kind((each.outline for each in sources.values()), may_round=not outlines)
    layouts = [
        lay_out(each, {key: sources[key] for key in homes if homes[key] is each}, narrow) for each in files
    ]
    if drafts:
        _check_draft(model, layouts[0], architecture.config.num_hidden_layers)
    return layouts, left_out


def _drafts(model: Any, architecture: Architecture, unused: Mapping[str, Any]) -> dict[str, Source]:
    drafts = draft_sources(architecture, unused)
    strays = [key for key in unused if not (architecture.draft_key(key) or architecture.leaves_out(key))]
    if strays := strays or [key for key in drafts if not architecture.places_of(key)]:
        raise unheld(
            model,
            f"llama.cpp has no place for {min(strays)!r}, which the checkpoint has and transformers does not "
            f"load, and {_LEAVE_OUT}",
        )
    return drafts


def _check_draft(model: Any, layout: Layout, block: int) -> None:
    """llama.cpp loads no file whose block for multi-token prediction is unlike an ordinary one."""

    def shapes_in(number: int) -> dict[str, tuple[int, ...]]:
        prefix = f"blk.{number}."
        slots = layout.slots.items()
        return {
            name.removeprefix(prefix): slot.whole_shape for name, slot in slots if name.startswith(prefix)
        }

    draft, blocks = shapes_in(block), map(shapes_in, reversed(range(block)))
    usual = next((each for each in blocks if "attn_q.weight" in each), {})
    wrong = [
        name for name, shape in usual.items() if draft.get(name) != shape and not name.endswith(".scale")
    ]
    if wrong := wrong or [name for name in _DRAFT_NEEDS if name not in draft]:
        raise unheld(
            model,
            f"the checkpoint's block that drafts tokens lacks a fitting {wrong[0]!r}, and {_LEAVE_OUT}",
        )
