"""Reads a folder of sound files at a model's sampling rate, and their transcripts."""

from __future__ import annotations

import hashlib
import importlib.util
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qplug.errors import UsageError, one_line
from qplug.inputs.captions import Captions
from qplug.inputs.files import SAME_DATA, check_data_paths
from qplug.inputs.text_files import SOUND_SUFFIXES, list_files
from qplug.records import Settings

# The most files, and about the most seconds, that are read by default.
_EVALUATION_AMOUNT = (64, 180)
_CALIBRATION_AMOUNT = (16, 120)
# Models take some hundredths of a second for each frame that they write, and fail on less than one.
_MIN_SECONDS = 0.05
# These are sound that libsndfile cannot decode. Passing them over would lose data without a word.
_OTHER_SOUND = {".aac", ".amr", ".m4a", ".webm", ".wma"}
_FIX = "save it as WAV, FLAC, Ogg or MP3"


@dataclass(frozen=True)
class Sound:
    """Holds one channel as FP32 [samples], its file's name within the folder, and what is said, if known."""

    samples: np.ndarray
    name: str
    transcript: str | None


def read_sounds(settings: Settings, rate: int) -> tuple[list[Sound], list[Sound], tuple[str, ...]]:
    """Return the first sounds of `--data` and of `--calibration`, at the sampling `rate`, and warnings."""
    check_data_paths(settings)
    held_out, left = _read_folder("--data", settings.data, settings.samples, _EVALUATION_AMOUNT, rate)
    count = settings.calibration_samples
    others, _ = _read_folder("--calibration", settings.calibration, count, _CALIBRATION_AMOUNT, rate)
    ours, theirs = (
        {hashlib.sha256(each.samples.tobytes()).digest() for each in side} for side in (held_out, others)
    )
    if ours & theirs:
        raise UsageError(SAME_DATA)
    warnings = []
    if left and settings.samples is None:
        warnings.append(
            f"{settings.data}: only its first {len(held_out)} sounds were scored; --samples sets how many"
        )
    if 0 < (unknown := sum(each.transcript is None for each in held_out)) < len(held_out):
        warnings.append(
            f"{settings.data}: {unknown} of its sounds have no transcript, and are left out of `wer`"
        )
    return held_out, others, tuple(warnings)


def _read_folder(
    flag: str, folder: str | None, count: int | None, amount: tuple[int, float], rate: int
) -> tuple[list[Sound], int]:
    """Return the first sounds by name, subfolders included, and how many more there are."""
    if not folder:
        return [], 0
    root = Path(folder)
    if not root.is_dir():
        raise UsageError(f"{flag}: {folder} is not a folder, and this model reads a folder of sound files")
    if importlib.util.find_spec("soundfile") is None:
        raise UsageError("reading sound needs soundfile: pip install 'qplug-quant[metrics]'")
    paths = [path for path in list_files(root, set()) if path.suffix.lower() in SOUND_SUFFIXES | _OTHER_SOUND]
    if not paths:
        raise UsageError(f"{flag}: {folder} holds no sound files ({', '.join(sorted(SOUND_SUFFIXES))})")
    if count and len(paths) < count:
        raise UsageError(
            f"{folder} has {len(paths)} sounds, but {count} are needed; add some or ask for fewer"
        )
    most, seconds = (count, np.inf) if count else amount
    captions, sounds = Captions(root, paths[:most]), []
    for path in paths[:most]:
        sounds.append(Sound(_read(path, rate), path.relative_to(root).as_posix(), captions.of(path) or None))
        if (seconds := seconds - len(sounds[-1].samples) / rate) <= 0:
            break
    return sounds, len(paths) - len(sounds)


def _read(path: Path, rate: int) -> np.ndarray:
    import soundfile
    from scipy.signal import resample_poly

    try:
        channels, own_rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        reason = getattr(error, "error_string", None) or one_line(error)
        raise UsageError(f"cannot read {path} as sound ({reason.rstrip('.')}); {_FIX}") from error
    if len(channels) < _MIN_SECONDS * own_rate or not np.isfinite(channels).all():
        raise UsageError(f"{path} holds no usable sound; remove it")
    return np.ascontiguousarray(resample_poly(channels.mean(1), rate, own_rate), dtype=np.float32)
