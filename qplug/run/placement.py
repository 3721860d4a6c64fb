"""Keeps the baseline and a variant on the GPU together where both fit, and lets them take turns where not."""

from __future__ import annotations

import contextlib
import copy
import gc
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qplug.compress.walk import find_layers
from qplug.errors import QplugError, one_line
from qplug.inputs.batches import model_device
from qplug.measure.memory import held_bytes
from qplug.measure.sessions import Session

# Left free for fragmentation and for the workspaces of libraries.
_SPARE_SHARE = 0.1


class Placement:
    """Makes `subject`, a copy of the baseline on the device. Unless `together`, the baseline is moved off.

    Models that take turns are too large to be held twice, so the float weights are then at most once on the
    device and once on the host.
    """

    def __init__(self, baseline: nn.Module, device: torch.device, call_bytes: int) -> None:
        """`call_bytes` is what a call needs beside the weights."""
        self._baseline = baseline
        self._device = device
        self._call_bytes = call_bytes
        # The subject's copy of each of the baseline's tensors, until it has been replaced.
        self._twins: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.together = self._has_room()
        if self.together:
            self.subject = _copy(baseline, {})
            return
        twins: dict[int, Any] = {}
        try:
            twins.update((id(each), _copy_on(device, each)) for each in _plain_tensors(baseline.to("cpu")))
            self._twins.update(twins)
            self.subject = _copy(baseline, twins).to(device)
        except BaseException:
            twins.clear()
            baseline.to(device)
            raise

    def reunite(self) -> None:
        """Bring the baseline back if the subject has shrunk enough."""
        if not self.together and self._has_room():
            self._baseline.to(self._device)
            self.together = True

    @contextlib.contextmanager
    def baseline_before_changes(self) -> Iterator[None]:
        """Let the baseline run while the subject still has the same weights, which it then borrows."""
        with contextlib.nullcontext() if self.together else _lent(self._baseline, self._device, self._twins):
            yield

    @contextlib.contextmanager
    def baseline_in_place(self) -> Iterator[None]:
        """Let the baseline run. The subject may be off the device meanwhile."""
        with (
            contextlib.nullcontext() if self.together else _traded(self.subject, self._baseline, self._device)
        ):
            yield

    def restore_baseline(self) -> None:
        if not self.together:
            self.subject.to("cpu")
            self._baseline.to(self._device)

    def _has_room(self) -> bool:
        """Whether the device can take the baseline's weights once more."""
        # Under graph replay each of the two models keeps a call's memory for itself.
        return _fits_again(self._baseline, self._device, 2 * self._call_bytes)


@contextlib.contextmanager
def baseline_in_place(subject: nn.Module, baseline: nn.Module) -> Iterator[bool]:
    """Let a metric run the baseline on the subject's device, since a CPU would round otherwise.

    Where the baseline waits on the host, the two trade places meanwhile, and this yields true. That takes
    many seconds for a large model, so do all of the baseline's work in few turns.
    """
    device = model_device(subject)
    trades = (
        device.type != "cpu" and model_device(baseline).type == "cpu" and not isinstance(subject, Session)
    )
    with _traded(subject, baseline, device) if trades else contextlib.nullcontext():
        yield trades


@contextlib.contextmanager
def _traded(subject: nn.Module, baseline: nn.Module, device: torch.device) -> Iterator[None]:
    with _on_host(subject, device), _lent(baseline, device, {}):
        yield


@contextlib.contextmanager
def _lent(model: nn.Module, device: torch.device, borrowed: Mapping[int, Tensor]) -> Iterator[None]:
    """The host keeps its values meanwhile, since copying them back would take longer than the rest."""
    kept = [(tensor, tensor.data) for tensor in _plain_tensors(model)]
    try:
        for tensor, _ in kept:
            tensor.data = borrowed.get(id(tensor), tensor).data.to(device)
        model.to(device)
        yield
    finally:
        for tensor, values in kept:
            tensor.data = values
        model.to("cpu")


@contextlib.contextmanager
def room_for_a_copy(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Have a model wait on the host, if it is on the device and would not fit there a second time."""
    is_there = all(tensor.device.type == device.type for tensor in (*model.parameters(), *model.buffers()))
    with _on_host(model, device) if is_there and not _fits_again(model, device) else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _on_host(model: nn.Module, device: torch.device) -> Iterator[None]:
    try:
        model.to("cpu")
        yield
    finally:
        # What had the device meanwhile may be kept only by reference cycles.
        gc.collect()
        model.to(device)


def _fits_again(model: nn.Module, device: torch.device, more_bytes: int = 0) -> bool:
    if (memory := _free_and_total_bytes(device)) is None:
        return True
    free, total = memory
    return held_bytes(model) + more_bytes + _SPARE_SHARE * total <= free


def _free_and_total_bytes(device: torch.device) -> tuple[int, int] | None:
    if device.type != "cuda":
        return None
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)


def _plain_tensors(model: nn.Module) -> list[Tensor]:
    """Other libraries' subclasses are left to move and copy themselves."""
    tensors = (*model.parameters(), *model.buffers())
    return [each for each in tensors if type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided]


def _copy_on(device: torch.device, tensor: Tensor) -> Tensor:
    values = tensor.detach().to(device, copy=True)
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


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


def _copy(model: nn.Module, made_already: dict[int, Any]) -> nn.Module:
    try:
        return copy.deepcopy(model, made_already)
    except TypeError as error:
        raise QplugError(f"variants are made from deep copies of the model: {one_line(error)}") from error
