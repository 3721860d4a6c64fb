"""The workload of a language model that can also see: that of its text, and images beside it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image

import qplug
from qplug_models.features import model_call
from qplug_models.flags import NoInputsError
from qplug_models.pixels import colour_fields

_QUESTION = "Describe this image."
_ANSWER_TOKENS = 32
_UNSCORED = -100
# Made-up images can calibrate worse than none.
_NO_IMAGES = "the vision layers were not calibrated; give a folder of images as --calibration"

Captioned = tuple[Image.Image, str]


def vision_language_workload(
    model: Any, tokenizer: Any, processor: Any, settings: qplug.Settings
) -> qplug.Workload:
    """Each of `--data` and `--calibration` is either text or a folder of images."""
    folders: dict[str, Any] = {
        name: None for name in ("data", "calibration") if qplug.holds_images(getattr(settings, name))
    }
    text = qplug.text_workload(model, tokenizer, replace(settings, **folders))
    try:
        chat = _Chat(model, processor, settings, int(text.details["seq_len"]))
    except LookupError as reason:
        if "calibration" in folders or (folders and settings.timed):
            raise NoInputsError(f"this model cannot be given images: {reason}") from reason
        return replace(text, warnings=(*text.warnings, f"this model was given text alone: {reason}"))
    held_out = _read(settings, calibration=False) if "data" in folders else []
    others = _read(settings, calibration=True) if "calibration" in folders else []
    workload = replace(text, calibration=functools.partial(_calibration, text, chat, others, settings))
    if not settings.timed:
        return workload

    image = held_out[0][0] if held_out else colour_fields(1, settings.seed)[0]
    passage = processor.tokenizer.decode(text.kwargs["input_ids"][0], skip_special_tokens=True)
    details: dict[str, Any] = {"images": settings.data if held_out else "random colour fields"}
    if held_out:
        details |= {"samples": len(held_out), "captions": sum(bool(caption) for _, caption in held_out)}
    return replace(
        workload,
        kwargs=chat.call(image, passage, settings.batch or 1),
        evaluation=[chat.scored(*each) for each in held_out] or text.evaluation,
        details={**text.details, **details},
    )


def _read(settings: qplug.Settings, calibration: bool) -> list[Captioned]:
    return [(each.image, each.caption()) for each in qplug.read_images(settings, calibration=calibration)]


def _calibration(
    text: qplug.Workload, chat: _Chat, images: Sequence[Captioned], settings: qplug.Settings
) -> qplug.Calibration:
    """The images come first, since the first batch shows calibration the order of the blocks."""
    assert text.calibration is not None
    windows = text.calibration()
    if not images:
        return replace(windows, warnings=(*windows.warnings, _NO_IMAGES))
    calls = [chat.call(image, caption or chat.answer(image)) for image, caption in images]
    source = f"{len(images)} images of {settings.calibration}, and {windows.source}"
    return qplug.Calibration([*calls, *windows.batches], source, windows.warnings)


class _Chat:
    """Makes calls in which the model is asked about an image, and an answer follows."""

    def __init__(self, model: Any, processor: Any, settings: qplug.Settings, length: int) -> None:
        """Raises `LookupError` with the reason if the processor makes no such calls."""
        if not hasattr(processor, "tokenizer"):
            raise LookupError("it has no processor")
        self._model, self._processor, self._settings, self._length = model, processor, settings, length
        # Gemma's template marks an image by its opening token.
        marks = (getattr(processor, name, None) for name in ("image_token", "boi_token"))
        self._marks = [str(mark) for mark in marks if mark]
        try:
            self.call(colour_fields(1, 0)[0], "")
        # Each processor fails in its own way on a missing setting.
        except Exception as error:
            reason = " ".join(str(error).split())
            raise LookupError(f"its processor fails ({reason}); give inputs as file.py:function") from error

    def call(self, image: Image.Image, answer: str, batch: int = 1) -> dict[str, Any]:
        """The rows are equal, so they need no mask, and `answer` is cut to the length of a window."""
        tokenizer = self._processor.tokenizer
        for mark in self._marks:
            answer = answer.replace(mark, "")
        tokens = tokenizer(answer, add_special_tokens=False, verbose=False)["input_ids"]
        if len(tokens) > self._length:
            answer = tokenizer.decode(tokens[: self._length])
        if self._prompt.endswith(":") and answer[:1].strip():
            answer = f" {answer}"
        features = self._processor(
            images=[[image]] * batch,
            text=[self._prompt + answer] * batch,
            add_special_tokens=not (tokenizer.bos_token and self._prompt.startswith(tokenizer.bos_token)),
            return_tensors="pt",
        )
        features.pop("attention_mask", None)
        return model_call(self._model, features, self._settings)

    def scored(self, image: Image.Image, caption: str) -> dict[str, Any]:
        """A call whose `labels` leave out the image and the question."""
        call = self.call(image, caption or self.answer(image))
        labels = call["input_ids"].clone()
        labels[:, : self.call(image, "")["input_ids"].shape[1]] = _UNSCORED
        return call | {"labels": labels}

    def answer(self, image: Image.Image) -> str:
        """The model's own greedy one. Unlike other text, it depends on what the model sees."""
        call: dict[str, Any] = self.call(image, "") | {"use_cache": True}
        prompt = call["input_ids"]
        tokens = self._model.generate(
            **call,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=_ANSWER_TOKENS,
            max_new_tokens=_ANSWER_TOKENS,
            suppress_tokens=self._processor.tokenizer.all_special_ids,
            do_sample=False,
            num_beams=1,
            disable_compile=True,
            pad_token_id=0,
        )
        return str(self._processor.tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True))

    @functools.cached_property
    def _prompt(self) -> str:
        if self._processor.chat_template:
            turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _QUESTION}]}
            prompt = str(self._processor.apply_chat_template([turn], add_generation_prompt=True))
            # A template that the processor shares with its tokenizer may know nothing of images.
            if not self._marks or any(mark in prompt for mark in self._marks):
                return prompt
        return f"{''.join(self._marks[:1])}\n{_QUESTION}\n"
