"""Forward passes that can wait at the entrance of a block.

Python cannot suspend a plain function, so each batch's pass lives on a thread, whose stack keeps what the
model needs later: skip connections, masks, an encoder's output. Only one thread runs at any time. The blocks
themselves run on the caller's thread, since each computing thread would get its own team of CPU workers and
its own cuBLAS workspace.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from qplug.compress.calibration.blocks import Block
from qplug.compress.calibration.placement import Forward
from qplug.inputs.batches import Call

_ABANDON = object()


class _AbandonedError(BaseException):
    """Unwinds a pass that is no longer needed. A model's own `except Exception` lets it through."""


class _Modes:
    """The settings that torch keeps for each thread, as they are where this is made."""

    def __init__(self) -> None:
        self._inference = torch.is_inference_mode_enabled()
        self._default_device = torch.get_default_device()
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in ("cpu", "cuda")
        ]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with torch.inference_mode(self._inference), torch.no_grad(), contextlib.ExitStack() as stack:
            if self._default_device != torch.get_default_device():
                stack.enter_context(self._default_device)
            if self._stream is not None:
                stack.enter_context(torch.cuda.stream(self._stream))
            for kind, dtype, enabled in self._autocast:
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled))
            yield


@dataclass(frozen=True)
class Request:
    """A call of a block that a pass is waiting to have made for it."""

    block: Block
    call: Call
    modes: _Modes


class Pass(threading.Thread):
    """One batch's way through the model. `request` is what it waits for, or `None` once it has ended."""

    def __init__(self, run_model: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self.request: Request | None = None
        self._run_model = run_model
        self._modes = _Modes()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._reports: queue.SimpleQueue[Request | BaseException | None] = queue.SimpleQueue()

    def begin(self) -> None:
        self.start()
        self._await_report()

    def answer(self, output: Any) -> None:
        """Hand the pass its block's output, and let it run up to the next block."""
        self._answers.put(output)
        self._await_report()

    def abandon(self) -> None:
        self._answers.put(_ABANDON)
        if self.is_alive():
            self.join()
        self.request = None

    def run(self) -> None:
        # torch sets up a thread's CPU workers on the first question, and would then undo the limit.
        torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with self._modes.applied():
                self._run_model()
        except _AbandonedError:
            pass
        except BaseException as error:
            self._reports.put(error)
        else:
            self._reports.put(None)

    def ask(self, block: Block, call: Call) -> Any:
        self._reports.put(Request(block, call, _Modes()))
        output = self._answers.get()
        if output is _ABANDON:
            raise _AbandonedError
        return output

    def _await_report(self) -> None:
        report = self._reports.get()
        if isinstance(report, BaseException):
            raise report
        self.request = report


def wait_at(block: Block, forward: Forward, call: Call) -> Any:
    """Stands in for a block's `forward`: a pass waits here, and any other caller goes through."""
    thread = threading.current_thread()
    return thread.ask(block, call) if isinstance(thread, Pass) else forward(*call[0], **call[1])


@contextlib.contextmanager
def started(runs: Sequence[Callable[[], None]]) -> Iterator[list[Pass]]:
    """A pass for each of `runs`, waiting at its first block. None of them outlives the context."""
    passes = [Pass(run) for run in runs]
    workers = torch.get_num_threads()
    try:
        try:
            for forward_pass in passes:
                forward_pass.begin()
        finally:
            # Each pass's limit on its own workers also became the default for threads yet to start.
            torch.set_num_threads(workers)
        yield passes
    finally:
        for forward_pass in passes:
            forward_pass.abandon()
