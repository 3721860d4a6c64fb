"""Finds out what each pool has: which device, whether another pool has the same, and the model."""

from __future__ import annotations

import itertools
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qplug.errors import UsageError
from qplug.measure.environment import describe_device, describe_software
from qplug.report.cards import card_folder
from qplug.run.jobs import FindModel
from qplug.workers.dispatcher import Dispatcher
from qplug.workers.events import Failure, Send, Stage
from qplug.workers.interface import Pool


@dataclass(frozen=True)
class InspectDevice:
    device: str | None


@dataclass(frozen=True)
class DeviceFacts:
    """`parts` name its GPU or its cores, uniquely among machines. `gpus` counts those of its machine."""

    environment: Mapping[str, Any]
    parts: tuple[str, ...]
    is_gpu: bool
    gpus: int


def send_device(job: InspectDevice, send: Send) -> None:
    send(Stage("looking at the device"))
    import torch

    from qplug.run.workloads import choose_device

    device = choose_device(job.device)
    if device.type == "cuda":
        parts = [str(torch.cuda.get_device_properties(device).uuid)]
    else:
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else [0]
        parts = [f"{socket.gethostname()} {device.type} {core}" for core in cores]
    environment = describe_software() | describe_device(device)
    send(DeviceFacts(environment, tuple(parts), device.type == "cuda", torch.cuda.device_count()))


def find_model(job: FindModel, send: Send) -> None:
    send(Stage("looking for the model"))
    from qplug.run.workloads import model_plugins

    for plugin in model_plugins(job.model.plugins) if job.model.ref else ():
        plugin.hook.qplug_prepare_model(ref=job.model.ref, settings=job.model.settings)


def inspect_device(pool: Pool) -> DeviceFacts:
    answer = pool.ask(InspectDevice(pool.device))
    if isinstance(answer, Failure):
        raise UsageError(answer.reason)
    assert isinstance(answer, DeviceFacts)
    return answer


def check_devices(workers: Dispatcher) -> None:
    """Give each pool its environment. A second one on the same GPU is left out."""
    found = workers.vet(inspect_device)
    repeated: dict[Pool, str] = {}
    crowded: dict[str, None] = {}
    for first, second in itertools.combinations(found, 2):
        if set(found[first].parts).isdisjoint(found[second].parts):
            continue
        if found[first].is_gpu:
            repeated.setdefault(second, f"it has the GPU of {first.name}; give each a GPU of its own")
        else:
            crowded |= dict.fromkeys([first.name, second.name])
    workers.leave_out(repeated)
    if crowded:
        workers.warn(f"{', '.join(crowded)} share processor cores, so their timings disturb each other")
    for pool in workers.pools:
        pool.environment = found[pool].environment


def take_helpers(workers: Dispatcher) -> tuple[Dispatcher, list[Pool]]:
    """Give the first pool by itself, and those of the others that round exactly as it does."""
    lead, *others = workers.pools
    own = _rounding_of(lead)
    unlike = {
        pool: f"it has {_rounding_of(pool)}, which would round otherwise than the {own} of {lead.name}"
        for pool in others
        if _rounding_of(pool) != own
    }
    helpers = Dispatcher(others, workers.warn, remote=workers.remote)
    helpers.leave_out(unlike)
    return Dispatcher([lead], workers.warn), helpers.pools


def _rounding_of(pool: Pool) -> str:
    facts = pool.environment
    threads = f" on {facts.get('threads')} threads" if pool.card.startswith("cpu") else ""
    return f"{pool.card}{threads} with torch {facts.get('torch')}"


def separate_cards(workers: Dispatcher) -> None:
    """The first pool's card is the report's. The logs and images of others go in folders of their own."""
    for pool in workers.pools:
        if pool.out and pool.card != workers.pools[0].card:
            pool.out /= card_folder(pool.card)
