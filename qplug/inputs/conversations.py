"""Writes a conversation out with a model's chat template."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from qplug.errors import UsageError, one_line
from qplug.inputs.text_files import Warn
from qplug.inputs.tools import unwrapped, with_arguments_as_text
from qplug.inputs.turns import Turn

_LABELS = ("role", "id", "tool_call_id", "type")
_SPOKEN = ("reasoning_content", "reasoning", "thinking", "content", "tool_calls")
_WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class Conversation:
    """The turns of a chat, and the tools that it may call."""

    turns: list[Turn]
    tools: Any = None

    def render(self, tokenizer: Any, warn: Warn) -> str:
        """Give the whole conversation in the form that the model was trained on."""
        if not getattr(tokenizer, "chat_template", None):
            return self._joined(warn)
        text = self._best_text(tokenizer)
        for turn in self.turns:
            for key, value in _said(turn).items():
                if not _shows(value, text):
                    warn(f"the chat template leaves out some {key} of {turn['role']} turns")
        if not _shows(self.tools, text):
            warn("the chat template leaves out the tools")
        return text

    def _joined(self, warn: Warn) -> str:
        warn("the tokenizer has no chat template, so the turns were joined as plain text")
        for turn in self.turns:
            for key in _said(turn):
                if key not in _SPOKEN and any(texts_in(turn[key])):
                    warn(f"the {key!r} of turns was left out")
        spoken = [turn.get(key) for turn in self.turns for key in _SPOKEN]
        return "\n\n".join(texts_in([spoken, unwrapped(self.tools)])) + "\n\n"

    def _best_text(self, tokenizer: Any) -> str:
        """Use the first form that the template shows whole, or else the one that it shows most of."""
        asked = list(texts_in([turn["content"] for turn in self.turns if turn["role"] == "user"]))
        texts: dict[tuple[bool, bool], str] = {}
        errors: list[Exception] = []
        for form in self._forms():
            try:
                text = str(tokenizer.apply_chat_template(form.turns, tools=form.tools, tokenize=False))
            except Exception as error:
                # A template is a program, which may raise anything.
                errors.append(error)
                continue
            shown = (not asked or any(each in text for each in asked), _shows(self.tools, text))
            if all(shown):
                return text
            texts.setdefault(shown, text)
        if texts:
            return texts[max(texts)]
        raise UsageError(
            f"the model's chat template refuses this conversation ({one_line(errors[0])}); change its turns"
        ) from errors[0]

    def _forms(self) -> Iterator[Conversation]:
        """Give transformers' own form, and then those that some templates want in its place."""
        forms = [self]
        if any("tool_calls" in turn for turn in self.turns):
            forms.append(replace(self, turns=[*map(_with_calls_as_text, self.turns)]))
        if self.tools:
            forms += [replace(form, tools=unwrapped(self.tools)) for form in forms]
        yield from forms
        # The templates of some models that also see skip any content that is not a list of parts.
        for form in forms:
            turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in form.turns]
            yield replace(form, turns=turns)


def _with_calls_as_text(turn: Turn) -> Turn:
    calls = turn.get("tool_calls")
    return turn | {"tool_calls": [*map(with_arguments_as_text, calls)]} if calls else turn


def texts_in(value: Any) -> Iterator[str]:
    """The strings that are not blank, however deep they lie."""
    if isinstance(value, str) and value.strip():
        yield value.strip()
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from texts_in(each)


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
