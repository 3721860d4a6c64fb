"""The errors that qplug raises on purpose. Each message is one line that names the cause and the fix."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class QplugError(Exception):
    """A fault that the user can mend. The command line prints it without a traceback."""

    def __str__(self) -> str:
        # Messages quote files and other people's errors.
        return printable(super().__str__())


class UsageError(QplugError, ValueError):
    """A wrong call: an unknown name, a bad value or a missing file."""


class FormatError(UsageError):
    """An export format cannot hold a model's layers exactly, though it may hold another variant of it."""


class PluginError(QplugError):
    """A plugin could not be loaded, or broke the contract of a hook."""


class CheckpointError(QplugError):
    """A saved model could not be written or read."""


def suggest(word: str, valid: Iterable[str]) -> str:
    """The end of a message about a misspelling: the nearest valid word, and all of them."""
    choices = list(valid)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.5)
    listing = f"choose from {', '.join(choices)}"
    return f"did you mean {nearest[0]!r}? ({listing})" if nearest else listing


def printable(text: str) -> str:
    """Foreign text as one line, with control characters spelled out so that a terminal won't obey them."""
    line = " ".join(text.split())
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def one_line(error: BaseException) -> str:
    """An exception as a single line. Foreign ones keep their type, which is often half of the message."""
    text = printable(str(error))
    if isinstance(error, QplugError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Libraries and file systems raise all kinds of errors, and callers should need to catch only one."""
    try:
        yield
    except QplugError:
        raise
    except Exception as error:
        raise CheckpointError(f"{action}: {one_line(error)}") from error
