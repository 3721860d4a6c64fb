"""`--model` for a Hugging Face SpQR checkpoint, or for a folder of per-layer SpQR files."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import qplug
from qplug_spqr.detection import holds_spqr, local_folder

if TYPE_CHECKING:
    import torch

_MEANING = (
    "this is an SpQR checkpoint: the baseline is its weights decoded to floats, not the original model, "
    "and spqr runs its layers as they are stored"
)


@qplug.hookimpl
def qplug_build_model(
    ref: str, device: torch.device, dtype: torch.dtype, settings: qplug.Settings
) -> qplug.Workload | None:
    if not holds_spqr(ref):
        return None
    import torch

    from qplug_spqr.reading import build_model, read_tokenizer

    folder = local_folder(ref)
    model, _ = build_model(folder, device, torch.float16 if settings.own_dtype else dtype, decoded=True)
    workload = qplug.text_workload(model.to(device), read_tokenizer(folder), settings)
    return dataclasses.replace(workload, warnings=(_MEANING, *workload.warnings))
