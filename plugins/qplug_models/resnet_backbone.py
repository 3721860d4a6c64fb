"""Loads a DETR without timm, by putting transformers' own ResNet in the place of timm's equal one."""

from __future__ import annotations

import importlib.util
import re
from typing import Any

from qplug_models.source import Source

_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}
_TIMM_NAME = re.compile(
    r"(?P<backbone>.*backbone\.conv_encoder\.model\.|.*backbone\.model\.)"
    r"(layer(?P<stage>\d)\.(?P<block>\d+)\.)?(?P<kind>conv|bn|downsample\.)(?P<number>\d)\.(?P<tensor>\w+)"
)


def lacks_timm(source: Source) -> bool:
    """Tell whether this is a DETR on one of timm's plain ResNets, and timm is not installed."""
    config = source.config
    is_timms = config.get("use_timm_backbone", True) and not config.get("backbone_config")
    is_plain = config.get("backbone") in _DEPTHS and not config.get("dilation")
    return bool(
        config.get("model_type") == "detr" and is_timms and is_plain and not importlib.util.find_spec("timm")
    )


def load_without_timm(source: Source, model_class: Any, options: dict[str, Any]) -> Any:
    """Return the model and what `from_pretrained` says of its loading."""
    import transformers
    from safetensors.torch import load_file

    stages = ["stage1", "stage2", "stage3", "stage4"]
    backbone = transformers.ResNetConfig(depths=_DEPTHS[source.config["backbone"]], out_features=stages)
    config = model_class.config_class.from_dict(source.config | {"backbone_config": backbone})
    stored = load_file(transformers.utils.cached_file(source.ref, "model.safetensors"))
    used = (name for name in stored if not name.endswith("num_batches_tracked"))
    weights = {_TIMM_NAME.sub(_own_name, name): stored[name] for name in used}
    model, loading = model_class.from_pretrained(None, config=config, state_dict=weights, **options)
    # A save would otherwise look for the source's unused tensors, and take timm's names for those.
    model.config.name_or_path = ""
    return model, loading


def _own_name(match: re.Match[str]) -> str:
    number, is_shortcut = int(match["number"]), match["kind"] == "downsample."
    part = "convolution" if match["kind"] == "conv" or (is_shortcut and number == 0) else "normalization"
    place = "embedder.embedder"
    if match["stage"]:
        place = f"encoder.stages.{int(match['stage']) - 1}.layers.{match['block']}."
        place += "shortcut" if is_shortcut else f"layer.{number - 1}"
    return f"{match['backbone']}{place}.{part}.{match['tensor']}"
