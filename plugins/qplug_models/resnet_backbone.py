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


def without_timm(source: Source, model_class: Any) -> dict[str, Any] | None:
    """Return the arguments of `from_pretrained` for such a model, or `None` if it needs none of its own."""
    config = source.config
    is_timms = config.get("use_timm_backbone", True) and not config.get("backbone_config")
    is_plain = config.get("backbone") in _DEPTHS and not config.get("dilation")
    if not (config.get("model_type") == "detr" and is_timms and is_plain) or importlib.util.find_spec("timm"):
        return None
    import transformers
    from safetensors.torch import load_file

    stages = ["stage1", "stage2", "stage3", "stage4"]
    backbone = transformers.ResNetConfig(depths=_DEPTHS[config["backbone"]], out_features=stages)
    weights = load_file(transformers.utils.cached_file(source.ref, "model.safetensors"))
    used = (name for name in weights if not name.endswith("num_batches_tracked"))
    return {
        "pretrained_model_name_or_path": None,
        "config": model_class.config_class.from_dict(config | {"backbone_config": backbone}),
        "state_dict": {_TIMM_NAME.sub(_own_name, name): weights[name] for name in used},
    }


def _own_name(match: re.Match[str]) -> str:
    number, is_shortcut = int(match["number"]), match["kind"] == "downsample."
    part = "convolution" if match["kind"] == "conv" or (is_shortcut and number == 0) else "normalization"
    place = "embedder.embedder"
    if match["stage"]:
        place = f"encoder.stages.{int(match['stage']) - 1}.layers.{match['block']}."
        place += "shortcut" if is_shortcut else f"layer.{number - 1}"
    return f"{match['backbone']}{place}.{part}.{match['tensor']}"
