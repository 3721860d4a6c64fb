"""The workload of a transformers model that listens."""

from __future__ import annotations

from typing import Any

import numpy as np

import qplug
from qplug_models.features import model_call
from qplug_models.flags import NoInputsError

_SECONDS = 5


def speech_workload(model: Any, processor: Any, settings: qplug.Settings) -> qplug.Workload:
    if processor is None:
        raise NoInputsError("this model has no feature extractor to make inputs with; save one in its folder")
    extractor = getattr(processor, "feature_extractor", processor)
    batch, rate = settings.batch or 1, extractor.sampling_rate
    generator = np.random.default_rng(settings.seed)
    sounds = [_hum(generator, rate) for _ in range(batch)]
    # The sounds are equally long, and a mask would keep a CUDA graph from holding the call.
    features = extractor(sounds, sampling_rate=rate, return_tensors="pt", return_attention_mask=False)
    return qplug.Workload(
        model,
        kwargs=model_call(model, features, settings),
        task="speech",
        details={"batch": batch, "inputs": f"{_SECONDS} s of synthetic sound"},
    )


def _hum(generator: np.random.Generator, rate: int) -> np.ndarray:
    """A buzz at the pitch of a voice that swells at the pace of syllables, over a little noise."""
    time = np.arange(_SECONDS * rate) / rate
    pitch = generator.uniform(100, 220)
    buzz = sum(np.sin(2 * np.pi * pitch * harmonic * time) / harmonic for harmonic in range(1, 16))
    sound = 0.1 * buzz * np.sin(2 * np.pi * 2 * time) ** 2 + generator.normal(0, 0.005, len(time))
    return np.asarray(sound, dtype=np.float32)
