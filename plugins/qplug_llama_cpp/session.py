"""Scores a GGUF file by `llama-perplexity`, and times it by `llama-bench` or `llama-batched-bench`."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import qplug
from qplug_llama_cpp import reference_file
from qplug_llama_cpp.programs import BATCHED_BENCH, BENCH, SCORER, answer, running

# A window's line has its number, and then five running means with their errors.
_SCORES = re.compile(r"^\s*\d+" + r"\s+(\S+) ±\s+\S+(?: %)?" * 5)
_TIMES = re.compile(r"^\{.*\}")
_GPU = re.compile(r"^\s+(?P<name>[A-Za-z]+\d+): ", re.MULTILINE)
_BENCH_ATTENTION = re.compile(r"--flash-attn .*\(default: (\w+)\)")
_ATTENTION_VARIABLE = "LLAMA_ARG_FLASH_ATTN"
_SLOW_BUILD = "this build of llama.cpp does not use the processor's AVX2, so a native one is much quicker"


class LlamaSession(qplug.LanguageSession):
    """Starts a program for each request, so it holds nothing in between. Loading is never timed."""

    def __init__(self, file: Path, device: torch.device, scratch: Path) -> None:
        gpus: list[str] = _GPU.findall(answer(SCORER, "--list-devices"))
        place = _device_name(device, gpus)
        version = re.search(r"version: (.*)", answer(SCORER, "--version"))
        build = version[1].strip() if version else "of an unknown version"
        self._attention = _flash_attention()
        note = f"timed with flash attention {self._attention}, which {_ATTENTION_VARIABLE} sets"
        super().__init__(f"llama.cpp {build}, {place or 'CPU'}", (note,), qplug.parts_of(file))
        self._scratch, self._on_cpu, self._peak_bytes = scratch, place is None, 0
        self._arguments: list[object] = ["-m", file, "-t", torch.get_num_threads()]
        if gpus:
            self._arguments += ["-dev", place or "none"]

    def score(
        self, windows: Tensor, context: int, original: Callable[[Tensor], Tensor]
    ) -> list[qplug.WindowScore]:
        length = windows.shape[1]
        if context != length // 2:
            raise qplug.QplugError("llama-perplexity scores the second half of a window, and no other part")
        # It would put its own token for the start of a text in the place of each window's first.
        arguments = [*self._arguments, "--override-kv", "tokenizer.ggml.add_bos_token=bool:false"]
        arguments += ["-c", length, "-b", length, "--kl-divergence", "--kl-divergence-base", "/dev/stdin"]
        totals = [(0.0, 0.0, 0.0)]
        with running(SCORER, arguments, self._scratch) as program:
            for count, window in enumerate(windows, start=1):
                expected = original(window)
                if count == 1:
                    # It waits for the predictions of the spare window, and so cannot end early.
                    program.write(reference_file.header(torch.cat([windows, windows[:1]]), expected.shape[1]))
                program.write(reference_file.predictions(expected))
                perplexity, _, kl, _, same = map(float, program.read(_SCORES).groups())
                totals.append((count * math.log(perplexity), count * kl, count * same / 100))
            self._note_build(program.log())
        return [
            qplug.WindowScore(*(new - old for old, new in zip(before, after, strict=True)))
            for before, after in itertools.pairwise(totals)
        ]

    def time(self, prompts: Tensor, steps: int) -> tuple[float, float]:
        """The programs draw tokens of their own, so only the shape of `prompts` counts."""
        batch, length = prompts.shape
        if batch > 1:
            # Of its three runs the first warms up, and the last is never waited for.
            shape = ["-npl", batch, "-npp", length, "-ntg", f"1,{steps},{steps}", "--output-format", "jsonl"]
            # The room of each sequence is a multiple of 256 tokens.
            room = ["-c", batch * 256 * math.ceil((length + steps) / 256)]
            times = self._times(BATCHED_BENCH, [*shape, *room, "-fa", self._attention], skipped=1)
            return 1e3 * times["t_pp"], 1e3 * times["t_tg"] / steps
        once = ["-r", 1, "-o", "jsonl", "-fa", int(self._attention != "off")]
        prompt = self._times(BENCH, [*once, "-p", f"{length},{length}", "-n", 0])
        decoding = self._times(BENCH, [*once, "-p", 0, "-n", f"{steps},{steps}", "-d", length])
        return prompt["avg_ns"] / 1e6, decoding["avg_ns"] / 1e6 / steps

    def peak_bytes(self) -> int | None:
        """A run frees nothing, so its process holds the most at the end. That leaves out a GPU's memory."""
        return (self._on_cpu and self._peak_bytes) or None

    def _times(self, name: str, arguments: Sequence[object], skipped: int = 0) -> Any:
        """Return the results of one run, after some that are `skipped`."""
        with running(name, [*self._arguments, *arguments], self._scratch) as program:
            lines = [program.read(_TIMES)[0] for _ in range(1 + skipped)]
            self._peak_bytes = max(self._peak_bytes, program.resident_bytes())
        return json.loads(lines[-1])

    def _note_build(self, log: str) -> None:
        features = re.search(r"system_info:.*", log)
        has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        if self._on_cpu and has_avx and features and "AVX2 = 1" not in features[0]:
            self.notes = tuple(dict.fromkeys([*self.notes, _SLOW_BUILD]))


def _flash_attention() -> str:
    """Go by llama-bench, whose figures people know. Its default is not always that of the other programs."""
    stated = _BENCH_ATTENTION.search(answer(BENCH, "--help"))
    default = stated[1] if stated else "auto"
    return os.environ.get(_ATTENTION_VARIABLE) or {"0": "off", "1": "on"}.get(default, default)


def _device_name(device: torch.device, names: Sequence[str]) -> str | None:
    """Return llama.cpp's name for a GPU, or `None` for the CPU."""
    if device.type == "cpu":
        return None
    if (device.index or 0) >= len(names):
        raise qplug.QplugError(
            f"this build of llama.cpp cannot use {device}; install one that can, or give --device cpu"
        )
    return names[device.index or 0]
