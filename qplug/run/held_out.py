"""The KL of a compressed language model against its original, with only one of the two at a time.

Each model gets a pass of its own. Calibration's walk would not do: some variants make none, it ends before
fusion and recovery, and on CUDA it runs decoded weights, which leaves out the error of rounding activations.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from qplug.compress.calibration.gather import calibration_mode
from qplug.compress.calibration.placement import block_by_block
from qplug.compress.disk_store import DiskStore
from qplug.compress.holders import opened
from qplug.errors import one_line
from qplug.inputs.batches import forked_rng, model_device, run_batch
from qplug.inputs.text import PASSAGE
from qplug.inputs.tokens import Windows
from qplug.records import Metric, Workload
from qplug.run.row import Row

# They are one batch, so that each block is read once. The built-in passage fills no more without repeating.
_WINDOWS, _LENGTH = 3, 96
# `--data` has more text.
_DATA_WINDOWS, _DATA_LENGTH = 4, 256
_AT_ONCE = 32


class HeldOut:
    """Make it while the model is as it was. `device` is where its blocks run, if not where they are.

    A model that fails on the windows is compressed all the same, and its row says why it has no KL.
    """

    def __init__(self, workload: Workload, device: torch.device | None, store: DiskStore) -> None:
        self._model, self._device = workload.model, device
        self._original: Tensor | str
        try:
            self._tokens, self._source = _windows(workload)
            self._original = store.keep(self._logits().to("cpu", copy=True))
        except Exception as error:
            self._original = f"the original model did not run on held-out text: {one_line(error)}"
        store.catch_up()

    def add_to(self, row: Row) -> None:
        if isinstance(self._original, str):
            row.absent["kl"] = self._original
            return
        try:
            ours = self._logits().cpu()
        except Exception as error:
            row.absent["kl"] = f"the compressed model did not run on held-out text: {one_line(error)}"
            return
        pairs = zip(ours.split(_AT_ONCE), self._original.split(_AT_ONCE), strict=True)
        row.add(Metric("kl", max(sum(_divergence(*pair) for pair in pairs) / len(ours), 0.0), "nats"))
        count, length = self._tokens.shape
        row.notes.append(f"its KL is from {count} x {length} held-out tokens ({self._source})")

    @torch.no_grad()
    def _logits(self) -> Tensor:
        """[windows * length, vocabulary], in the model's dtype."""
        model = self._model
        with (
            forked_rng(self._device or model_device(model)),
            opened(model, tables=False),
            calibration_mode(model),
            block_by_block(model, self._device),
        ):
            logits: Tensor = run_batch(model, {"input_ids": self._tokens})["logits"]
        return logits.flatten(0, 1)


def predicts_text(workload: Workload) -> bool:
    """Whether it is a causal language model that is called as transformers' are."""
    model: nn.Module = workload.model
    return workload.task == "causal-lm" and hasattr(model, "generate") and "input_ids" in workload.kwargs


def _windows(workload: Workload) -> tuple[Tensor, str]:
    """Give int64 [windows, length] that calibration never sees, and their source."""
    timed, name = workload.kwargs["input_ids"], str(workload.details.get("inputs", "the workload's inputs"))
    if workload.evaluation and all(map(_is_plain_text, batches := workload.evaluation[:_DATA_WINDOWS])):
        length = min(_DATA_LENGTH, *(batch["input_ids"].shape[1] for batch in batches))
        return torch.cat([batch["input_ids"][:, :length] for batch in batches])[:_DATA_WINDOWS], name
    if (tokenizer := workload.companions.get("tokenizer")) is not None:
        return Windows(tokenizer, min(_LENGTH, timed.shape[1])).repeat(PASSAGE, _WINDOWS), "built-in text"
    return timed[:_WINDOWS, :_LENGTH], name


def _is_plain_text(batch: Any) -> bool:
    return isinstance(batch, Mapping) and batch.keys() - {"use_cache"} == {"input_ids"}


def _divergence(ours: Tensor, original: Tensor) -> float:
    """Sum the KL over the rows of two [rows, vocabulary]."""
    terms = functional.kl_div(ours.float().log_softmax(-1), original.float().softmax(-1), reduction="none")
    # A token that the model rules out has no share in it.
    return float(terms.where(original > -torch.inf, 0).sum())
