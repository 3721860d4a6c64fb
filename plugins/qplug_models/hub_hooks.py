"""`--model org/name` or a folder: transformers and diffusers models, and folders that qplug saved."""

from __future__ import annotations

from typing import TYPE_CHECKING

import qplug
from qplug_models.flags import with_flag_use
from qplug_models.text import with_random_calibration

if TYPE_CHECKING:
    import torch


@qplug.hookimpl
def qplug_prepare_model(ref: str) -> None:
    from qplug_models.source import find_source, names_folder_or_repository

    # A bare word is more likely another plugin's, and is not worth a request to the hub.
    if names_folder_or_repository(ref):
        find_source(ref).model_class()


# Last, because almost any word could be the name of a repository.
@qplug.hookimpl(trylast=True)
def qplug_build_model(
    ref: str, device: torch.device, dtype: torch.dtype, seed: int, settings: qplug.Settings
) -> qplug.Workload:
    from qplug_models.source import find_source

    source = find_source(ref)

    from qplug_models.checkpoint_size import checkpoint_bytes, with_checkpoint_bytes
    from qplug_models.pretrained import pretrained_workload

    workload = with_random_calibration(pretrained_workload(source, device, dtype, seed, settings), settings)
    return with_flag_use(with_checkpoint_bytes(workload, checkpoint_bytes(source, workload)), settings)
