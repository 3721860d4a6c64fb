"""Keeps the baseline and a variant on the GPU together where both fit, and lets them take turns where not."""

from __future__ import annotations

import contextlib
import copy
import gc
from collections.abc import Iterator

import torch
from torch import nn

from qplug.compress.walk import find_layers
from qplug.errors import QplugError, one_line
from qplug.measure.memory import held_bytes

# Left free for fragmentation and for the workspaces of libraries.
_SPARE_SHARE = 0.1


class Placement:
    """Makes `subject`, a copy of the baseline on the device. Unless `together`, the baseline is moved off."""

    def __init__(self, baseline: nn.Module, device: torch.device, call_bytes: int) -> None:
        """`call_bytes` is what a call needs beside the weights."""
        self._baseline = baseline
        self._device = device
        self._call_bytes = call_bytes
        self.together = self._has_room()
        if self.together:
            self.subject = _copy(baseline)
        else:
            self.subject = _copy(baseline.to("cpu")).to(device)

    def reunite(self) -> None:
        """Bring the baseline back if the subject has shrunk enough."""
        if not self.together and self._has_room():
            self._baseline.to(self._device)
            self.together = True

    @contextlib.contextmanager
    def baseline_in_place(self) -> Iterator[None]:
        self.restore_baseline()
        try:
            yield
        finally:
            if not self.together:
                self._baseline.to("cpu")
                self.subject.to(self._device)

    def restore_baseline(self) -> None:
        if not self.together:
            self.subject.to("cpu")
            self._baseline.to(self._device)

    def _has_room(self) -> bool:
        """Whether the device can take the baseline's weights once more."""
        if self._device.type != "cuda":
            return True
        gc.collect()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self._device)
        # Under graph replay each of the two models keeps a call's memory for itself.
        return held_bytes(self._baseline) + 2 * self._call_bytes + _SPARE_SHARE * total <= free


@contextlib.contextmanager
def refusing_calls_to(original: nn.Module) -> Iterator[None]:
    """A deep copy shares closures with its original, and through one it would measure as a perfect match."""

    def refuse(module: nn.Module, args: object) -> None:
        raise QplugError(
            "the model's copy calls the layers of the original, as through a closure or a global variable, "
            "so the compressed ones would not be measured; reach them through self"
        )

    with contextlib.ExitStack() as hooks:
        for site in find_layers(original).values():
            hooks.enter_context(site.module.register_forward_pre_hook(refuse))
        yield


def _copy(model: nn.Module) -> nn.Module:
    try:
        return copy.deepcopy(model)
    except TypeError as error:
        raise QplugError(f"variants are made from deep copies of the model: {one_line(error)}") from error
