"""Brings a chat's tools and their calls into the form that transformers' templates expect."""

from __future__ import annotations

import contextlib
import json
from typing import Any


def as_tools(value: Any) -> Any:
    """Give `[{"type": "function", "function": {"name", "description", "parameters"}}]`, or `None`."""
    tools = parsed(value)
    if not isinstance(tools, list | dict):
        return tools or None
    return [_wrapped(tool, "parameters", "input_schema") for tool in _listed(tools)] or None


def as_calls(value: Any) -> list[Any]:
    """Give `[{"type": "function", "function": {"name", "arguments"}}]`, with the arguments as an object."""
    return [_wrapped(call, "arguments", "input") for call in _listed(parsed(value))]


def unwrapped(tools: Any) -> Any:
    """Give the tools as some older templates take them, each without the object around it."""
    if not isinstance(tools, list):
        return tools
    return [tool.get("function", tool) if isinstance(tool, dict) else tool for tool in tools]


def with_arguments_as_text(call: Any) -> Any:
    """Give a call as the templates take it that paste its arguments in."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or isinstance(function.get("arguments", ""), str):
        return call
    text = json.dumps(function["arguments"], ensure_ascii=False, default=str)
    return call | {"function": function | {"arguments": text}}


def parsed(value: Any) -> Any:
    """Give the object or the list that a string holds as JSON. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _listed(value: Any) -> list[Any]:
    return [*map(parsed, value)] if isinstance(value, list) else [value] if value else []


def _wrapped(entry: Any, field: str, other_name: str) -> Any:
    """`field` is the function's nested part, which may be JSON text, or have Anthropic's `other_name`."""
    if not isinstance(entry, dict):
        return entry
    outer = {key: value for key, value in entry.items() if value is not None}
    if isinstance(function := parsed(outer.get("function")), dict):
        function = dict(function)
    elif "name" in outer:
        function = {key: value for key, value in outer.items() if key not in ("id", "type")}
        outer = {key: value for key, value in outer.items() if key == "id"}
    else:
        return entry
    if other_name in function and field not in function:
        function[field] = function.pop(other_name)
    if field in function:
        function[field] = parsed(function[field]) or {}
    return {"type": "function"} | outer | {"function": function}
