"""The workload of a transformers model that listens."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

import qplug
from qplug_models.features import model_call
from qplug_models.flags import NoInputsError

_SECONDS = 5
_WRITTEN_AT_ONCE = 8
# More than quick speech takes in a script that the tokenizer spells byte by byte.
_TOKENS_A_SECOND = 32


def speech_workload(model: Any, processor: Any, settings: qplug.Settings) -> qplug.Workload:
    if processor is None:
        raise NoInputsError("this model has no feature extractor to make inputs with; save one in its folder")
    extractor = getattr(processor, "feature_extractor", processor)
    batch, rate = settings.batch or 1, extractor.sampling_rate
    held_out, others, warnings = qplug.read_sounds(settings, rate)

    def call(sounds: Sequence[np.ndarray], **options: Any) -> dict[str, Any]:
        features = extractor(list(sounds), sampling_rate=rate, return_tensors="pt", **options)
        return model_call(model, features, settings)

    def calibration() -> qplug.Calibration:
        calls = [call([each.samples]) for each in others]
        if model.can_generate():
            calls = [qplug.with_generated_tokens(model, each) for each in calls]
        return qplug.Calibration(calls, f"{len(others)} sounds of {settings.calibration}")

    def whole(sound: qplug.Sound) -> dict[str, Any]:
        if len(sound.samples) <= getattr(extractor, "n_samples", np.inf):
            return call([sound.samples])
        # Whisper hears half a minute at a time, and goes on from the last time that it wrote down.
        options = {"truncation": False, "padding": "longest", "return_attention_mask": True}
        return call([sound.samples], **options) | {"return_timestamps": True}

    details: dict[str, str | int] = {"batch": batch, "inputs": f"{_SECONDS} s of synthetic sound"}
    generator = np.random.default_rng(settings.seed)
    timed = [_hum(generator, rate) for _ in range(batch)]
    examples = _examples(model, processor, held_out) if held_out else None
    if held_out:
        timed = [sorted((each.samples for each in held_out), key=len)[len(held_out) // 2]] * batch
        details |= {"inputs": str(settings.data), "samples": len(held_out)}
    # Padding changes what many CTC models hear, so each sound has a call of its own.
    evaluation = [whole(each) if model.can_generate() else call([each.samples]) for each in held_out]
    return qplug.Workload(
        model,
        # The sounds are equally long, and a mask would keep a CUDA graph from holding the call.
        kwargs=call(timed, return_attention_mask=False),
        task="speech",
        evaluation=_stacked(evaluation) if model.can_generate() else evaluation,
        calibration=calibration if others else None,
        details=details,
        warnings=warnings,
        examples=examples,
    )


def _examples(model: Any, processor: Any, sounds: Sequence[qplug.Sound]) -> qplug.Examples | None:
    """An encoder of sound has none, and is judged by its outputs."""
    names, transcripts = [each.name for each in sounds], [each.transcript for each in sounds]
    if type(model).__name__.endswith(("ForSequenceClassification", "ForAudioClassification")):
        return qplug.class_examples(model.config, names)
    if not (model.can_generate() or type(model).__name__.endswith("ForCTC")):
        return None
    if not hasattr(processor, "tokenizer"):
        raise NoInputsError(
            "this model has no tokenizer to spell its transcripts with; save one in its folder"
        )
    answer = functools.partial(_spelled, processor.tokenizer)
    if model.can_generate():
        seconds = max(len(each.samples) for each in sounds) // processor.feature_extractor.sampling_rate + 1
        answer = functools.partial(qplug.generate_texts, processor.tokenizer, most=_TOKENS_A_SECOND * seconds)
    return qplug.Examples("transcript", names, answer, transcripts if any(transcripts) else ())


def _spelled(tokenizer: Any, model: nn.Module, batch: Any) -> list[str]:
    """A CTC model's tokenizer merges the repeated letters of its frames, and drops the blanks."""
    return list(tokenizer.batch_decode(qplug.run_batch(model, batch)["logits"].argmax(-1)))


def _stacked(calls: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Join neighbouring calls of one shape, since a decoder writes several rows almost as quickly as one."""
    batches = []
    for _, alike in itertools.groupby(
        calls, lambda call: [getattr(each, "shape", each) for each in call.values()]
    ):
        while part := list(itertools.islice(alike, _WRITTEN_AT_ONCE)):
            tensors = [name for name, each in part[0].items() if isinstance(each, torch.Tensor)]
            batches.append(part[0] | {name: torch.cat([call[name] for call in part]) for name in tensors})
    return batches


def _hum(generator: np.random.Generator, rate: int) -> np.ndarray:
    """A buzz at the pitch of a voice that swells at the pace of syllables, over a little noise."""
    time = np.arange(_SECONDS * rate) / rate
    pitch = generator.uniform(100, 220)
    buzz = sum(np.sin(2 * np.pi * pitch * harmonic * time) / harmonic for harmonic in range(1, 16))
    sound = 0.1 * buzz * np.sin(2 * np.pi * 2 * time) ** 2 + generator.normal(0, 0.005, len(time))
    return np.asarray(sound, dtype=np.float32)
