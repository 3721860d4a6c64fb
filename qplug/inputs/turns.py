"""Brings the usual forms of a chat's turns into one."""

from __future__ import annotations

import ast
import contextlib
import json
import re
from typing import Any

from qplug.errors import UsageError
from qplug.inputs.text_files import Warn
from qplug.inputs.tools import as_calls, parsed

# It has a `role`, a string as `content`, and whatever else came with it, such as `tool_calls`.
Turn = dict[str, Any]

# The keys of the speaker and of the words: OpenAI's, ShareGPT's and Gemini's.
_TURN_KEYS = (("role", "content"), ("from", "value"), ("role", "parts"))
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
}
# What a part of a turn holds, by its `type`.
_PART_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "content"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning_content"),
    **dict.fromkeys(("tool_call", "tool_use"), "tool_calls"),
    "tool_result": "tool_result",
}
_PART_KEYS = ("text", "value", "content", "thinking", "reasoning")
_LIST_START = re.compile(r"\s*\[\s*[{\]]")
_TURNS_START = re.compile(
    r"""\s*\[\s*\{\s*["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']"""
)


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and any(who in value and what in value for who, what in _TURN_KEYS)


def holds_turns(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_turn, value))


def as_turns(value: Any, role: str, warn: Warn) -> list[Turn]:
    """Read a list of turns, or a string, which is one turn of `role`."""
    if value is None or isinstance(value, str):
        return [{"role": role, "content": value}] if value and value.strip() else []
    if not isinstance(value, list):
        raise UsageError(f"{value!r:.40} is neither text nor a list of turns; pick a column with --column")
    return [turn for each in value for turn in _read_turn(each, warn)]


def from_cell(value: Any, *, is_list: bool) -> Any:
    """Give the list that a table's cell holds as JSON, or as pandas writes it. Other values stay as they are.

    Unless the column's name says that it `is_list`, only turns count, since a text may be JSON too.
    """
    if not isinstance(value, str) or not _LIST_START.match(value):
        return value
    listed = parsed(value)
    if listed is value:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            listed = ast.literal_eval(value.strip())
    if not isinstance(listed, list) and (is_list or _TURNS_START.match(value)):
        raise UsageError("a cell's list is not valid JSON; write it with json.dumps")
    return listed if is_list or holds_turns(listed) else value


def _read_turn(value: Any, warn: Warn) -> list[Turn]:
    """The results of tools that a turn holds as parts become turns of their own."""
    for who, what in _TURN_KEYS:
        if isinstance(value, dict) and isinstance(role := value.get(who), str):
            # Parquet gives every turn the keys of all, and templates ask only whether a key is there.
            turn = {key: each for key, each in value.items() if key not in (who, what) and each is not None}
            calls = as_calls(turn.pop("tool_calls", None)) + as_calls(turn.pop("function_call", None))
            if what in value or (calls and not is_turn(value)):
                role = role.strip().lower()
                return _with_parts(turn | {"role": _ROLES.get(role, role)}, value.get(what), calls, warn)
    raise UsageError('each turn must have a "role" and a "content", or a "from" and a "value"')


def _with_parts(turn: Turn, content: Any, calls: list[Any], warn: Warn) -> list[Turn]:
    texts: dict[str, list[str]] = {"content": []}
    results: list[Turn] = []
    for part in content if isinstance(content, list) else [] if content is None else [content]:
        kind, held = _read_part(part, turn["role"])
        if kind == "tool_calls":
            calls = calls + as_calls(held or part)
        elif kind == "tool_result":
            label = {"tool_call_id": part["tool_use_id"]} if part.get("tool_use_id") else {}
            results += _with_parts({"role": "tool"} | label, held, [], warn)
        elif kind and isinstance(held, str):
            texts.setdefault(kind, []).append(held)
        else:
            warn("parts of turns that are not text, such as images, were left out")
    turn = turn | {kind: "\n".join(each) for kind, each in texts.items()}
    if calls:
        turn["tool_calls"] = calls
    return results if results and not (turn["content"] or calls) else [*results, turn]


def _read_part(part: Any, role: str) -> tuple[str | None, Any]:
    """Give the part's kind, which is `None` for an image or the like, and what it holds."""
    if not isinstance(part, dict):
        return "content", str(part) if isinstance(part, int | float) else part
    held = next((part[key] for key in _PART_KEYS if part.get(key) is not None), None)
    kind = _PART_KINDS.get(str(part.get("type") or "text"))
    if kind == "content" and isinstance(held, dict):
        held = held.get("value")
    if role == "tool" and part.get("type") is None and not isinstance(part.get("text"), str):
        # A tool may answer with an object.
        return "content", json.dumps(part, ensure_ascii=False, default=str)
    return kind or ("content" if isinstance(part.get("text"), str) else None), held
