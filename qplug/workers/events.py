"""What a worker tells its pool, and the one-line JSON form in which jobs and events travel."""

from __future__ import annotations

import dataclasses
import json
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from qplug.json_format import decode_record


@dataclass(frozen=True)
class Stage:
    """Says what the worker is doing, as it reads after "while".

    metric: the plugin that is in control.
    watched: whether it waits for nothing but computing, so that it has hung if its processes stand still.
    """

    text: str
    done: int = 0
    total: int | None = None
    metric: str | None = None
    watched: bool = False


@dataclass(frozen=True)
class Turn:
    """A job of many steps starts another, which gets the whole timeout. `variant` is in control."""

    variant: str | None = None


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


def encode(message: Any) -> str:
    """A job or an event is one of qplug's dataclasses, and holds only plain data."""
    record = f"{type(message).__module__}:{type(message).__name__}"
    return json.dumps({"record": record, "items": dataclasses.asdict(message)}, default=dict) + "\n"


def decode(line: str) -> Any:
    message = json.loads(line)
    if not message["record"].startswith("qplug."):
        raise ValueError(f"{message['record']} is not one of qplug's records")
    return decode_record(pkgutil.resolve_name(message["record"]), message["items"])
