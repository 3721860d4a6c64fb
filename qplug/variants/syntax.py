"""Parses a variant, which is written `backend[:option=value]...`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from qplug.errors import UsageError
from qplug.registry import backend_aliases


@dataclass(frozen=True)
class Variant:
    """A variant names a backend and its options, not yet checked. `text` is the user's own spelling."""

    text: str
    backend: str
    options: Mapping[str, str]


def parse_variant(text: str) -> Variant:
    """Split a variant into its parts. A colon before a slash, as in a Windows path, stays in its value."""
    text = text.strip()
    backend, *pieces = (piece.strip() for piece in text.split(":"))
    if not backend or "=" in backend:
        raise UsageError(f"{text!r} names no backend; write a variant as backend:option=value")
    options: dict[str, str] = {}
    name = ""
    for piece in pieces:
        if "=" in piece:
            name, value = (part.strip() for part in piece.split("=", 1))
            if name in options:
                raise UsageError(f"{text!r} sets {name!r} twice; keep one")
            options[name] = value
        elif name and piece.startswith(("/", "\\")):
            options[name] += f":{piece}"
        else:
            raise UsageError(f"{piece!r} in {text!r} has no value; write an option as name=value")
    return Variant(text, backend_aliases().get(backend, backend), options)


def parse_variants(texts: str | Iterable[str]) -> list[Variant]:
    """Parse variants that are separated by commas, or given as a list."""
    pieces = texts.split(",") if isinstance(texts, str) else texts
    variants = [parse_variant(piece) for piece in pieces if piece.strip()]
    if not variants:
        raise UsageError("no backend was given; name one or more, such as dense,bnb")
    spellings = [variant.text for variant in variants]
    for spelling in spellings:
        if spellings.count(spelling) > 1:
            raise UsageError(f"{spelling!r} is listed twice; keep one")
    return variants
