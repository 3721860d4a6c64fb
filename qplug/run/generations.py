"""A few samples of a language model's writing, which `report.html` shows beside the baseline's."""

from __future__ import annotations

import traceback

from torch import nn

from qplug.errors import one_line
from qplug.measure.generation import write_sample
from qplug.records import Settings, Workload
from qplug.results import Generation
from qplug.run.decoding import can_decode
from qplug.run.row import Row

# Each serves as a request to a chat model, and as the start of a text.
_PROMPTS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "A train leaves at 9:40 and takes 35 minutes. When does it arrive?",
)
_TOKENS = 32


def can_write(workload: Workload) -> bool:
    return can_decode(workload) and "tokenizer" in workload.companions


def add_generations(row: Row, subject: nn.Module, workload: Workload, settings: Settings) -> None:
    """Or the reason for their absence."""
    tokenizer = workload.companions["tokenizer"]
    try:
        row.generations = tuple(
            Generation(prompt, write_sample(subject, tokenizer, prompt, _TOKENS))
            for prompt in ([settings.prompt] if settings.prompt else _PROMPTS)
        )
    except Exception as error:
        traceback.print_exc()
        row.absent["generations"] = f"generate() failed: {one_line(error)}"
