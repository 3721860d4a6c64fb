"""A worker's loop. It reads jobs from standard input, and writes events to standard output."""

from __future__ import annotations

import faulthandler
import gc
import os
import pkgutil
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import TextIO

from qplug.errors import UsageError, one_line
from qplug.workers.events import Done, Failure, decode, encode


def serve(work: Mapping[type, str], importing: tuple[type, ...] = ()) -> None:
    """`work` names each kind of job's function as "module:function", to be imported when it is needed.

    importing: the kinds of job that do little but import libraries.
    """
    jobs, events = _take_channels()
    faulthandler.enable()

    lock = threading.Lock()

    def send(event: object) -> None:
        with lock:
            events.write(encode(event))
            events.flush()

    for line in jobs:
        try:
            job = decode(line)
            with _uncollected() if isinstance(job, importing) else nullcontext():
                pkgutil.resolve_name(work[type(job)])(job, send)
        except BaseException as error:  # A plugin that calls sys.exit() has failed like any other.
            traceback.print_exc()
            send(Failure(one_line(error), usage=isinstance(error, UsageError)))
        else:
            send(Done())
    # Spares the interpreter a second of collecting garbage on its way out.
    gc.freeze()


@contextmanager
def _uncollected() -> Iterator[None]:
    """What imports make lives to the end, and searching it for garbage takes a seventh of their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _take_channels() -> tuple[TextIO, TextIO]:
    """Move the pipes out of reach: whatever a plugin prints goes to the log, and it has nothing to read."""
    jobs = os.fdopen(os.dup(0), encoding="utf-8")
    events = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # Ends any line that a start-up script left open.
    events.write("\n")
    return jobs, events
