"""The workload of a transformers model that reads text."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qplug.errors import UsageError
from qplug.inputs.batches import forked_rng
from qplug.inputs.files import CALIBRATION_SEED_OFFSET, TextSource, check_data_paths
from qplug.inputs.row_batches import text_call
from qplug.inputs.row_tasks import row_task
from qplug.inputs.rows import TextRow, refuse_shared_rows
from qplug.inputs.tokens import Windows
from qplug.records import Calibration, Examples, Settings, Task, Workload

_CAUSAL_LENGTH = 512
_OTHER_LENGTH = 128
# The most tokens of a row, for a model that states no limit.
_ROW_LENGTH = 512
_BUILT_IN = "built-in text"
_EVALUATION_WINDOWS = 8
_CALIBRATION_WINDOWS = 32
# Sampling goes token by token, so a CPU gets short windows.
_CPU_SAMPLED_LENGTH = 128
_SAMPLED_AT_ONCE = 32

# Timed when there is no --data. Random tokens would take as long, but give errors that no real text gives.
PASSAGE = """\
The harbour town had two clocks, and they had never agreed. One stood on the customs house and was wound \
every Monday by a clerk; the other hung in the fish market, where the salt air slowed it by about three \
minutes a week. In 1911 the council voted to spend 40 pounds on a repair, then spent the money on a new \
sea wall instead. Visitors who asked for the time were asked in turn, "For the ferry, or for the herring?"

Tides are easier to predict than councils. The Moon pulls hardest on the side of the Earth that faces it, \
so most coasts see high water twice in a little under 25 hours. When the Sun and the Moon line up, the \
range grows, and boats that usually float all day settle into the mud. A pilot needs only a table, a pencil \
and some caution: add the depth on the chart to the height of the tide, subtract the draught, and wait if \
less than a metre remains.

My grandmother kept the books for both the market and the ferry. She baked on Fridays, with flour, butter, \
two eggs and far too much ginger, and she said that nobody had ever missed a boat because of a clock.
"""


@dataclass(frozen=True)
class _Inputs:
    """Holds the timed call's tokens [batch, length], and what `--data` and `--calibration` gave."""

    timed: Tensor
    name: str
    evaluation: Sequence[dict[str, Any]] = ()
    samples: int = 0
    examples: Examples | None = None
    calibration: Callable[[], Calibration] | None = None
    warnings: tuple[str, ...] = ()


def text_workload(
    model: Any, tokenizer: Any, settings: Settings, *, sentence_transformer: Path | None = None
) -> Workload:
    """Make the timed call, evaluation and calibration of a transformers model that reads text.

    `model` is on its device. Without a `tokenizer` the call gets random tokens, and files cannot be read.
    Both files are read now, so that a fault in one shows before any work is done. `sentence_transformer` is
    the folder in which that library keeps an embedding model's pooling and prompts.
    """
    check_data_paths(settings)
    task = task_of(model.eval())
    batch, length = settings.batch or 1, _window_length(model, tokenizer, task, settings.seq_len)
    if tokenizer is None:
        if settings.data or settings.calibration:
            raise UsageError("this model has no tokenizer to read text with; save one in the model's folder")
        generator = torch.Generator().manual_seed(settings.seed)
        timed = torch.randint(_vocabulary_size(model), (batch, length), generator=generator)
        inputs = _Inputs(timed, "random tokens")
    elif task == "causal-lm":
        inputs = _windows(model, Windows(tokenizer, length), settings)
    else:
        inputs = _rows(model, Windows.with_special_tokens(tokenizer, length), settings, sentence_transformer)

    sampled = functools.partial(_sampled_calibration, model, length, settings)
    details: dict[str, str | int] = {"batch": batch, "seq_len": inputs.timed.shape[1], "inputs": inputs.name}
    return Workload(
        model,
        kwargs=text_call(model, {"input_ids": inputs.timed}),
        task=task,
        evaluation=inputs.evaluation,
        calibration=inputs.calibration or (sampled if task == "causal-lm" else None),
        companions={} if tokenizer is None else {"tokenizer": tokenizer},
        details=details | ({"samples": inputs.samples} if inputs.samples else {}),
        warnings=inputs.warnings,
        examples=inputs.examples,
    )


def task_of(model: Any) -> Task:
    if type(model).__name__.endswith("ForSequenceClassification"):
        return "classifier"
    if model.config.is_encoder_decoder:
        return "encoder-decoder"
    return "causal-lm" if model.can_generate() else "encoder"


def _windows(model: Any, windows: Windows, settings: Settings) -> _Inputs:
    """A causal language model reads its data as one stream, which is cut into windows."""
    batch, held_out = settings.batch or 1, None
    inputs = _Inputs(windows.repeat(PASSAGE, batch), _BUILT_IN)
    if settings.data:
        data = TextSource(settings.data, settings.column)
        held_out = windows.read(data, settings.samples, _EVALUATION_WINDOWS, "--samples")
        timed = held_out[torch.arange(batch) % len(held_out)]
        inputs = _Inputs(timed, data.name, _batches(model, held_out), len(held_out), warnings=data.warnings)
    if settings.calibration:
        source = TextSource(settings.calibration, settings.column, calibration=True)
        inputs = replace(inputs, calibration=_file_calibration(model, windows, source, settings, held_out))
    return inputs


def _rows(model: Any, windows: Windows, settings: Settings, sentence_transformer: Path | None) -> _Inputs:
    """Any other model reads each row by itself, as its users would give it."""
    batch = settings.batch or 1
    inputs = _Inputs(windows.repeat(PASSAGE, batch), _BUILT_IN)
    if not (settings.data or settings.calibration):
        return inputs
    longest = settings.seq_len or _position_limit(model, windows.tokenizer) or _ROW_LENGTH
    task = row_task(model, windows.tokenizer, longest, settings, sentence_transformer)
    held_out: list[TextRow] = []
    if settings.data:
        data = TextSource(settings.data, settings.column)
        held_out = task.read(data, settings.samples)
        evaluation, examples = task.evaluate(held_out, data.warn)
        typical = _typical_tokens(evaluation)
        # Rows of one length need no mask, so a CUDA graph can hold the timed call.
        timed = typical.repeat(batch, 1)
        if settings.seq_len:
            timed = windows.fill(
                typical[len(windows.prefix) : -len(windows.suffix) or None].tolist() or [0], batch
            )
        samples = sum(not row.is_corpus_only for row in held_out)
        inputs = _Inputs(timed, data.name, evaluation, samples, examples, warnings=data.warnings)
    if settings.calibration:
        source = TextSource(settings.calibration, settings.column, calibration=True)
        rows = task.read(source, settings.calibration_samples, calibration=True)
        refuse_shared_rows(held_out, rows)
        origin = f"{len(rows)} rows of {source.name}"
        inputs = replace(
            inputs, calibration=lambda: Calibration(task.calibrate(rows), origin, source.warnings)
        )
    return inputs


def _typical_tokens(batches: Sequence[dict[str, Any]]) -> Tensor:
    """Return the tokens [length] of the row whose length is the median."""
    rows: list[Tensor] = [
        tokens[mask.bool()]
        for batch in batches
        for tokens, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]
    return sorted(rows, key=len)[len(rows) // 2]


def _vocabulary_size(model: Any) -> int:
    return int(model.config.get_text_config().vocab_size)


def _position_limit(model: Any, tokenizer: Any) -> int | None:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    # RoBERTa and its kin reserve two of their positions, which only the tokenizer says.
    return int(positions if tokenizer is None else min(positions, tokenizer.model_max_length))


def _window_length(model: Any, tokenizer: Any, task: Task, asked: int | None) -> int:
    limit = _position_limit(model, None if task == "causal-lm" else tokenizer)
    if asked is None:
        default = _CAUSAL_LENGTH if task == "causal-lm" else _OTHER_LENGTH
        return min(default, limit or default)
    if limit and asked > limit:
        raise UsageError(f"--seq-len {asked} is more than this model's {limit} positions")
    if asked < 2:
        raise UsageError("--seq-len must be at least 2")
    return asked


def _batches(model: Any, windows: Tensor) -> list[dict[str, Any]]:
    return [text_call(model, {"input_ids": window.clone()}) for window in windows.split(1)]


def _file_calibration(
    model: Any, windows: Windows, source: TextSource, settings: Settings, held_out: Tensor | None
) -> Callable[[], Calibration]:
    tokens = windows.read(source, settings.calibration_samples, _CALIBRATION_WINDOWS, "--calibration-samples")
    if held_out is not None:
        windows.refuse_overlap(held_out, tokens, chats=source.has_chats)
    warnings = source.warnings
    if settings.calibration_samples is None and len(tokens) < _CALIBRATION_WINDOWS:
        warnings += (
            f"{source.name} fills only {len(tokens)} of the usual {_CALIBRATION_WINDOWS} calibration "
            f"windows, which take {_CALIBRATION_WINDOWS * windows.text_length:,} tokens",
        )
    origin = f"{len(tokens)} x {windows.length} tokens of {source.name}"
    return lambda: Calibration(_batches(model, tokens), origin, warnings)


def _sampled_calibration(model: Any, length: int, settings: Settings) -> Calibration:
    """Text that the model writes itself, each window from one random token."""
    count = settings.calibration_samples or _CALIBRATION_WINDOWS
    if model.device.type == "cpu":
        length = min(length, _CPU_SAMPLED_LENGTH)
    with forked_rng(model.device):
        torch.manual_seed(settings.seed + CALIBRATION_SEED_OFFSET)
        starts = torch.randint(_vocabulary_size(model), (count, 1)).to(model.device)
        tokens = torch.cat([continue_text(model, part, length) for part in starts.split(_SAMPLED_AT_ONCE)])
    return Calibration(_batches(model, tokens), f"{count} x {length} tokens that the model sampled")


def continue_text(model: Any, starts: Tensor, length: int, **options: Any) -> Tensor:
    """[rows, length] drawn from the model's plain distribution, whatever its own generation settings are."""
    tokens: Tensor = model.generate(
        input_ids=starts,
        attention_mask=torch.ones_like(starts),
        min_new_tokens=length - starts.shape[1],
        max_new_tokens=length - starts.shape[1],
        do_sample=True,
        num_beams=1,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        repetition_penalty=1.0,
        use_cache=True,
        disable_compile=True,
        pad_token_id=0,
        **options,
    )
    return tokens
