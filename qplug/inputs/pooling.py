"""Makes a text's embedding of its tokens' states, as the model's files for sentence-transformers say."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from qplug.errors import UsageError, one_line
from qplug.inputs.batches import run_batch

# The modes as older files name them, in the order in which their vectors are joined.
_OLDER_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_PROMPT_NAMES = {"query": ("query",), "passage": ("document", "passage", "corpus")}
_OWN_INPUTS = "give the whole model with its inputs as file.py:function"


def _weighted(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights[..., None]).sum(1) / weights.sum(1, keepdim=True).clamp(min=1)


def _at(states: Tensor, positions: Tensor) -> Tensor:
    return states[torch.arange(len(states)), positions]


def _counts(mask: Tensor) -> Tensor:
    return torch.arange(1, mask.shape[1] + 1) * mask


# Each takes the states [rows, length, features] and a mask [rows, length] of ones and zeros.
_MODES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: _at(states, mask.argmax(1)),
    "max": lambda states, mask: states.masked_fill(mask[..., None] == 0, -torch.inf).amax(1),
    "mean": _weighted,
    "mean_sqrt_len_tokens": lambda states, mask: _weighted(states, mask) * mask.sum(1, keepdim=True).sqrt(),
    "weightedmean": lambda states, mask: _weighted(states, _counts(mask)),
    "lasttoken": lambda states, mask: _at(states, _counts(mask).argmax(1)),
}


class Pooling:
    """Without a `folder` it takes the mean of the tokens and adds no prompt, as that library does.

    longest: the most tokens that the model is meant to read, if its files say.
    """

    def __init__(self, folder: Path | None, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._modes, self._pools_prompt = [_MODES["mean"]], True
        self._layers: list[Callable[[Tensor], Tensor]] = []
        self._settings: dict[str, Any] = {}
        try:
            if folder is not None:
                self._read(folder)
        except (OSError, ValueError, LookupError, AttributeError) as error:
            raise UsageError(
                f"cannot read the pooling in {folder} ({one_line(error)}); {_OWN_INPUTS}"
            ) from error
        self.longest: int | None = self._settings.get("max_seq_length")

    def prompted(self, text: str, role: str) -> str:
        """Put the model's prompt for a "query", a "passage" or any other role before the text."""
        text = self._prompt(role) + text
        return text.lower() if self._settings.get("do_lower_case") else text

    def embed(self, model: nn.Module, batch: Any) -> list[Tensor]:
        """Return an FP32 vector for each row. Their dot product is the model's own similarity."""
        mask = batch["attention_mask"].cpu().clone()
        states = run_batch(model, batch)["last_hidden_state"].float().cpu().where(mask[..., None] > 0, 0)
        if not self._pools_prompt:
            for row, tokens in zip(mask, batch["input_ids"].tolist(), strict=True):
                row[: self._prompt_length(tokens)] = 0
        vectors = torch.cat([pool(states, mask) for pool in self._modes], 1)
        for layer in self._layers:
            vectors = layer(vectors)
        by_product = self._settings.get("similarity_fn_name") in ("dot", "dot_product")
        return list(vectors if by_product else functional.normalize(vectors))

    def _prompt(self, role: str) -> str:
        prompts = self._settings.get("prompts") or {}
        names = (*_PROMPT_NAMES.get(role, ()), self._settings.get("default_prompt_name"))
        return str(next(filter(None, map(prompts.get, names)), ""))

    def _prompt_length(self, tokens: list[int]) -> int:
        """Count the tokens of the prompt that a row begins with, and the special ones before it."""
        lengths = [0]
        for role in filter(self._prompt, ("query", "passage", "")):
            prompt = self._tokenizer(self.prompted("", role))["input_ids"]
            prompt = prompt[:-1] if prompt[-1] in self._tokenizer.all_special_ids else prompt
            # A prompt's last token may merge with the text's first.
            if tokens[: len(prompt) - 1] == prompt[:-1]:
                lengths.append(len(prompt))
        return max(lengths)

    def _read(self, folder: Path) -> None:
        for file in sorted(folder.glob("*sentence_*.json")):
            self._settings |= _json(file)
        for module in _json(folder / "modules.json")[1:]:
            kind, path = module["type"].rpartition(".")[2], folder / module["path"]
            if kind == "Pooling":
                config = _json(path / "config.json")
                modes = config.get("pooling_mode") or [
                    mode for key, mode in _OLDER_MODES.items() if config.get(key)
                ]
                self._modes = [
                    _MODES[mode] for mode in ([modes] if isinstance(modes, str) else modes or ["mean"])
                ]
                self._pools_prompt = config.get("include_prompt", True)
            elif kind == "Dense":
                self._layers.append(_dense(path))
            elif kind == "Normalize":
                self._layers.append(functional.normalize)
            elif kind != "Dropout":
                raise ValueError(f"qplug cannot run its {kind} module")


def _dense(folder: Path) -> Callable[[Tensor], Tensor]:
    safe = folder / "model.safetensors"
    weights = (
        load_file(safe)
        if safe.is_file()
        else torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
    )
    # The name is looked up in torch.nn alone, so that a model's files can run no code.
    activation = getattr(nn, _json(folder / "config.json")["activation_function"].rpartition(".")[2])()
    weight, bias = weights["linear.weight"].float(), weights.get("linear.bias", torch.zeros(())).float()
    return lambda vectors: activation(vectors @ weight.T + bias)


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes())
