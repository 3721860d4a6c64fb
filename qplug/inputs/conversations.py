"""Brings the usual forms of chat into one, and writes that out with a model's chat template."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from qplug.errors import UsageError, one_line

Turn = dict[str, Any]
Warn = Callable[[str], None]

# The keys of the speaker and of the words: OpenAI's, then ShareGPT's.
_TURN_KEYS = (("role", "content"), ("from", "value"))
_LABELS = ("role", "id", "tool_call_id", "type")
_WORD = re.compile(r"\w+")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    "observation": "tool",
}


@dataclass(frozen=True)
class Conversation:
    """turns: each has a `role`, a string as `content`, and whatever else came with it, such as tool calls."""

    turns: list[Turn]
    tools: Any = None

    def render(self, tokenizer: Any, warn: Warn) -> str:
        """The whole conversation in the form that the model was trained on."""
        if not getattr(tokenizer, "chat_template", None):
            warn("the tokenizer has no chat template, so the turns were joined as plain text")
            return "\n\n".join(texts_in([*map(_said, self.turns), self.tools])) + "\n\n"
        text = self._apply(tokenizer, self.turns)
        asked = list(texts_in([turn["content"] for turn in self.turns if turn["role"] == "user"]))
        if asked and not any(each in text for each in asked):
            # The templates of some models that also see skip any content that is not a list of parts.
            parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in self.turns]
            text = self._apply(tokenizer, parts)
        for turn in self.turns:
            for key, value in _said(turn).items():
                if not _shows(value, text):
                    warn(f"the chat template leaves out some {key} of {turn['role']} turns")
        if not _shows(self.tools, text):
            warn("the chat template leaves out the tools")
        return text

    def _apply(self, tokenizer: Any, turns: list[Turn]) -> str:
        try:
            return str(tokenizer.apply_chat_template(turns, tools=self.tools, tokenize=False))
        except Exception as error:
            # A template is a program, which may raise anything.
            raise UsageError(
                f"the model's chat template refuses this conversation ({one_line(error)}); change its turns"
            ) from error


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and any(who in value and what in value for who, what in _TURN_KEYS)


def as_turns(value: Any, role: str, warn: Warn) -> list[Turn]:
    """From a list of turns, or from a string, which is one turn of `role`."""
    if value is None or isinstance(value, str):
        return [{"role": role, "content": value}] if value and value.strip() else []
    if not isinstance(value, list):
        raise UsageError(f"{value!r:.40} is neither text nor a list of turns; pick a column with --column")
    return [_as_turn(each, warn) for each in value]


def from_cell(value: Any) -> Any:
    """A list of turns or tools, which a table's cell holds as JSON. Any other value stays as it is."""
    if not isinstance(value, str) or not "".join(value[:40].split()).startswith(("[{", "[]")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"a cell's list is not valid JSON ({error}); write it with json.dumps") from error


def texts_in(value: Any) -> Iterator[str]:
    """The strings that are not blank, however deep they lie."""
    if isinstance(value, str) and value.strip():
        yield value.strip()
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from texts_in(each)


def _as_turn(value: Any, warn: Warn) -> Turn:
    for who, what in _TURN_KEYS:
        if isinstance(value, dict) and isinstance(role := value.get(who), str):
            # Parquet gives every turn the keys of all, and templates ask only whether a key is there.
            others = {key: each for key, each in value.items() if key not in (who, what) and each is not None}
            if what in value or "tool_calls" in others:
                content = _content(value.get(what), warn)
                return others | {"role": _ROLES.get(role.lower(), role.lower()), "content": content}
    raise UsageError('each turn must have a "role" and a "content", or a "from" and a "value"')


def _content(value: Any, warn: Warn) -> str:
    parts = value if isinstance(value, list) else [] if value is None else [value]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        warn("parts of turns that are not text, such as images, were left out")
    return "\n".join(text for text in texts if isinstance(text, str))


def _said(turn: Turn) -> Turn:
    return {key: value for key, value in turn.items() if key not in _LABELS}


def _shows(value: Any, text: str) -> bool:
    """Whether the words of `value` are in `text`. Templates change the space and the quotes between them."""
    if isinstance(value, dict):
        return all(_shows(each, text) for each in _said(value).values())
    if isinstance(value, list):
        return all(_shows(each, text) for each in value)
    return (
        not isinstance(value, str)
        or value.strip() in text
        or all(word in text for word in _WORD.findall(value))
    )
