"""Builds a transformers language model from an SpQR checkpoint, without the spqr-quant package."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn

import qplug
from qplug_kernels.spqr.packing import CODE_BITS, TILE
from qplug_kernels.spqr.reference import decode
from qplug_kernels.spqr.validation import check_packed
from qplug_spqr.detection import CONFIG_FILE, holds_spqr, local_folder
from qplug_spqr.sources import Reader, read_contents

FORMAT = {"quant_method": "spqr", "bits": CODE_BITS, "beta1": TILE, "beta2": TILE}


def load_pretrained(
    ref: str | os.PathLike[str], *, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float16
) -> Any:
    """The causal language model in a Hugging Face SpQR checkpoint, or in a folder of per-layer files.

    `ref` is a folder or a hub name. The layers are those of the backend `spqr`, and their float weights are
    never held. Raises `CheckpointError`.
    """
    if not holds_spqr(str(ref)):
        raise qplug.CheckpointError(f"{ref} is no folder or hub repository with an SpQR model")
    model, layers = build_model(local_folder(str(ref)), torch.device(device), dtype, decoded=False)
    try:
        qplug.quantize(model, f"spqr:protect=false:include={'+'.join(layers)}")
    except qplug.QplugError as error:
        raise qplug.CheckpointError(f"cannot load {ref}: {error}") from error
    return model.to(device)


def build_model(
    folder: Path, device: torch.device, dtype: torch.dtype, decoded: bool
) -> tuple[Any, list[str]]:
    """A float model, and the names of the layers that `spqr` will take from the checkpoint as they are.

    Those layers hold the decoded weights, on `device`, or else a placeholder. The rest is on the CPU.
    """
    step = str(folder)
    try:
        model = _skeleton(folder, dtype)
        contents = read_contents(folder, model)
        if not contents.packed:
            raise ValueError("it has no SpQR layer")
        state = {key: _cast(tensor, dtype) for key, tensor in contents.others.items()}
        for name, read in contents.packed.items():
            step = f"the layer {name} of {folder}"
            state[f"{name}.weight"] = _float_weight(model.get_submodule(name), read, device, dtype, decoded)
        step = str(folder)
        _assign(model, state)
    except (qplug.QplugError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise qplug.CheckpointError(f"cannot load {step}: {' '.join(str(error).split())}") from error
    return model.eval().requires_grad_(False), list(contents.packed)


def read_tokenizer(folder: Path) -> Any:
    """`None` if the folder has none. transformers would make up an empty one."""
    if any(folder.glob("tokenizer*")) or any(folder.glob("vocab*")):
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return None


def _skeleton(folder: Path, dtype: torch.dtype) -> Any:
    if not (folder / CONFIG_FILE).is_file():
        raise ValueError(f"copy {CONFIG_FILE} and the tokenizer of the model that was quantized into it")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    quantization = vars(config).pop("quantization_config", FORMAT)
    for key, value in FORMAT.items():
        if quantization.get(key, value) != value:
            raise ValueError(f"its {key} is {quantization[key]}, and only {value} can be read")
    with init_empty_weights(include_buffers=False):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    with contextlib.suppress(OSError):
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.detach().to(dtype) if tensor.is_floating_point() else tensor


def _float_weight(
    layer: nn.Module, read: Reader, device: torch.device, dtype: torch.dtype, decoded: bool
) -> Tensor:
    if not isinstance(layer, nn.Linear):
        raise ValueError(f"it is a {type(layer).__name__}, and no linear layer")
    vars(layer)["qplug_stored"] = {"spqr": read}
    if not decoded:
        return torch.zeros((), dtype=dtype).expand(layer.weight.shape)
    tensors = {name: tensor.to(device) for name, tensor in read().items()}
    return decode(check_packed(layer.out_features, layer.in_features, tensors)).to(dtype)


def _assign(model: Any, state: dict[str, Tensor]) -> None:
    unexpected = model.load_state_dict(state, strict=False, assign=True).unexpected_keys
    # Older releases of transformers saved the rotary frequencies, which the configuration determines.
    if strays := [key for key in unexpected if not key.endswith("inv_freq")]:
        raise ValueError(f"the model has no place for its tensor {strays[0]}")
    model.tie_weights()
    if missing := [key for key, tensor in model.state_dict().items() if tensor.is_meta]:
        raise ValueError(f"it lacks the tensor {missing[0]}")
