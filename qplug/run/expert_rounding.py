"""Has other devices round some of a block's experts, in the very batches that this one would."""

from __future__ import annotations

import contextlib
import tempfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qplug.checkpoint.layer_records import Rebuilder, Record, bias_memory, can_rebuild, record_of
from qplug.compress.converter import Converter, Gathered, Outcomes
from qplug.compress.journal import Outcome
from qplug.compress.replace import PlannedVariant
from qplug.compress.walk import find_layers, plain_layer
from qplug.errors import PluginError, UsageError, one_line
from qplug.inputs.batches import map_tensors, model_device, move_tensors
from qplug.layers.experts import Experts, stack_of
from qplug.layers.label import make_layer
from qplug.layers.loader import find_loader
from qplug.measure.outputs import tensors_in
from qplug.measure.room import free_memory
from qplug.records import Plan, Statistics
from qplug.run.jobs import RoundExperts
from qplug.run.workloads import choose_device
from qplug.variants.resolve import resolve_variant
from qplug.workers.errands import await_answer
from qplug.workers.events import Send, Stage

# One to work on, and one for when that is done while this device is busy with a batch of its own.
_BATCHES_FOR_EACH = 2
# A batch is handed out only while the host has room for it this many times over.
_HOST_COPIES = 4
_HOST = torch.device("cpu")

Records = Mapping[str, Record]


class SideBySide:
    """A `Schedule` with so many helping devices. This one rounds a batch itself whenever they are all busy.

    The statistics of one projection of a module's experts do not depend on one another's rounding, so the
    next batch is gathered meanwhile. All are in the model before calibration goes on to anything else.
    """

    def __init__(self, helpers: int, folder: Path, send: Send) -> None:
        self._helpers, self._folder, self._send = helpers, folder, send
        self._rebuild = Rebuilder()
        self._rounded = 0
        self._faults: dict[str, None] = {}
        # By identity, the variants that have rounded a batch here, and whether each drew random numbers.
        self._draws: dict[int, bool] = {}
        self._is_open = False

    @property
    def notes(self) -> list[str]:
        none = "this device did all the work, since others take only experts, and only from several batches"
        return [
            f"other devices rounded {self._rounded} of the layers" if self._rounded else none,
            *self._faults,
        ]

    def __call__(self, converter: Converter, batches: Iterable[Gathered]) -> Iterator[Outcomes]:
        left = Counter(_series(converter, name) for name in converter.work)
        waiting: deque[tuple[Future[Records | None] | None, Outcomes]] = deque()
        with ThreadPoolExecutor(_BATCHES_FOR_EACH * self._helpers) as threads, self._opened():
            for gathered in batches:
                left.subtract(series := [_series(converter, name) for name in gathered])
                is_last = not all(left[each] for each in series)
                busy = sum(answer is not None and not answer.done() for answer, _ in waiting)
                is_taken = not is_last and busy < _BATCHES_FOR_EACH * self._helpers
                if is_taken and (request := self._request(converter, gathered)):
                    answer = threads.submit(self._ask, request)
                    waiting.append((answer, self._from_answer(converter, request, answer)))
                else:
                    waiting.append((None, self._here(converter, gathered)))
                # These would otherwise live on while the next ones are gathered.
                gathered, request = {}, None
                while waiting and (is_last or waiting[0][0] is None or waiting[0][0].done()):
                    yield waiting.popleft()[1]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[None]:
        self._is_open = True
        try:
            yield
        finally:
            self._is_open = False

    def _here(self, converter: Converter, gathered: Gathered) -> Outcomes:
        new = {id(converter.work[name]) for name in gathered if not _is_finished(converter, name)}
        device = _device_for(converter, gathered)
        before, outcomes = _generator_states(device), list(converter.outcomes(gathered))
        has_drawn = not all(map(torch.equal, before, _generator_states(device)))
        self._draws |= {each: has_drawn or self._draws.get(each, False) for each in new}
        return outcomes

    def _request(self, converter: Converter, gathered: Gathered) -> dict[str, Any] | None:
        """Copy a batch to the host as plain data, or give `None` if only this process would get it right."""
        variants = {id(converter.work[name]): converter.work[name] for name in gathered}
        if any(self._draws.values()):
            self._faults["the backend draws random numbers, which only one device can do in order"] = None
            return None
        if not (variants.keys() <= self._draws.keys() and all(map(can_rebuild, variants.values()))):
            return None
        if any(_is_finished(converter, name) or _is_stored(converter, name) for name in gathered):
            return None
        layers = {name: _describe(converter, name, own) for name, own in gathered.items()}
        if _HOST_COPIES * sum(each.nbytes for each in tensors_in(layers)) > free_memory():
            return None
        return {
            "layers": map_tensors(lambda tensor: tensor.detach().to(_HOST, copy=True), layers),
            "variants": {key: _spell(planned) for key, planned in variants.items()},
            # The code of a user's model may have changed these.
            "settings": (torch.get_num_threads(), torch.get_float32_matmul_precision()),
        }

    def _ask(self, request: Mapping[str, Any]) -> Records | None:
        try:
            with tempfile.TemporaryDirectory(dir=self._folder) as folder:
                torch.save(request, file := Path(folder, "batch"))
                if (answer := await_answer(file, self._send, lambda: self._is_open)) is None:
                    return None
                records: Records = torch.load(answer, map_location=_HOST, weights_only=True)
                return records
        except (OSError, RuntimeError) as error:
            self._faults[f"a batch could not be handed out through {self._folder}: {one_line(error)}"] = None
            return None

    def _from_answer(
        self, converter: Converter, request: Mapping[str, Any], answer: Future[Records | None]
    ) -> Outcomes:
        if (records := answer.result()) is None:
            self._helpers -= 1
            device = _device_for(converter, request["layers"])
            yield from converter.outcomes(_statistics_in(request, device))
            return
        self._rounded += len(records)
        for name, gathered in _statistics_in(request, _HOST).items():
            yield (
                name,
                Outcome(self._rebuild(records[name], converter.sites[name]), converter.lack(name, gathered)),
            )


def round_experts(job: RoundExperts, send: Send) -> None:
    """On a helping device: replace the batch in a file with the records of its compressed layers."""
    send(Stage("rounding experts", watched=True))
    if (device := choose_device(job.device)).type == "cuda":
        torch.cuda.set_device(device)
    records = _records_for(torch.load(job.file, map_location=_HOST, weights_only=True), device)
    torch.save(records, job.file)
    # On a cluster, another user's job may come before the next batch.
    torch.cuda.empty_cache()


def _records_for(request: Mapping[str, Any], device: torch.device) -> Records:
    threads, precision = request["settings"]
    torch.set_num_threads(threads)
    torch.set_float32_matmul_precision(precision)
    variants = {key: _planned(*terms) for key, terms in request["variants"].items()}
    model, biases = nn.Module(), {}
    for name, own in request["layers"].items():
        bias = None if own["bias"] is None else nn.Parameter(own["bias"].to(device))
        layer = make_layer(nn.Parameter(own["weight"].to(device)), bias, {}).train(own["training"])
        _add(model, name, layer)
        biases[name] = bias_memory(layer)
    work = {name: variants[own["variant"]] for name, own in request["layers"].items()}
    records = {}
    for name, outcome in Converter(find_layers(model), work, None).outcomes(_statistics_in(request, device)):
        if (record := record_of(outcome.result, biases[name])) is None:
            raise PluginError(f"the backend's layer {name!r} holds tensors that cannot be sent back")
        records[name] = move_tensors(record, _HOST)
    return records


def _series(converter: Converter, name: str) -> object:
    """Equal for the layers whose batches calibration gathers one after another, from the same tokens."""
    if not isinstance(converter.sites[name].model.get_submodule(stack_of(name)), Experts):
        return name
    return stack_of(name), name.rpartition(".")[2], id(converter.work[name])


def _is_finished(converter: Converter, name: str) -> bool:
    return converter.journal is not None and name in converter.journal.finished


def _is_stored(converter: Converter, name: str) -> bool:
    return converter.sites[name].stored_tensors(converter.work[name].resolved.plugin.name) is not None


def _device_for(converter: Converter, names: Iterable[str]) -> torch.device:
    return converter.device or model_device(converter.sites[next(iter(names))].module)


def _generator_states(device: torch.device) -> list[torch.Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


def _describe(converter: Converter, name: str, statistics: Statistics | None) -> dict[str, Any]:
    layer = plain_layer(converter.sites[name].module)
    return {
        "weight": layer.weight,
        "bias": layer.bias,
        "training": layer.training,
        "variant": id(converter.work[name]),
        "statistics": statistics and dict(vars(statistics)),
    }


def _statistics_in(request: Mapping[str, Any], device: torch.device) -> Gathered:
    return {
        name: own["statistics"] and Statistics(**move_tensors(own["statistics"], device))
        for name, own in request["layers"].items()
    }


def _spell(planned: PlannedVariant) -> tuple[object, ...]:
    resolved = planned.resolved
    return (
        resolved.variant.text,
        resolved.plugin.version,
        dict(planned.options),
        tuple(planned.plan.statistics),
    )


def _planned(text: str, version: str, options: Mapping[str, str], statistics: Any) -> PlannedVariant:
    resolved = resolve_variant(text)
    if resolved.plugin.version != version:
        raise UsageError(
            f"it has another version of the backend {resolved.plugin.name!r}; install {version} there"
        )
    return PlannedVariant(resolved, Plan(find_loader(resolved.plugin.name, options).options, statistics))


def _add(model: nn.Module, name: str, layer: nn.Module) -> None:
    """Put a layer under its whole name, which a backend may go by."""
    *parents, attribute = name.split(".")
    for parent in parents:
        if parent not in model._modules:
            model.add_module(parent, nn.Module())
        model = model.get_submodule(parent)
    model.add_module(attribute, layer)
