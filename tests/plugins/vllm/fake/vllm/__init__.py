"""Stands in for vLLM. A model is a folder with `table.pt`, whose row for a token has the next one's logits.

`FAKE_VLLM` lists what goes wrong. How it was started is written to `started.json` in the model's folder.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path
from types import SimpleNamespace

__version__ = "0.0.fake"
SamplingParams = SimpleNamespace
FAULTS = os.environ.get("FAKE_VLLM", "").split(",")


class Model:
    def __init__(self, folder):
        self.folder = folder

    def compute_logits(self, tokens):
        import torch

        return torch.load(self.folder / "table.pt")[tokens]


class LLM:
    def __init__(self, model, **arguments):
        print("INFO loading", flush=True)
        self.model = Model(Path(model))
        self.llm_engine = SimpleNamespace(model_config=SimpleNamespace(dtype="torch.bfloat16"))
        self.listener = socket.create_server((os.environ["VLLM_HOST_IP"], 0))
        if not (child := os.fork()):
            time.sleep(60)
            os._exit(0)
        started = {"arguments": arguments, "environment": dict(os.environ), "pids": [os.getpid(), child]}
        (Path(model) / "started.json").write_text(json.dumps(started | {"group": os.getpgrp()}))
        if "refusal" in FAULTS:
            raise NotImplementedError("no kernel for\nthis scheme")

    def apply_model(self, function):
        return [function(self.model)]

    def generate(self, prompts, params, use_tqdm):
        assert params.ignore_eos and params.temperature == 0
        if "crash" in FAULTS:
            print("illegal memory access", file=sys.stderr, flush=True)
            os._exit(3)
        if hasattr(params, "prompt_logprobs"):
            return [self._scored(prompts[0]["prompt_token_ids"])]
        outputs = []
        for row, prompt in enumerate(prompts):
            # A prompt's token takes a millisecond, and a step takes two for each row.
            first = 5 + len(prompt["prompt_token_ids"]) / 1e3 + row * ("small cache" in FAULTS)
            last = first + (params.max_tokens - 1) * len(prompts) * 2e-3
            times = SimpleNamespace(scheduled_ts=5, first_token_ts=first, last_token_ts=last)
            outputs.append(SimpleNamespace(metrics=times))
        return outputs

    def _scored(self, tokens):
        # As in vLLM, the row that is sampled from comes first, and the prompt's come in chunks.
        self.model.compute_logits(tokens[-1:])
        rows = [row for part in (tokens[:5], tokens[5:]) for row in self.model.compute_logits(part)]
        scale = 2 if "other logits" in FAULTS else 1
        positions = [
            {token: SimpleNamespace(logprob=(row * scale).log_softmax(0)[token].item())}
            for row, token in zip(rows, tokens[1:], strict=False)
        ]
        return SimpleNamespace(prompt_logprobs=[None, *positions])
