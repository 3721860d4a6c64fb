"""What a worker tells the runner, and the one-line JSON form in which jobs and events travel."""

from __future__ import annotations

import dataclasses
import json
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from qplug.results import Result


@dataclass(frozen=True)
class Stage:
    """What the worker is doing, as it reads after "while". `metric` names the plugin that is in control."""

    text: str
    done: int = 0
    total: int | None = None
    metric: str | None = None


@dataclass(frozen=True)
class Turn:
    """A job of many steps starts another, which gets the whole timeout. `variant` is in control."""

    variant: str | None = None


@dataclass(frozen=True)
class Facts:
    """The machine and the model as a worker found them."""

    environment: Mapping[str, Any]
    workload: Mapping[str, Any]
    warnings: tuple[str, ...] = ()
    fingerprint: Mapping[str, int] | None = None


@dataclass(frozen=True)
class CellResult:
    cell: int
    result: Result


@dataclass(frozen=True)
class Done:
    """The last event of a job that went well. A worker's exit status proves nothing."""


@dataclass(frozen=True)
class Failure:
    """The last event of a job that did not. `usage` marks a wrong call, and `stage` is where it happened."""

    reason: str
    usage: bool = False
    stage: Stage | None = None


Send = Callable[[object], None]


class Job(Protocol):
    """A dataclass of plain data, which runs in a worker."""

    def run(self, send: Send) -> None: ...


def encode(message: object) -> str:
    return json.dumps(_to_plain(message)) + "\n"


def decode(line: str) -> Any:
    return _from_plain(json.loads(line))


def _to_plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: _to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"record": f"{type(value).__module__}:{type(value).__name__}", "items": fields}
    if isinstance(value, Mapping):
        return {"items": {key: _to_plain(item) for key, item in value.items()}}
    if isinstance(value, tuple | list):
        return [_to_plain(item) for item in value]
    return value


def _from_plain(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(_from_plain(item) for item in value)
    if not isinstance(value, dict):
        return value
    items = {key: _from_plain(item) for key, item in value["items"].items()}
    if "record" not in value:
        return items
    if not value["record"].startswith("qplug."):
        raise ValueError(f"{value['record']} is not one of qplug's records")
    return pkgutil.resolve_name(value["record"])(**items)
