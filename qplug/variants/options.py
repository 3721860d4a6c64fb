"""Turns a variant's option strings into checked dataclasses."""

from __future__ import annotations

import dataclasses
import math
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from qplug.errors import PluginError, UsageError, suggest

Options = TypeVar("Options")

_BOOLEANS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number", str: "some text"}


@dataclass(frozen=True)
class CoreOptions:
    """The options that the core gives every layer backend."""

    min_k: int = field(default=0, metadata={"help": "leave layers with fewer input features or channels"})
    layers: Literal["linear", "conv", "all"] = field(default="all", metadata={"help": "which kinds of layer"})
    include: str | None = field(default=None, metadata={"help": "only these layers: globs joined by +"})
    exclude: str | None = field(default=None, metadata={"help": "not these layers: globs joined by +"})
    protect: bool = field(
        default=True,
        metadata={"help": "leave the first and last layers, the output head and the time embedding"},
    )
    embeddings: Literal["unrotated", "same"] | bool = field(
        default=False,
        metadata={
            "help": "also store embedding tables and the output head: in INT8 rows, or in the same format"
        },
    )
    compile: bool = field(default=False, metadata={"help": "time the model under torch.compile"})
    recover: int = field(default=0, metadata={"help": "steps of training to match the float model again"})

    def __post_init__(self) -> None:
        for name in ("min_k", "recover"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} must be 0 or more, not {getattr(self, name)}")


@dataclass(frozen=True)
class OptionHelp:
    """One option as `qplug backends` shows it. `choices` is empty unless the values can be listed."""

    name: str
    default: str
    choices: tuple[str, ...]
    help: str


def option_names(options_type: type[Any] | None) -> list[str]:
    return [] if options_type is None else [option.name for option in _fields(options_type)]


def describe_options(options_type: type[Any] | None) -> list[OptionHelp]:
    if options_type is None:
        return []
    hints = typing.get_type_hints(options_type)
    return [
        OptionHelp(
            option.name,
            spell_value(option.default),
            tuple(_listed_values(hints[option.name])),
            option.metadata.get("help", ""),
        )
        for option in _fields(options_type)
    ]


def spell_value(value: object) -> str:
    """An option's value as a user would type it."""
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def build_options(options_type: type[Options], values: Mapping[str, str]) -> Options:
    """Make the dataclass from those of `values` that name its fields."""
    hints = typing.get_type_hints(options_type)
    given = [name for name in option_names(options_type) if name in values]
    parsed = {name: _parse_value(name, values[name], hints[name]) for name in given}
    try:
        return options_type(**parsed)
    except ValueError as error:
        raise UsageError(str(error)) from error


def _fields(options_type: type[Any]) -> list[dataclasses.Field[Any]]:
    if not dataclasses.is_dataclass(options_type):
        raise PluginError(f"a backend's options must be a dataclass, and {options_type!r} is not one")
    fields = [option for option in dataclasses.fields(options_type) if option.init]
    for option in fields:
        if option.default is dataclasses.MISSING:
            raise PluginError(f"the option {option.name!r} of {options_type.__name__} needs a default")
    return fields


def _alternatives(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def _listed_values(hint: Any) -> dict[str, Any]:
    """The values that a `Literal` or `None` in the type allows, by their spelling."""
    listed: dict[str, Any] = {}
    for alternative in _alternatives(hint):
        if alternative is type(None):
            listed["none"] = None
        elif typing.get_origin(alternative) is Literal:
            listed.update({spell_value(value): value for value in typing.get_args(alternative)})
    return listed


def _parse_value(name: str, text: str, hint: Any) -> Any:
    listed = _listed_values(hint)
    for spelling, value in listed.items():
        if spelling.lower() == text.lower():
            return value
    kinds = [alternative for alternative in _alternatives(hint) if alternative in _EXPECTED]
    for kind in kinds:
        if (value := _convert(text, kind)) is not None:
            return value
    if kinds:
        expected = " or ".join([*(_EXPECTED[kind] for kind in kinds), *listed])
        raise UsageError(f"{name} must be {expected}, not {text!r}")
    if listed:
        raise UsageError(f"{name} cannot be {text!r}; {suggest(text, listed)}")
    raise PluginError(f"the option {name!r} has the type {hint}; use bool, int, float, str or Literal")


def _convert(text: str, kind: type[Any]) -> Any:
    """`text` as a `kind`, or `None` if it is not one."""
    if kind is bool:
        return _BOOLEANS.get(text.lower())
    if kind is str:
        return text or None
    try:
        number = kind(text)
    except ValueError:
        return None
    return None if kind is float and math.isnan(number) else number
