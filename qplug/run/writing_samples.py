"""Takes a few samples of a language model's writing, which `report.html` shows beside the baseline's."""

from __future__ import annotations

from torch import nn

from qplug.measure.generation import write_sample
from qplug.records import Settings, Workload
from qplug.results import Generation

# Each serves as a request to a chat model, and as the start of a text.
_PROMPTS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "A train leaves at 9:40 and takes 35 minutes. When does it arrive?",
)
_TOKENS = 32


def write_samples(subject: nn.Module, workload: Workload, settings: Settings) -> tuple[Generation, ...]:
    # A model that answered the user's own rows shows those instead.
    if workload.examples and not settings.prompt:
        return ()
    tokenizer = workload.companions["tokenizer"]
    return tuple(
        Generation(prompt, write_sample(subject, tokenizer, prompt, _TOKENS))
        for prompt in ([settings.prompt] if settings.prompt else _PROMPTS)
    )
