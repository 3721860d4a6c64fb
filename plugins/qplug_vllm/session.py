"""A language model that is open in vLLM."""

from __future__ import annotations

import ipaddress
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import qplug
from qplug_vllm.installation import find_python
from qplug_vllm.process import EngineProcess
from qplug_vllm.settings import default_arguments, environment, fixed_arguments, users_arguments

# Log-probabilities are taken for this many predictions at a time: a vocabulary can have 250,000 entries.
_AT_ONCE = 128
_MAX_STEPS = 256


class VllmSession(qplug.LanguageSession):
    def __init__(self, path: Path, workload: qplug.Workload, device: torch.device, scratch: Path) -> None:
        super().__init__("vLLM")
        model: Any = workload.model
        config = model.config.get_text_config()
        batch, length = (int(workload.details[name]) for name in ("batch", "seq_len"))
        positions = getattr(config, "max_position_embeddings", None) or length + _MAX_STEPS
        self._positions = min(positions, length + _MAX_STEPS)
        self._logits = scratch.absolute() / "logits.pt"
        fixed = fixed_arguments(path, batch, self._positions + 1)
        chosen, python = users_arguments(fixed), find_python()
        trusted = workload.details.get("trust_remote_code") is True
        arguments = default_arguments(device, trusted=trusted) | chosen | fixed
        self._engine = EngineProcess(python, environment(python, device), scratch)
        try:
            facts = self._engine.call("load", device=device.type, arguments=arguments)
            self._refuse_open_ports(facts["version"])
        except BaseException:
            self.close()
            raise
        self.implementation = (
            f"vLLM {facts['version']}, {device.type}, {facts['dtype'].removeprefix('torch.')}"
        )
        if chosen:
            self.notes += (f"vLLM ran with {json.dumps(chosen)}",)

    def score(
        self, windows: Tensor, context: int, original: Callable[[Tensor], Tensor]
    ) -> list[qplug.WindowScore]:
        return [self._score(window, context, original(window)) for window in windows]

    def time(self, prompts: Tensor, steps: int) -> tuple[float, float]:
        if (room := self._positions - steps) < prompts.shape[1]:
            raise qplug.UsageError(f"vLLM has no room for {steps} more tokens; lower --seq-len to {room}")
        prompt_ms, step_ms = self._engine.call("time", prompts=prompts.tolist(), steps=steps)
        return prompt_ms, step_ms

    def close(self) -> None:
        self._engine.close()

    def _score(self, window: Tensor, context: int, original: Tensor) -> qplug.WindowScore:
        self._engine.call("score", window=window.tolist(), path=str(self._logits))
        logits = torch.load(self._logits, weights_only=True)[context:]
        if logits.shape != original.shape:
            raise qplug.QplugError(
                f"vLLM predicts {logits.shape[1]} tokens, and the original {original.shape[1]}"
            )
        parts = (each.split(_AT_ONCE) for each in (logits, original, window[context + 1 :].cpu()))
        figures = torch.cat([_figures(*part) for part in zip(*parts, strict=True)])
        return qplug.WindowScore(*figures.double().mean(0).tolist())

    def _refuse_open_ports(self, version: str) -> None:
        """Releases that meet through torch's TCP store open it to the network, whatever they are told."""
        for address in self._engine.listening_addresses():
            if not ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback:
                raise qplug.QplugError(
                    f"vLLM {version} listened on {address}, which other machines can reach; upgrade it"
                )


def _figures(logits: Tensor, original: Tensor, tokens: Tensor) -> Tensor:
    """Give each position's loss, KL and agreement, as FP32 [positions, 3]."""
    ours = logits.float().log_softmax(-1)
    kl = qplug.kl_divergence(ours, original)
    return torch.stack(
        [-ours.gather(-1, tokens[:, None])[:, 0], kl, ours.argmax(-1) == original.argmax(-1)], 1
    )
