"""`--model file.py:function`: a model that the user's own code builds."""

from __future__ import annotations

from typing import TYPE_CHECKING

import qplug

if TYPE_CHECKING:
    import torch


def _split(ref: str) -> tuple[str, str] | None:
    """The file and the function's name, which is empty if it was left out."""
    if ref.endswith(".py"):
        return ref, ""
    path, _, function = ref.rpartition(":")
    return (path, function) if path.endswith(".py") else None


@qplug.hookimpl
def qplug_prepare_model(ref: str) -> None:
    if parts := _split(ref):
        from qplug_models.user_file import import_file

        import_file(parts[0])


@qplug.hookimpl
def qplug_build_model(
    ref: str, device: torch.device, dtype: torch.dtype, seed: int, settings: qplug.Settings
) -> qplug.Workload | None:
    if (parts := _split(ref)) is None:
        return None
    from qplug_models.user_file import user_workload

    return user_workload(*parts, device, dtype, seed, settings)
