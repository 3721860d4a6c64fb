"""Finds the text or the conversation in a record, and says what it leaves out."""

from __future__ import annotations

from typing import Any

from qplug.errors import UsageError
from qplug.inputs.conversations import Conversation, texts_in
from qplug.inputs.text_files import Warn
from qplug.inputs.tools import as_tools
from qplug.inputs.turns import Turn, as_turns, from_cell, holds_turns, is_turn

_TEXT = ("text", "prompt", "caption", "content")
_CHAT = ("messages", "conversations", "conversation")
_QUESTION = ("instruction", "prompt", "question")
_CONTEXT = ("input", "context")
_ANSWER = ("output", "completion", "response", "answer")
_SYSTEM = ("system", "system_prompt")


def names_a_column(names: list[str], columns: str | None) -> bool:
    """Tell whether a header has a column of `--column`, or without that flag one that qplug knows."""
    record = dict.fromkeys(names)
    if columns is not None:
        return bool(_find(record, (columns.strip(), *map(str.strip, columns.split(",")))))
    is_exchange = _find(record, _QUESTION + _CONTEXT) and _find(record, _ANSWER)
    return bool(is_exchange or _find(record, _TEXT + _CHAT))


def read_record(record: Any, columns: str | None, warn: Warn) -> str | Conversation:
    """`columns` is the value of `--column`. A record that is blank gives an empty string."""
    if isinstance(record, str):
        return record
    if isinstance(record, list):
        return _joined([record], warn)
    if record == {}:
        return ""
    if not isinstance(record, dict):
        raise UsageError("each record must be a string, an object or a list of turns")
    if columns is not None:
        return _picked(record, columns, warn)
    left = {key: _cell(record, key) for key in record}
    turns = _turns(left, warn)
    document = _text(left, warn) if turns is None else _conversation(turns, left)
    # Data sets often repeat a turn in a column of its own. Numbers and dates are no text.
    kept = "\n".join(texts_in(document if isinstance(document, str) else document.turns))
    for name, value in left.items():
        if any(text not in kept and _has_words(text) for text in texts_in(value)):
            warn(f"the column {name!r} was left out; --column picks what is read")
    return document


def _find(record: dict[str, Any], names: tuple[str, ...]) -> str | None:
    """The record's own spelling of the first of `names` that it has. One with a value goes first."""
    found = [key for name in names for key in record if key.strip().casefold() == name.casefold()]
    return min(found, key=lambda key: record[key] is None, default=None)


def _take(record: dict[str, Any], names: tuple[str, ...]) -> Any:
    key = _find(record, names)
    return None if key is None else record.pop(key)


def _picked(record: dict[str, Any], columns: str, warn: Warn) -> str | Conversation:
    names = [columns] if _find(record, (columns,)) else [name.strip() for name in columns.split(",")]
    keys = {name: name if name in record else _find(record, (name,)) for name in names}
    if not any(keys.values()):
        raise UsageError(f"there is no column {columns!r}; {_choices(record)}")
    for name in names:
        if keys[name] is None:
            warn(f"there is no column {name!r}, so only the others of --column were read")
    picked = {key: _cell(record, key) for key in keys.values() if key is not None}
    left = dict(picked)
    if (turns := _turns(left, warn)) is None or left:
        document = _joined(list(picked.values()), warn)
        if isinstance(document, str):
            return document
        turns = document.turns
    return _conversation(turns, {key: value for key, value in record.items() if key not in picked})


def _cell(record: dict[str, Any], key: str) -> Any:
    return from_cell(record[key], is_list=key.strip().casefold() in _CHAT)


def _joined(values: list[Any], warn: Warn) -> str | Conversation:
    """Texts get a blank line between them. Beside lists of turns, the first is the user's."""
    turns = [
        turn
        for index, value in enumerate(values)
        for turn in as_turns(value, "assistant" if index else "user", warn)
    ]
    if turns and any(isinstance(value, list) for value in values):
        return Conversation(turns)
    return "\n\n".join(turn["content"] for turn in turns)


def _text(record: dict[str, Any], warn: Warn) -> str | Conversation:
    """Takes the column that it reads out of `record`."""
    if _find(record, _TEXT):
        return _joined([_take(record, _TEXT)], warn)
    # A table whose first line is a title or a sentence has one column too, but hardly one with such a name.
    if len(record) == 1 and (name := next(iter(record))).isidentifier():
        warn(f"its only column, {name!r}, was taken for the text")
        return _joined([record.pop(name)], warn)
    # A blank row of a table shows nothing of which column holds its chats.
    if any(value in (None, "", "[]", []) for value in record.values()) and not _has_words(record):
        return ""
    raise UsageError(f"it is not plain which column holds the text; {_choices(record)}")


def _turns(record: dict[str, Any], warn: Warn) -> list[Turn] | None:
    """`None` unless the record is a chat. Takes the columns that it reads out of `record`."""
    chat, answer, text = (_find(record, names) for names in (_CHAT, _ANSWER, _TEXT))
    listed = record[chat] if chat else None
    # Beside a `text`, a mere `question` or `input` is too weak a sign of a chat.
    asks = _find(record, ("instruction", "prompt") if text else _QUESTION + _CONTEXT)
    if chat and isinstance(listed, list) and (not text or holds_turns(listed)):
        del record[chat]
        return as_turns(listed, "user", warn)
    if asks and answer and _is_answer(record[answer]):
        asked = _joined([_take(record, _QUESTION), _take(record, _CONTEXT)], warn)
        turns = asked.turns if isinstance(asked, Conversation) else as_turns(asked, "user", warn)
        said = record.pop(answer)
        return turns + as_turns(str(said) if isinstance(said, int | float) else said, "assistant", warn)
    if text:
        return None
    if len(chats := [key for key, value in record.items() if holds_turns(value)]) == 1:
        return as_turns(record.pop(chats[0]), "user", warn)
    return [] if chat and not listed else None


def _conversation(turns: list[Turn], record: dict[str, Any]) -> str | Conversation:
    """With the system prompt and the tools, which it takes out of `record`."""
    if not turns:
        return ""
    system = _find(record, _SYSTEM)
    if system and turns[0]["role"] != "system" and isinstance(record[system], str) and record[system].strip():
        turns = [{"role": "system", "content": record.pop(system)}, *turns]
    tools = from_cell(_take(record, ("tools",)), is_list=True)
    # OpenAI's older name for them is also that of columns of source code.
    if not tools and any("tool_calls" in turn for turn in turns):
        tools = from_cell(_take(record, ("functions",)), is_list=True)
    return Conversation(turns, as_tools(tools))


def _has_words(value: Any) -> bool:
    return any(map(str.isalpha, "".join(texts_in(value))))


def _is_answer(value: Any) -> bool:
    """Not so for a list of choices or an object of spans, which have no place in a turn."""
    return all(map(is_turn, value)) if isinstance(value, list) else not isinstance(value, dict)


def _choices(record: dict[str, Any]) -> str:
    names = ", ".join(map(repr, record))
    return f"pick from {names} with --column, or if these are no columns, remove the lines above the header"
