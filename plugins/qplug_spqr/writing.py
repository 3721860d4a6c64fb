"""Writes a model whose compressed layers are all SpQR's as a Hugging Face checkpoint."""

from __future__ import annotations

import copy
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

import qplug
from qplug_kernels.spqr.packing import TENSOR_DTYPES, TILE, pack_permutation
from qplug_spqr.layer import SpqrLinear
from qplug_spqr.reading import FORMAT
from qplug_spqr.sources import WEIGHTS_FILE


def save_pretrained(model: Any, folder: str | os.PathLike[str], *, tokenizer: Any = None) -> None:
    """Write a transformers model, in FP16, to a folder that is new or empty. It is all or nothing.

    `load_pretrained` and transformers 4 load the result. transformers 5 fails on every SpQR checkpoint.

    Raises `CheckpointError`, also for what the format cannot hold: a quantized layer with a bias, or with a
    size that 16 doesn't divide, and the layers of other backends.
    """
    path = Path(folder).resolve()
    try:
        if path.exists() and any(path.iterdir()):
            raise ValueError("it is not empty; name a new or an empty folder")
        layers = _spqr_layers(model)
        tensors = _tensors(model, layers)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".qplug-writing-") as scratch:
            staging = Path(scratch, "checkpoint")
            _config(model, layers, tensors).save_pretrained(staging)
            save_file(tensors, staging / WEIGHTS_FILE, metadata={"format": "pt"})
            for companion in (getattr(model, "generation_config", None), tokenizer):
                if companion is not None:
                    companion.save_pretrained(staging)
            staging.replace(path)
    except (OSError, SafetensorError, ValueError) as error:
        raise qplug.CheckpointError(f"cannot write {folder}: {error}") from error


def _spqr_layers(model: Any) -> dict[str, SpqrLinear]:
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        raise ValueError(f"a {type(model).__name__} is no transformers model; use qplug.save")
    layers = {}
    for name, module in model.named_modules():
        if isinstance(module, SpqrLinear):
            if module.bias is not None or module.in_features % TILE or module.out_features % TILE:
                raise ValueError(
                    f"the format holds neither a bias nor a size that {TILE} doesn't divide, as {name} has; "
                    "exclude such layers when quantizing, or use qplug.save"
                )
            layers[name] = module
        elif hasattr(module, "qplug_implementation"):
            raise ValueError(f"{name} was compressed by another backend; use qplug.save")
    if not layers:
        raise ValueError('the model has no SpQR layer; call qplug.quantize(model, "spqr") first')
    return layers


def _tensors(model: nn.Module, layers: dict[str, SpqrLinear]) -> dict[str, Tensor]:
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    state = {key: tensor for key, tensor in model.state_dict().items() if key not in tied}
    # spqr-quant's own converter writes a permutation even where it changes nothing.
    state |= {
        f"{name}.in_perm": pack_permutation(layer.packed.permutation()) for name, layer in layers.items()
    }
    tensors = {}
    for key, tensor in state.items():
        tensors[key] = tensor.to(
            "cpu", torch.float16 if tensor.is_floating_point() else tensor.dtype
        ).contiguous()
        if tensors[key].isinf().any() and not tensor.isinf().any():
            raise ValueError(
                f"{key} is beyond the range of FP16, which the format prescribes; use qplug.save"
            )
    return tensors


def _config(model: Any, layers: dict[str, SpqrLinear], tensors: dict[str, Tensor]) -> Any:
    floats = [
        name for name, module in model.named_modules() if isinstance(module, nn.Linear) and name not in layers
    ]
    keys = [f"{layer}.{name}" for layer in layers for name in TENSOR_DTYPES]
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], torch.float16
    config.quantization_config = FORMAT | {
        # transformers 4 looks here for the names of parameters, and transformers 5 for those of modules.
        "modules_to_not_convert": [*(f"{name}.weight" for name in floats), *floats],
        "shapes": {f"{key}.shape": len(tensors[key]) for key in keys},
    }
    text_config = config.get_text_config()
    # An assignment to `rope_scaling` would replace `rope_parameters`, of which it is now an alias.
    vars(text_config).update(_version_4_rope(text_config))
    return config


def _version_4_rope(config: Any) -> dict[str, Any]:
    """The keys that transformers 4 reads. It ignores `rope_parameters`, and silently takes its defaults."""
    rope, keys = getattr(config, "rope_parameters", None) or {}, {}
    if config.model_type in ("gemma3_text", "gemma3n_text", "olmo3"):
        keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if "rope_theta" not in rope:
        return {}
    scaling = dict(rope)
    keys |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if config.model_type.startswith("gpt_neox"):
        keys |= {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope["partial_rotary_factor"]}
    if config.model_type == "phi3":
        # Its configuration takes only the oldest spelling, and has the original length beside it.
        scaling["type"] = scaling.pop("rope_type")
        scaling.pop("original_max_position_embeddings", None)
    return keys | {"rope_scaling": None if rope["rope_type"] == "default" else scaling}
