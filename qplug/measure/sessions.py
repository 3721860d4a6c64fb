"""The bases of a model that is open in another runtime. Metrics and clocks take one for the model itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from qplug.errors import QplugError
from qplug.runtime import WindowScore


class NoOutputs(QplugError):
    """A session was called that cannot give a model's outputs. The metrics that need them do not apply."""


class Session(nn.Module):
    """Runs an exported model. A subclass's `forward` takes and gives what the original's does, on the CPU.

    `implementation` names the runtime's version and device for the report, and `notes` go into the row.
    `files` are those that it loaded its weights from, which give the row's size. By default they are all
    that have the runtime's suffix.
    """

    def __init__(self, implementation: str, notes: tuple[str, ...] = (), files: Sequence[Path] = ()) -> None:
        super().__init__()
        self.implementation = implementation
        self.notes = notes
        self.files = files

    def peak_bytes(self) -> int | None:
        """Return the most memory that the runtime has held while it was timed, or `None` if it is unknown."""
        return None

    def close(self) -> None:
        """Free the model, and end every process that the session started."""


class LanguageSession(Session):
    """Runs a language model in a server, which scores texts and times itself but gives no logits."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NoOutputs("the runtime gives no logits")

    def score(self, windows: Tensor, context: int, original: Callable[[Tensor], Tensor]) -> list[WindowScore]:
        """Score each of `windows`, int64 [count, length], on its tokens after the first `context` + 1.

        `original` takes one window [length], and gives the original model's log-probabilities for those
        tokens, as FP32 [length - context - 1, vocabulary] on the CPU.
        """
        raise NotImplementedError

    def time(self, prompts: Tensor, steps: int) -> tuple[float, float]:
        """Return the milliseconds for `prompts`, int64 [batch, length], and for one of `steps` steps after.

        A step gives each row one more token. Nothing may be kept from an earlier call's prompts.
        """
        raise NotImplementedError
