"""The workload of a transformers model that reads text."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qplug.errors import UsageError
from qplug.inputs.batches import forked_rng
from qplug.inputs.files import CALIBRATION_SEED_OFFSET, TextSource, check_data_paths
from qplug.inputs.tokens import Windows
from qplug.records import Calibration, Settings, Task, Workload

_CAUSAL_LENGTH = 512
_OTHER_LENGTH = 128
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


def text_workload(model: Any, tokenizer: Any, settings: Settings) -> Workload:
    """The timed call, evaluation and calibration of a causal LM, a text encoder or an encoder-decoder.

    `model` is a transformers model on its device. Without a `tokenizer` the call gets random tokens, and
    files cannot be read. Both files are read now, so that a fault in one shows before any work is done.
    """
    check_data_paths(settings)
    task = task_of(model)
    batch, length = settings.batch or 1, _window_length(model, tokenizer, task, settings.seq_len)
    evaluation: list[dict[str, Any]] = []
    warnings: tuple[str, ...] = ()
    calibration: Callable[[], Calibration] | None = None
    if task == "causal-lm":
        calibration = functools.partial(_sampled_calibration, model, length, settings)

    if tokenizer is None:
        if settings.data or settings.calibration:
            raise UsageError("this model has no tokenizer to read text with; save one in the model's folder")
        generator = torch.Generator().manual_seed(settings.seed)
        timed = torch.randint(_vocabulary_size(model), (batch, length), generator=generator)
        inputs = "random tokens"
    else:
        cut = Windows if task == "causal-lm" else Windows.with_special_tokens
        windows = cut(tokenizer, length)
        timed, inputs, held_out = windows.repeat(PASSAGE, batch), "built-in text", None
        if settings.data:
            data = TextSource(settings.data, settings.column)
            held_out = windows.read(data, settings.samples, _EVALUATION_WINDOWS, "--samples")
            evaluation, warnings = _batches(model, held_out), data.warnings
            timed, inputs = held_out[torch.arange(batch) % len(held_out)], data.name
        if settings.calibration:
            source = TextSource(settings.calibration, settings.column, calibration=True)
            calibration = _file_calibration(model, windows, source, settings, held_out)

    details: dict[str, str | int] = {"batch": batch, "seq_len": length, "inputs": inputs}
    return Workload(
        model.eval(),
        kwargs=_call(model, timed),
        task=task,
        evaluation=evaluation,
        calibration=calibration,
        companions={} if tokenizer is None else {"tokenizer": tokenizer},
        details=details | ({"samples": len(evaluation)} if evaluation else {}),
        warnings=warnings,
    )


def task_of(model: Any) -> Task:
    if model.config.is_encoder_decoder:
        return "encoder-decoder"
    return "causal-lm" if model.can_generate() else "encoder"


def _vocabulary_size(model: Any) -> int:
    return int(model.config.get_text_config().vocab_size)


def _window_length(model: Any, tokenizer: Any, task: Task, asked: int | None) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    limit = positions if positions and positions > 0 else None
    if limit and tokenizer is not None and task != "causal-lm":
        # RoBERTa and its kin reserve two of their positions, which only the tokenizer says.
        limit = min(limit, tokenizer.model_max_length)
    if asked is None:
        default = _CAUSAL_LENGTH if task == "causal-lm" else _OTHER_LENGTH
        return min(default, limit or default)
    if limit and asked > limit:
        raise UsageError(f"--seq-len {asked} is more than this model's {limit} positions")
    if asked < 2:
        raise UsageError("--seq-len must be at least 2")
    return asked


def _call(model: Any, tokens: Tensor) -> dict[str, Any]:
    """The arguments for [batch, length] tokens. With no mask and no cache, a CUDA graph can hold the call."""
    tokens = tokens.to(model.device)
    call: dict[str, Any] = {"input_ids": tokens}
    accepted = inspect.signature(model.forward).parameters
    if "decoder_input_ids" in accepted:
        start = getattr(model.config, "decoder_start_token_id", None) or 0
        call["decoder_input_ids"] = torch.nn.functional.pad(tokens[:, :-1], (1, 0), value=start)
    if "use_cache" in accepted:
        call["use_cache"] = False
    return call


def _batches(model: Any, windows: Tensor) -> list[dict[str, Any]]:
    return [_call(model, window.clone()) for window in windows.split(1)]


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
